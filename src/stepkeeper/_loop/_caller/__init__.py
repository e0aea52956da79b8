"""Reading the caller's loop, from its frames and its source."""

from stepkeeper._loop._caller._leaving import Leaving, Loop, place_of
from stepkeeper._loop._caller._source import (
    Stack,
    break_tells_of_itself,
    catcher_between,
    name_of_loop,
    stack_of,
)
