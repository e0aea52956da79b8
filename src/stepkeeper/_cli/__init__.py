"""The `stepkeeper` command. It only reads a run's folder, apart from leaving requests in it."""

from .commands import main
