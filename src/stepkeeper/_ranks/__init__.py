"""Agreeing between the processes of a run: the team, its channel and its heartbeat."""

from ._ranks import Ranks
from ._team import Team, TrainingThread
