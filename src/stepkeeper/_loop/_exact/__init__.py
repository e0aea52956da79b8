"""What a resume needs beyond the state that the user lists: saving it, or saying that it is not saved."""

from ._unlisted import Unlisted, UnlistedState, saved_unlisted
from ._variables import rebuilt_names
