"""From a live state to JSON trees and arrays, and back."""

from ._changes import AttributeChanges
from ._digest import digest_of_all, glance_at, is_loader, is_simulation
from ._encode import RUN_STATE_NAME, check_names, encode, encode_apart, is_storable
from ._freezing import freeze, nbytes_in, thaw
from ._frozen import Entry, Frozen
from ._outlines import Encodings
from ._pickled import Pickled
from ._restore import plan_restore, restore_value
from ._trees import is_array, leaves_of, with_item
from ._walk import PLAIN_TYPES, contents_of, data_in, is_record, objects_of, walk
