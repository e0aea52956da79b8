"""Reading the caller's loop, from its frames and its source."""

from ._flow import Flow
from ._leaving import Leaving, Loop, place_of
from ._left_out import is_left_out
from ._names import is_open
from ._scopes import UNBOUND, FrameScope, Scopes, Variable, frames_from, objects_in_reach
from ._sites import Caller, Site, asks_for_step, loop_around, read_caller
from ._source import (
    Stack,
    break_tells_of_itself,
    catcher_between,
    guards_around,
    is_harmless,
    name_of_loop,
    stack_of,
)
from ._uses import Part, Use, Uses
