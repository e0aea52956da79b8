"""Plumbing that knows nothing of training: latches, threads, hooks, the log, durations and files."""

from . import _cpython as cpython
from ._background import Background
from ._decorators import inside_partials, wrapped_in
from ._files import anonymous_file, is_disk_full, remove_path, replacing, sync, too_new, write_atomically
from ._hooks import Hook, in_forked_child
from ._latch import MAIN_THREAD_SLICE_SECS, Latch, on_main_thread
from ._left_locks import release_locks_left_by
from ._log import Guard, import_lock, log
from ._private_apis import warn_of_missing_apis
from ._process import boot_id, exit_now, pid_space, process_exists
from ._quantities import LARGEST_COUNT, Duration, format_secs, nanoseconds, optional, to_seconds, whole_number
from ._text import MALFORMED, add_notes, describe, first_few, format_error, printable, storable
from ._threads import CORES, Thread, in_parallel, lock_that_forks_wait_for
from ._user_code import is_user_module, note_user_module
