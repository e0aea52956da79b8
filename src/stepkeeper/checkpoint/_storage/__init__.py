"""Where checkpoints are kept: the `Storage` protocol, and the folder behind it."""

from stepkeeper.checkpoint._storage._folder import RUN_SUBFOLDER, FolderStorage, refuse_as_run_folder
from stepkeeper.checkpoint._storage._lease import LeaseLostError, is_locked
from stepkeeper.checkpoint._storage._local_files import LocalFiles
from stepkeeper.checkpoint._storage._storage import Storage
