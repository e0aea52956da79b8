"""DTensors: which elements of the whole a rank holds, and making one from those.

torch reports only where a shard starts, which is too little for a strided one. So the placements are
followed here, on runs of indices.
"""

import functools
import gc
import itertools
import operator
import sys
from typing import Any, NamedTuple

import torch

from stepkeeper._frameworks._adapter import FoundMeshes, Node
from stepkeeper._frameworks._shards import Shape, Shard, offsets_of

# For each dimension of a mesh: None if it replicates, or else the axis that it cuts and its split factor.
_Cuts = tuple[tuple[int, int] | None, ...]


class _Step(NamedTuple):
    """How one dimension of a mesh cuts an axis."""

    factor: int
    chunks: int
    own: int


class Layout(NamedTuple):
    """All of a DTensor but its data."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: Shape
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Layout:
        return cls(tensor.device_mesh, tensor.placements, tuple(tensor.shape), tensor.stride())

    def cuts(self) -> _Cuts:
        return tuple(_cut(placement, len(self.shape)) for placement in self.placements)

    def own_part(self) -> tuple[Shard, Shape]:
        """Its place and its shape. A rank outside the mesh has no offsets, and an empty tensor."""
        sizes, ranks = _extent(self.mesh, torch.distributed.get_world_size())
        if (coordinate := self.mesh.get_coordinate()) is None:
            return Shard(self.shape, (), ranks), (0,)
        offsets, shape = _cut_out(self.shape, self.cuts(), sizes, tuple(coordinate))
        return Shard(self.shape, offsets, ranks), shape

    def holding(self, local: Any) -> Any:
        """The DTensor of `local`, which stays on its device: `from_local` would move it to the mesh's."""
        from torch.distributed.tensor import DTensor

        whole = {"shape": torch.Size(self.shape), "stride": self.stride}
        blank = DTensor.from_local(local.to("meta"), self.mesh, self.placements, **whole)
        return DTensor(local, blank._spec, requires_grad=False)


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any, details: Node) -> tuple[Any, Shard]:
    """Adds its layout to `details`. Raises TypeError for one that could not be restored."""
    layout, local = Layout.of(tensor), tensor._local_tensor.detach()
    shard, shape = layout.own_part()
    if local.shape != shape and layout.mesh.get_coordinate() is not None:
        raise TypeError(
            f"it is a DTensor whose part on this rank is {list(local.shape)}, and by its placements should "
            f"be {list(shape)}; cut it as torch.chunk does, and give from_local the whole shape"
        )
    details["sharded"] = True
    details["mesh"] = _dimensions(layout.mesh)
    details["placements"] = [list(cut) if cut else None for cut in layout.cuts()]
    return local if local.shape == shape else local.new_empty(shape), shard


def layout_to_restore(shape: Shape, node: Node, like: Any, meshes: FoundMeshes | None) -> Layout | None:
    """None if the array is to be whole. `like` is the live array, or the parameter that it is a moment of."""
    if is_sharded(like) and tuple(like.shape) == shape:
        return Layout.of(like)
    if "mesh" not in node:
        return None
    if is_sharded(like):
        return _as_saved(node, shape, like.device_mesh)
    if like is not None or meshes is None:
        return None
    if (key := repr(node["mesh"])) not in meshes:
        meshes[key] = _find_mesh(node["mesh"])
    return _as_saved(node, shape, meshes[key]) if meshes[key] else None


def _cut(placement: Any, axes: int) -> tuple[int, int] | None:
    kind = type(placement).__name__
    if kind in ("Shard", "_StridedShard"):
        return placement.dim % axes, int(getattr(placement, "split_factor", 1))
    if placement.is_partial():
        raise TypeError("it is a DTensor with a reduction pending; redistribute it first")
    if kind != "Replicate":
        raise TypeError(f"it is a DTensor with the placement {kind}, which is not torch's own")
    return None


