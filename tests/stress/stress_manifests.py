"""Read mutated manifests, most with a valid checksum: each must load or give a clear error, within caps."""

import argparse
import collections
import copy
import importlib.util
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import xxhash

from stepkeeper.checkpoint import Checkpointer, CheckpointError
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._storage import LocalFiles

MEMORY_CAP = 512 << 20
CPU_SECS_CAP = 2
ODD_VALUES = [
    *(
        None,
        True,
        0,
        -1,
        1,
        3,
        2**31,
        2**62,
        10**400,
        0.5,
        float("nan"),
        "",
        "..",
        "\0",
        "\ud800",
        "x" * 5000,
    ),
    *([], {}, [[]], [0, 10**12, 1], [2**40, 0], [2**31] * 5000, "V999999999", "[('a','u1',(99999,99999))]"),
    {"type": "range", "value": [0, 10**12, 1]},
    json.loads("[" * 200 + "]" * 200),
]
ODD_KEYS = [
    "of",
    "order",
    "dtype",
    "scalar",
    "sharded",
    "device",
    "parameter",
    "metadata",
    "factory",
    "ranks",
]


class OutOfTime(BaseException):
    """Not an Exception, which the reader would turn into a clear error."""


def places(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated_json(manifest, rng):
    manifest = copy.deepcopy(manifest)
    spots = list(places(manifest))
    for container, key in rng.sample(spots, rng.randint(1, 2)):
        donor, donor_key = rng.choice(spots)
        value = copy.deepcopy(rng.choice([donor[donor_key], rng.choice(ODD_VALUES)]))
        if isinstance(container, dict) and rng.random() < 0.3:
            key = rng.choice(ODD_KEYS)
        container[key] = value
    if rng.random() < 0.2:
        container, key = rng.choice(list(places(manifest)))
        del container[key]
    return json.dumps(manifest).encode()[1:]


def mutated_bytes(data, rng):
    start = rng.randrange(len(data))
    insert = rng.choice([b"", rng.randbytes(3), b"[" * 100_000, b"9" * 5000, data[:start]])
    return data[:start] + insert + data[start + rng.choice([0, 1, 20, len(data)]) :]


def with_checksum(body):
    checksum = xxhash.xxh3_128_hexdigest(body)
    return f'{{"format": "stepkeeper-checkpoint", "version": 1, "checksum": "{checksum}",\n'.encode() + body


def fresh_states():
    state = dict.fromkeys(["arrays", "again", "plain", "library", "containers", "long"])
    state |= {"random": random.Random()}
    # Apart, so that a mismatch here does not keep the others from being built.
    point = collections.namedtuple("Point", "x y")(0, 0)
    states = [state, {"classes": [point]}]
    if torch := sys.modules.get("torch"):
        states.append({"model": torch.nn.Linear(2, 1, dtype=torch.bfloat16), "extras": None})
    return states


def outcomes(folder):
    checkpointer = Checkpointer(folder.parent, keep_best=("loss", "min"))
    calls = [lambda state=state: checkpointer.restore(state) for state in fresh_states()]
    for call in (
        *calls,
        checkpointer.signature,
        checkpointer.best_step,
        lambda: Reader(LocalFiles(folder)).verify(),
    ):
        try:
            call()
            yield "loaded"
        except CheckpointError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            yield type(error).__name__


def cap_resources():
    def out_of_time(*_):
        raise OutOfTime

    signal.signal(signal.SIGPROF, out_of_time)
    if resource.getrlimit(resource.RLIMIT_AS)[1] != resource.RLIM_INFINITY:
        return
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def with_tables(directory):
    rows = [(np.full(2, n), n or None, {"x": [n, n], "y": (n / 2,)}, np.float32(n)) for n in range(1001)]
    with Checkpointer(directory) as checkpointer:
        state = {"containers": collections.deque(rows), "long": dict(enumerate(rows)), "again": rows[0][0]}
        checkpointer.save(
            7, state | dict.fromkeys(["arrays", "plain", "library"]) | {"random": random.Random()}
        )
    return Path(directory, "step-7")


def fuzz(folder, runs, seed):
    path = folder / "manifest.json"
    original = path.read_bytes()
    body = original.partition(b"\n")[2]
    manifest = json.loads(b"{" + body)
    counts = collections.Counter(outcomes(folder))  # also imports all that reading needs
    cap_resources()
    for number in range(runs):
        rng = random.Random(f"{seed}/{number}")
        if number % 5 > 1:
            data = with_checksum(mutated_json(manifest, rng))
        else:
            data = with_checksum(mutated_bytes(body, rng)) if number % 5 else mutated_bytes(original, rng)
        path.unlink()
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECS_CAP)
        try:
            counts.update(outcomes(folder))
        except Exception, OutOfTime:
            counts["failed"] += 1
            print(f"run {number}: {traceback.format_exc(-4):.2000}")
        signal.setitimer(signal.ITIMER_PROF, 0)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--checkpoint", type=Path, default=Path(__file__).parents[1] / "data/checkpoint-v1/step-7"
    )
    options = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    if importlib.util.find_spec("torch"):
        import torch  # noqa: F401
    with tempfile.TemporaryDirectory() as scratch:
        found = fuzz(shutil.copytree(options.checkpoint, Path(scratch, "step-7")), options.runs, options.seed)
        found += fuzz(with_tables(Path(scratch, "tables")), options.runs // 3, options.seed)
    print(dict(found))
    sys.exit(bool(found["failed"]))
