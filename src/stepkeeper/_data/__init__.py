"""The place in the data, the user's loaders, and the random streams."""

from ._loader import Loader, fingerprint, generators_of_all_loaders, release_loaders
from ._passes import Program
from ._position import DataPosition, PositionState
from ._reading import Surroundings
from ._streams import Streams, is_generator
from ._trail import Budget
