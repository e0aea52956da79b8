"""Where a run's metrics go besides its folder: the user's sinks, and how far each of them has got."""

import inspect
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, TypedDict

from stepkeeper._base import Guard, write_atomically
from stepkeeper.looper import name_of

from ._attempts import noting_faults
from ._folder import FORMAT, RUN_FORMAT_VERSION, read_json

SinkFunction = Callable[[int, dict[str, float]], object]
Outcome = Literal["finished", "stopped", "failed"]

_CURSOR_BYTES = 200


class Sink:
    """A tracker that can say which steps it has. Subclass it where a plain function is too little.

    All its methods are called on one background thread. If one raises, the run waits a while, calls `open`
    again, and goes on from the step that this returns.
    """

    def open(self, run_id: str, name: str) -> int | None:
        """Connect, and return the first step that the tracker lacks, or None if it cannot tell.

        Args:
            run_id: 32 hexadecimal digits, the same in every attempt at this run.
            name: the last part of the run's directory.
        """
        return None

    def __call__(self, step: int, values: dict[str, float]) -> None:
        """Take the `values` that were logged at `step`. Steps come in rising order."""
        raise NotImplementedError

    def flush(self) -> None:
        """Send what was held back. It is called whenever no further step is waiting."""

    def close(self, outcome: Outcome) -> None:
        """The attempt is over, with the `outcome` "finished", "stopped" or "failed"."""


class _Function(Sink):
    """One step on which it raises must not keep it from the others."""

    def __init__(self, function: SinkFunction, name: str) -> None:
        self._function, self._task = function, f"send metrics to {name}"
        self._guard = Guard(Exception, "the run goes on, and the sink misses each step that it fails on")

    def __call__(self, step: int, values: dict[str, float]) -> None:
        with self._guard(self._task):
            self._function(step, values)


def named_sinks(sinks: Iterable[SinkFunction]) -> dict[str, Sink]:
    """Check `sinks`, and give each a name that it will have in the next attempt too."""
    if not isinstance(sinks, Iterable) or isinstance(sinks, str):
        raise TypeError(f"sinks must be a list, as in sinks=[send]; got {sinks!r:.80}")
    named: dict[str, Sink] = {}
    counts: Counter[str] = Counter()
    for sink in sinks:
        if not callable(sink) or isinstance(sink, type) or inspect.iscoroutinefunction(sink):
            raise TypeError(f"a sink must be a plain function of (step, values), or a Sink; got {sink!r:.80}")
        name = re.sub(r"[^A-Za-z0-9_]", "", name_of(sink))[:80].lower() or "sink"
        counts[name] += 1
        if counts[name] > 1:
            name += f"-{counts[name]}"
        named[name] = sink if isinstance(sink, Sink) else _Function(sink, name)
    return named


class _StoredCursor(TypedDict):
    run_id: str
    next_step: int


class Cursor:
    """The first step that a sink has not had. It is written after each, so a kill repeats one at most."""

    def __init__(self, path: Path | None) -> None:
        """With no `path` it is kept in memory alone."""
        stored, self._descriptor = _StoredCursor(run_id=uuid.uuid4().hex, next_step=0), None
        if path:
            with noting_faults([]):
                stored = read_json(path, _StoredCursor)
        self.run_id, self.next_step = stored["run_id"], stored["next_step"]
        head = {"format": FORMAT, "version": RUN_FORMAT_VERSION, "run_id": self.run_id}
        self._head = json.dumps(head).removesuffix("}")
        if path:
            write_atomically(path, self._text())
            self._descriptor = os.open(path, os.O_WRONLY)

    def move_to(self, step: int) -> None:
        self.next_step = step
        if self._descriptor is not None:
            os.pwrite(self._descriptor, self._text(), 0)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _text(self) -> bytes:
        """Always of one length, so that it can be overwritten in place."""
        return f'{self._head}, "next_step": {self.next_step}}}'.ljust(_CURSOR_BYTES).encode()
