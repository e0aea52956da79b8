"""Agreeing between the processes of a run: the team, its channel and its heartbeat."""

from stepkeeper._ranks._ranks import Ranks
from stepkeeper._ranks._team import Team, TrainingThread
