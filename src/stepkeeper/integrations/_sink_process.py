"""Running a sink in a process of its own.

A tracker's client draws from Python's global random stream, for ids and between retries. On a thread of the
training process that would change what training draws.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
from typing import Any

from stepkeeper._base import Thread, describe
from stepkeeper._history import Outcome, Sink
from stepkeeper.coordinator import DEFAULT_SIGNALS

_MOST_STEPS_AT_ONCE = 500
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class SinkProcess(Sink):
    def __init__(self, inner: Sink) -> None:
        self._inner = pickle.dumps(inner)
        self._process: Any = None
        self._waiting: list[tuple[str, tuple[Any, ...]]] = []

    def open(self, run_id: str, name: str) -> int | None:
        self._end_process()
        command = [sys.executable, "-c", _START, *sys.path]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._waiting = []
        self._send(self._inner)
        first_step: int | None = self._call("open", run_id, name)
        return first_step

    def __call__(self, step: int, values: dict[str, float]) -> None:
        self._waiting.append(("__call__", (step, values)))
        if len(self._waiting) == _MOST_STEPS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        self._call("flush")

    def close(self, outcome: Outcome) -> None:
        try:
            self._call("close", outcome)
        finally:
            self._end_process()

    def _call(self, method: str, *arguments: Any) -> Any:
        calls, self._waiting = [*self._waiting, (method, arguments)], []
        self._send(calls)
        failure, result = pickle.load(self._process.stdout)
        if failure:
            raise RuntimeError(failure)
        return result

    def _send(self, message: Any) -> None:
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def serve() -> None:
    """The other process. It ends with the program, even in mid-call, or it might outlast the restart."""
    # A scheduler signals every process of a job, and the last steps are yet to come.
    for signum in DEFAULT_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the library prints
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                messages.put(pickle.load(requests))
        finally:
            os._exit(0)

    Thread(listen, name="stepkeeper-sink").start()
    pickled, sink = messages.get(), None
    while True:
        calls = messages.get()
        answer: tuple[str | None, Any]
        try:
            sink = sink or pickle.loads(pickled)
            answer = None, [getattr(sink, method)(*arguments) for method, arguments in calls][-1]
        except Exception as error:
            answer = describe(error), None
        pickle.dump(answer, answers)
        answers.flush()
