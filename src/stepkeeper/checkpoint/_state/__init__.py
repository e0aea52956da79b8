"""From a live state to JSON trees and arrays, and back."""

from stepkeeper.checkpoint._state._decode import plan_restore
from stepkeeper.checkpoint._state._encode import Entry, Leaf, check_names, encode, measure
from stepkeeper.checkpoint._state._walk import contents_of, walk
