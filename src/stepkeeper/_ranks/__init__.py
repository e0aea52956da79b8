"""Agreeing between the processes of a run: the team, its channel and its heartbeat."""

from ._channel import by_ranks, name_ranks
from ._ranks import Ranks
from ._team import UNEVEN_ADVICE, Progress, Team, TrainingThread
