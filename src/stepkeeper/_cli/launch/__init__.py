"""`stepkeeper launch`: it holds a program's snapshots, rescues them, and starts the program again."""

from ._launcher import Launcher, exit_with
