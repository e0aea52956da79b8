"""What the checkpoint tests share."""

import collections
import dataclasses
import json
import struct
import types

import numpy as np
import xxhash
from memory_support import folder_in_memory

from stepkeeper.checkpoint import Checkpointer


def exact(value):
    """A form that is equal only for values of the same types, order and bits."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if kind.__module__.startswith("torch") and hasattr(value, "detach"):
        import torch

        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().reshape(-1))
        return kind, value.dtype, value.shape, value.requires_grad, flat.view(torch.uint8).tolist()
    if kind is float:
        return kind, struct.pack("d", value)
    if kind is complex:
        return kind, exact(value.real), exact(value.imag)
    if isinstance(value, dict):
        items = [(exact(key), exact(item)) for key, item in value.items()]
        return kind, getattr(value, "default_factory", None), items
    if isinstance(value, list | tuple | collections.deque):
        return kind, getattr(value, "maxlen", None), [exact(item) for item in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(exact(item)) for item in value)
    if dataclasses.is_dataclass(value):
        return kind, [exact(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if kind is types.SimpleNamespace:
        return kind, exact(vars(value))
    return kind, repr(value) if kind is not int else value


def round_trip(value, into=None):
    """What comes back when `value` is saved, and restored in the place of `into`."""
    with folder_in_memory() as folder:
        save(folder, {"value": value})
        state = {"value": into}
        assert Checkpointer(folder).restore(state) == 1
    return state["value"]


def save(folder, state, step=1):
    with Checkpointer(folder) as checkpointer:
        checkpointer.save(step, state)


def state_at(step):
    """A state in which every part tells its step."""
    return {"model": {"w": np.full(300, step, np.float32)}, "moments": np.full(7, step), "count": step}


def save_steps(folder, *steps, **options):
    with Checkpointer(folder, **options) as checkpointer:
        for step in steps:
            checkpointer.save(step, state_at(step))


def restored_step(checkpointer, step=None):
    """Restore a `state_at`, and check that it is whole."""
    state = state_at(-1)
    found = checkpointer.restore(state, step)
    assert exact(state) == exact(state_at(-1 if found is None else found))
    return found


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def read_manifest(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_bytes())


def write_manifest(checkpoint, manifest):
    """Write a manifest with a valid checksum, as docs/checkpoint-format.md describes it."""
    rest = {key: value for key, value in manifest.items() if key not in ("format", "version", "checksum")}
    body = json.dumps(rest)[1:].encode()
    checksum = xxhash.xxh3_128_hexdigest(body)
    first = f'{{"format": "stepkeeper-checkpoint", "version": 1, "checksum": "{checksum}",\n'
    (checkpoint / "manifest.json").write_bytes(first.encode() + body)


def as_released(folder):
    """Take out of each manifest what release 0.1 did not write."""
    for checkpoint in folder.glob("step-*"):
        manifest = read_manifest(checkpoint)
        for field in ("kept", "not_finite", "diverged"):
            del manifest[field]
        write_manifest(checkpoint, manifest)
