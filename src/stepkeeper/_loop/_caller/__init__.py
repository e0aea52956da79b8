"""Reading the caller's loop, from its frames and its source."""

from ._leaving import Leaving, Loop, place_of
from ._source import Stack, break_tells_of_itself, catcher_between, name_of_loop, stack_of
