"""Plumbing that knows nothing of training: latches, threads, hooks, the log, durations and files."""

from stepkeeper._base._background import Background
from stepkeeper._base._counts import LARGEST_COUNT, whole_number
from stepkeeper._base._cpython import (
    call_when_exit_begins,
    fail_the_exit,
    fork_safe_lock,
    this_thread_has,
    wait_for_threads_at_exit,
)
from stepkeeper._base._decorators import F, wrapped_in
from stepkeeper._base._durations import Duration, format_secs, nanoseconds, to_seconds
from stepkeeper._base._errors import MALFORMED, add_notes, describe, format_error
from stepkeeper._base._files import is_disk_full, sync, write_atomically
from stepkeeper._base._hooks import Hook, in_forked_child
from stepkeeper._base._latch import MAIN_THREAD_SLICE_SECS, Latch
from stepkeeper._base._log import import_lock, log
from stepkeeper._base._parallel import CORES, in_parallel
from stepkeeper._base._private_apis import warn_of_missing_apis
from stepkeeper._base._process import boot_id, exit_now, pid_space, process_exists
from stepkeeper._base._text import printable, storable
from stepkeeper._base._threads import Thread, is_alive, wait_out