def _extent(mesh: Any, world_size: int) -> tuple[Shape, tuple[int, ...] | None]:
    """Its shape, and its ranks unless those are all. A mesh is slow to ask, so it keeps the answer."""
    if not hasattr(mesh, "stepkeeper_extent"):
        ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
        mesh.stepkeeper_extent = tuple(mesh.shape), None if len(ranks) == world_size else ranks
    extent: tuple[Shape, tuple[int, ...] | None] = mesh.stepkeeper_extent
    return extent


def _dimensions(mesh: Any) -> list[list[Any]]:
    """The name and the size of each."""
    sizes, _ = _extent(mesh, torch.distributed.get_world_size())
    return [list(each) for each in zip(mesh.mesh_dim_names or [None] * len(sizes), sizes, strict=True)]


@functools.lru_cache(maxsize=4096)
def _cut_out(whole: Shape, cuts: _Cuts, sizes: Shape, coordinate: Shape) -> tuple[Any, Shape]:
    """The offsets and the shape of the part at `coordinate`."""
    axes = []
    for axis, length in enumerate(whole):
        runs = [range(length)]
        steps = [
            _Step(cut[1], *place)
            for cut, *place in zip(cuts, sizes, coordinate, strict=True)
            if cut and cut[0] == axis
        ]
        for factor, count, index in _in_true_order(steps):
            # A strided shard takes its chunk of each of `factor` chunks. A plain one has the factor 1.
            chunks = (_chunk(_chunk(runs, factor, each), count, index) for each in range(factor))
            runs = _joined([run for chunk in chunks for run in chunk])
        axes.append(runs)
    return offsets_of(axes), tuple(sum(map(len, runs)) for runs in axes)


def _in_true_order(steps: list[_Step]) -> list[_Step]:
    """A factor may only say that later dimensions of the mesh have cut first, as under FSDP2 with TP.

    If the length is uneven, that gives other parts than taking the steps as they stand.
    """
    ordered: list[_Step] = []
    for step in reversed(steps):
        pieces = list(itertools.accumulate((each.chunks for each in ordered), operator.mul, initial=1))
        if step.factor not in pieces:
            return steps
        ordered.insert(pieces.index(step.factor), step._replace(factor=1))
    return ordered


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """As `torch.chunk` cuts: equal chunks rounded up, so that the last ones may be short or empty."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return list(filter(None, chunk))


def _joined(runs: list[range]) -> list[range]:
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def _as_saved(node: Node, shape: Shape, mesh: Any) -> Layout:
    from torch.distributed.tensor.placement_types import Replicate, _StridedShard
    from torch.distributed.tensor.placement_types import Shard as PlainShard

    placements = []
    for cut in node["placements"] if len(node["placements"]) == mesh.ndim else [None] * mesh.ndim:
        if cut is None:
            placements.append(Replicate())
        elif cut[1] == 1:
            placements.append(PlainShard(cut[0]))
        else:
            placements.append(_StridedShard(cut[0], split_factor=cut[1]))
    return Layout(mesh, tuple(placements), shape, torch.empty(shape, device="meta").stride())


def _find_mesh(saved: list[list[Any]]) -> Any:
    """The program's mesh with these dimensions or, failing that, with their names."""
    from torch.distributed.device_mesh import DeviceMesh

    if not torch.distributed.is_initialized():
        return None
    # A mesh on the same ranks as another is as good as that one.
    live = [each for each in gc.get_referrers(DeviceMesh) if type(each) is DeviceMesh]
    meshes = {
        (each.device_type, str(each.mesh.tolist()), each.mesh_dim_names): each for each in live
    }.values()
    found = [
        each for each in meshes if [name for name, _ in _dimensions(each)] == [name for name, _ in saved]
    ]
    found = [each for each in found if _dimensions(each) == saved] or found
    found = [each for each in found if each.get_coordinate() is not None] or found
    if len(found) > 1:
        advice = "name their dimensions, or put a DTensor here in the state"
        raise LookupError(f"it was a DTensor, and the program has {len(found)} meshes like its own: {advice}")
    return found[0] if found else None
