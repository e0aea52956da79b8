"""Where checkpoints are kept: the `Storage` protocol, and the folder behind it."""

from ._folder import RUN_SUBFOLDER, FolderStorage, refuse_as_run_folder
from ._lease import LeaseLostError
from ._local_files import LocalFiles
from ._storage import RescuePlace, Storage
