"""The format on disk: old checkpoints stay readable, and a bad manifest gives a clear error."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import random
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import xxhash
from checkpoint_support import contents, exact, read_manifest, save, save_steps, write_manifest

from stepkeeper.checkpoint import Checkpointer, CheckpointError, DamagedCheckpointError
from stepkeeper.checkpoint._format import _manifest
from stepkeeper.checkpoint._format._reader import Reader
from stepkeeper.checkpoint._storage import LocalFiles

TESTS = Path(__file__).parents[2]
VERSION_1 = TESTS / "data" / "checkpoint-v1"

Point = collections.namedtuple("Point", "x y")
Phase = enum.Enum("Phase", "WARM_UP DECAY")


def version_1_values():
    """With `version_1_torch` and a generator, what tests/data/checkpoint-v1 holds. Never write it again."""
    weights = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {
        "arrays": {"w": weights, "tied": weights, "t": weights.T, "wide": np.array([1j]), "s": np.int8(3)},
        "again": weights,
        "plain": [None, True, 3, 0.5, "é", "\ud83d\ude00", 2**70, float("-inf"), 1j, b"\0", range(3)],
        "library": [
            *(Path("a"), decimal.Decimal("1.10"), fractions.Fraction(1, 3), datetime.timedelta(1, 2, 3)),
            *(datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)),
        ],
        "containers": [
            *((1,), {2}, frozenset({3}), collections.deque([4], 2), collections.Counter({5: 1})),
            *(collections.OrderedDict(a=6), collections.defaultdict(list, {(7,): [8]})),
        ],
        "long": [list(range(300)), bytes(300), bytearray(b"ab")],
        "classes": [Point(1, 2), Phase.DECAY, types.SimpleNamespace(lr=0.1)],
    }


def version_1_torch(value):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 1, dtype=torch.bfloat16)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value)
    return {"model": model, "extras": [torch.full((1,), value), torch.Size([int(value)])]}


def test_a_checkpoint_of_version_1_opens():
    before = contents(VERSION_1)
    state = dict.fromkeys(version_1_values()) | {"random": random.Random()}
    assert Checkpointer(VERSION_1).restore(state) == 7
    assert state.pop("random").random() == random.Random(7).random()
    assert exact(state) == exact(version_1_values())
    assert Checkpointer(VERSION_1, keep_best=("loss", "min")).best_step() == 7
    Reader(LocalFiles(VERSION_1 / "step-7")).verify()
    assert contents(VERSION_1) == before


def test_a_torch_model_of_version_1_opens():
    state, expected = version_1_torch(0.0), version_1_torch(1.5)
    Checkpointer(VERSION_1).restore(state)
    assert exact(state["model"].state_dict()) == exact(expected["model"].state_dict())
    assert exact(state["extras"]) == exact(expected["extras"])


def test_no_flipped_bit_or_cut_in_a_manifest_goes_unnoticed(tmp_path):
    save(tmp_path, {"w": np.ones(1)})
    path = tmp_path / "step-1/manifest.json"
    good = path.read_bytes()
    version_at = good.index(b'"version": 1') + 11
    with path.open("r+b", buffering=0) as file:
        for at, byte in reversed(list(enumerate(good))):
            for bit in range(8):
                file.seek(at)
                file.write(bytes([byte ^ 1 << bit]) + good[at + 1 :])
                # A higher digit there cannot be told from a later format, and is refused as one.
                with pytest.raises(CheckpointError if at == version_at else DamagedCheckpointError):
                    _manifest.read_manifest(LocalFiles(path.parent))
            file.truncate(at)
            with pytest.raises(DamagedCheckpointError):
                _manifest.read_manifest(LocalFiles(path.parent))


@pytest.mark.parametrize("name", ["../outside.safetensors", "{outside}", "sub/../../outside.safetensors"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(name, tmp_path):
    save(tmp_path, {"w": np.ones(1)})
    checkpoint = tmp_path / "step-1"
    (checkpoint / "sub").mkdir()
    outside = (checkpoint / "w.safetensors").rename(tmp_path / "outside.safetensors")
    manifest = read_manifest(checkpoint)
    manifest["files"][0]["file"] = name.format(outside=outside)
    write_manifest(checkpoint, manifest)
    with pytest.raises(DamagedCheckpointError, match="bad file name"):
        Checkpointer(tmp_path).restore({"w": None})


ran = []


@dataclasses.dataclass
class Watched:
    def __post_init__(self):
        ran.append("__post_init__")

    def __setattr__(self, name, value):
        ran.append("__setattr__")


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        ran.append("__del__")


def restore_tree(folder, tree):
    save(folder, {"w": np.ones(8, np.uint8)})
    manifest = read_manifest(folder / "step-1")
    manifest["state"][0]["tree"] = tree
    write_manifest(folder / "step-1", manifest)
    state = {"w": None}
    Checkpointer(folder).restore(state)
    return state["w"]


@pytest.mark.parametrize(
    "tree",
    [
        {"type": "record", "class": "unimported:Config", "fields": {}},
        {"type": "record", "class": "builtins:print", "fields": {}},
        {"type": "record", "class": f"{__name__}:Finalized", "fields": {}},
        {"type": "namedtuple", "class": "builtins:dict", "fields": {}},
        {"type": "enum", "class": "builtins:list", "name": "x"},
        {"type": "parts", "library": "unimported", "kind": "x", "fields": {}},
        {"type": "defaultdict", "factory": "print", "keys": [], "values": []},
        {"type": "numpy", "key": "w", "dtype": "__import__('unimported')"},
        {"type": "numpy", "key": "w", "dtype": "object"},
        {"type": "numpy", "key": "w", "dtype": "[('a', 'O')]"},
        {"type": "tuple", "items": {"type": "range", "value": [0, 10**12, 1]}},
    ],
)
def test_a_manifest_cannot_import_or_call_anything(tree, tmp_path, monkeypatch):
    (tmp_path / "unimported.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CheckpointError, match=r"does not fit|cannot be restored"):
        restore_tree(tmp_path, tree)
    assert "unimported" not in sys.modules
    assert not ran


def test_a_dataclass_is_rebuilt_without_running_its_methods(tmp_path):
    value = restore_tree(tmp_path, {"type": "record", "class": f"{__name__}:Watched", "fields": {"n": 1}})
    assert (type(value), value.n, ran) == (Watched, 1, [])


@pytest.mark.parametrize(
    ("old", "new", "cause"), [(b"F32", b"F64", "cannot open"), (b'"w"', b'"v"', "arrays")]
)
def test_verify_finds_a_header_at_odds_with_the_manifest(old, new, cause, tmp_path):
    save_steps(tmp_path, 1)
    checkpoint = tmp_path / "step-1"
    data = (checkpoint / "model.safetensors").read_bytes().replace(old, new)
    (checkpoint / "model.safetensors").write_bytes(data)
    manifest = read_manifest(checkpoint)
    manifest["files"][0]["checksums"] = [xxhash.xxh3_128_hexdigest(data)]
    write_manifest(checkpoint, manifest)
    with pytest.raises(DamagedCheckpointError, match=cause):
        Reader(LocalFiles(checkpoint)).verify()


def test_fuzzed_manifests_give_a_clear_error_within_a_cap_on_memory_and_time(run_program):
    script = TESTS / "stress" / "stress_manifests.py"
    result = run_program(script.read_text(), "--runs", 900, "--checkpoint", VERSION_1 / "step-7")
    assert result.returncode == 0, result.stdout + result.stderr
