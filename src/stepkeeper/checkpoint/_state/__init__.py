"""From a live state to JSON trees and arrays, and back."""

from ._decode import plan_restore
from ._encode import RUN_STATE_NAME, Entry, check_names, encode
from ._walk import contents_of, walk
