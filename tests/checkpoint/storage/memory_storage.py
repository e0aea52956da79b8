"""A `Storage` with no file system, which shows that the checkpoints need nothing beyond the protocol."""

import contextlib
import itertools
import threading

from stepkeeper import CheckpointError
from stepkeeper.checkpoint import LeaseLostError
from stepkeeper.checkpoint._format import MANIFEST_NAME, damaged


class Store:
    """What all clients share."""

    def __init__(self):
        self.checkpoints = {}  # by name, each a dict of files
        self.notes = {}  # by the name of their rescue place
        self.owner = None
        self.rewound_to = None
        self.serial = itertools.count()
        self.lock = threading.Lock()


class OpenBytes:
    def __init__(self, data):
        self._data, self.size = data, len(data)

    def read_into(self, offset, buffers):
        for view in buffers:
            if offset + len(view) > self.size:
                return False
            view[:] = self._data[offset : offset + len(view)]
            offset += len(view)
        return True


class MemoryFiles:
    def __init__(self, store, name):
        self._store, self.name, self.location = store, name, f"memory/{name}"

    def identity(self):
        return self._store.checkpoints.get(self.name, {}).get(None)

    def open(self, file):
        if (data := self._store.checkpoints.get(self.name, {}).get(file)) is None:
            raise damaged(self, f"{file} is missing")
        return contextlib.nullcontext(OpenBytes(data))

    def write(self, file, offset, chunks):
        written = b"".join(bytes(view) for chunk in chunks for view in chunk)
        with self._store.lock:
            data = self._store.checkpoints[self.name].setdefault(file, bytearray())
            data.extend(bytes(max(offset - len(data), 0)))
            data[offset : offset + len(written)] = written

    def sync(self, files):
        pass


class MemoryRescuePlace:
    def __init__(self, store, name):
        self._store, self.name = store, name

    def files(self, snapshot):
        self._notes()
        files = self._store.checkpoints.setdefault(
            f"{self.name}/{snapshot}", {None: next(self._store.serial)}
        )
        files.pop(MANIFEST_NAME, None)
        return MemoryFiles(self._store, f"{self.name}/{snapshot}")

    def write_note(self, name, content):
        self._notes()[name] = content

    def notes(self):
        return list(self._notes())

    def read_note(self, name):
        return self._notes()[name]

    def delete(self):
        del self._store.notes[self.name]

    def _notes(self):
        if self.name not in self._store.notes:
            raise FileNotFoundError(self.name)
        return self._store.notes[self.name]


class MemoryStorage:
    location = "memory"

    def __init__(self, store):
        self._store, self.is_claimed = store, False

    def committed(self, above=-1, vouched_for=()):
        steps = sorted(int(name[5:]) for name in list(self._store.checkpoints) if name.startswith("step-"))
        return {step: self.files(f"step-{step}") for step in steps if step > above}

    readable = committed

    def files(self, name):
        return MemoryFiles(self._store, name)

    def claim(self):
        if self._store.owner not in (None, self):
            raise CheckpointError("another run is writing to memory")
        self._store.owner, self.is_claimed = self, True
        self.recover()

    def check_claim(self):
        if self._store.owner is not self:
            raise LeaseLostError("memory was taken over")

    def release(self):
        if self._store.owner is self:
            self._store.owner = None
        self.is_claimed = False

    def stage(self, step):
        self.check_claim()
        serial = next(self._store.serial)
        self._store.checkpoints[f"partial-{serial}"] = {None: serial}
        return self.files(f"partial-{serial}")

    def commit(self, staging, step, unsynced):
        return self._rename(staging, f"step-{step}")

    def delete(self, checkpoint, step, files):
        self.check_claim()
        del self._store.checkpoints[checkpoint.name]
        return True

    def set_aside(self, checkpoint, step, why):
        return self._rename(checkpoint, f"{why}-step-{step}.{next(self._store.serial)}")

    def set_aside_as(self, why):
        return sorted(name for name in self._store.checkpoints if name.startswith(f"{why}-"))

    def new_rescue_place(self):
        self.check_claim()
        self._store.notes[name := f"rescue-{next(self._store.serial)}"] = {}
        return self.rescue_place(name)

    def rescue_place(self, name):
        return MemoryRescuePlace(self._store, name)

    def rescue_places(self):
        return [self.rescue_place(name) for name in self._store.notes]

    def recover(self):
        for name in self.set_aside_as("partial"):
            del self._store.checkpoints[name]

    def tidying(self):
        return contextlib.suppress(OSError)

    def rewind_marker(self, step):
        return f"memory/rewound-to-{step}" if self._store.rewound_to == step else None

    def mark_rewind(self, step):
        self._store.rewound_to = step

    def _rename(self, checkpoint, name):
        self.check_claim()
        self._store.checkpoints[name] = self._store.checkpoints.pop(checkpoint.name)
        return self.files(name)
