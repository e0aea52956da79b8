"""One name of a checkpoint as one plain safetensors file, with whole arrays under the keys of its state."""

import math
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stepkeeper._frameworks import DTYPES, Node

from ._errors import CheckpointError
from ._format import Reader, SlabReader, StoredArray, header_for
from ._state import RUN_STATE_NAME, is_array, leaves_of

_USUAL_NAME = "model"


class Exported(NamedTuple):
    step: int
    name: str
    arrays: int
    nbytes: int
    left_out: list[str]  # the keys of values that are not arrays
    differing: list[str]  # the keys under which other ranks have other values


def export(reader: Reader, name: str | None, rank: int | None, output: BinaryIO) -> Exported:
    """Write `name`, by default the model. With no `rank`, the stages of a pipeline are joined."""
    if rank is not None and rank >= reader.manifest.ranks:
        raise CheckpointError(f"the checkpoint has ranks 0 to {reader.manifest.ranks - 1}, and no {rank}")
    views = [reader.as_rank(each) for each in (range(reader.manifest.ranks) if rank is None else [rank])]
    name, part = _chosen(name, views)
    arrays, left_out, differing = _gather(name, part, views)
    name += f".{part}" if part else ""
    if not arrays:
        raise CheckpointError(f"{name!r} holds no arrays in {reader.location!r}")
    # The widest elements come first, so that every array is aligned.
    keys = sorted(arrays, key=lambda key: -DTYPES[arrays[key].dtype].carrier.itemsize)
    metadata = {"format": "pt", "step": str(reader.manifest.step)}  # transformers wants to find "format"
    output.write(header_for([(key, arrays[key].dtype, arrays[key].shape) for key in keys], metadata))
    slab_reader, nbytes = SlabReader(reader.files), 0
    for key in keys:
        try:
            for slab in slab_reader.slabs(arrays[key]):
                nbytes += output.write(np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data)
        except LookupError:
            raise CheckpointError(f"the stored shards of {key!r} do not make up one whole array") from None
    return Exported(reader.manifest.step, name, len(arrays), nbytes, left_out, differing)


def _chosen(name: str | None, views: list[Reader]) -> tuple[str, str]:
    """A name of the state, and the dotted path of a part of it, as in "train_state.params"."""
    trees = {each: tree for view in views for each, tree in view.trees.items() if each != RUN_STATE_NAME}
    if name in trees or (name is None and _USUAL_NAME in trees):
        return name or _USUAL_NAME, ""
    whole, _, part = (name or "").partition(".")
    if whole in trees and any(_array_nodes(whole, part, view.trees.get(whole), {}) for view in views):
        return whole, part
    holders = [each for each, tree in trees.items() if any(is_array(node) for _, node in leaves_of(tree))]
    if name is None and len(holders) == 1:
        return holders[0], ""
    lacks = f"the checkpoint {views[0].location!r} has no {name or _USUAL_NAME!r}"
    raise CheckpointError(
        f"{lacks}: choose from {holders!s:.500} with --name" if holders else f"{lacks}, nor any arrays"
    )


def _gather(name: str, part: str, views: list[Reader]) -> tuple[dict[str, StoredArray], list[str], list[str]]:
    """Each key's array, from the first rank that has it. Also what `Exported` says of the others."""
    arrays: dict[str, StoredArray] = {}
    left_out: dict[str, None] = {}
    differing: dict[str, None] = {}
    outlines = set()
    for view in (each for each in views if name in each.trees):
        nodes = _array_nodes(name, part, view.trees[name], left_out)
        outlines.add(frozenset(nodes))
        for key, node in nodes.items():
            if key in arrays and arrays[key].is_sharded and not view.manifest.meshes:
                continue  # every rank would give the same, and each would search all shards for it
            array = view.array(node.get("of", name), node["key"])
            if _files_with_elements(arrays.setdefault(key, array)) != _files_with_elements(array):
                differing[key] = None
    # Replicas may differ in small buffers, such as the statistics of a batch norm.
    largest = max(arrays, key=lambda key: math.prod(arrays[key].shape), default=None)
    if differing and (len(outlines) > 1 or largest in differing):
        example = next(iter(differing))
        why = f"the ranks have other values under the same keys of {name!r}, such as {example!r}"
        raise CheckpointError(f"{why}: export each with --rank")
    return arrays, list(left_out), list(differing)


def _files_with_elements(array: StoredArray) -> set[int]:
    """Equal contents are stored once. A rank outside an array's mesh has an empty shard, in its own file."""
    return {id(each.file) for each in array.listings if math.prod(each.row[2])}


def _array_nodes(name: str, part: str, tree: Any, left_out: dict[str, None]) -> dict[str, Node]:
    arrays = {}
    for keys, node in leaves_of(tree):
        key = ".".join(keys) or name
        if part and not f"{key}.".startswith(f"{part}."):
            continue
        key = key.removeprefix(f"{part}.") if part else key
        if keys and keys[0].startswith("(") and keys[0].endswith(")"):
            continue  # an adapter has added it to the object's own state
        if not is_array(node):
            left_out[key] = None
        elif "dtype" in node:
            raise CheckpointError(f"{key!r} is of {node['dtype']}, which safetensors has no type for")
        elif key in arrays or key == "__metadata__":
            raise CheckpointError(f"the key {key!r} would be taken twice in the export of {name!r}")
        else:
            arrays[key] = node
    return arrays
