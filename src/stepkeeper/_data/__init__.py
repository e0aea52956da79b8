"""The place in the data, the user's loaders, and the random streams."""

from stepkeeper._data._loader import generators_of_all_loaders, release_loaders
from stepkeeper._data._position import DataPosition, PositionState
from stepkeeper._data._streams import Streams
