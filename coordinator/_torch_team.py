"""The team that this process is in."""

from stepkeeper.coordinator._team import Team


def current_team() -> Team:
    return Team()
