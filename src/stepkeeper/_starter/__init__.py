"""The processes that start a program for `stepkeeper launch`, and what the launcher shares with them.

Only the standard library may be imported here, and only by relative names: numpy would read its variables
before the program has set them.
"""

from ._channel import Channel
from ._processes import FORWARDED_SIGNALS, adopt_orphans, children, end_children
from ._template import serve
