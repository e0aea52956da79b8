"""DTensors: which elements of the whole a rank holds, and making one from those.

torch reports only where a shard starts, which is too little for a strided one. So the placements are
followed here, on runs of indices.
"""

import functools
import gc
import sys
import weakref
from typing import Any, NamedTuple

import torch

from stepkeeper._frameworks._adapter import Node
from stepkeeper._frameworks._shards import Shape, Shard, offsets_of

# For each dimension of a mesh: None if it replicates, or else the axis that it cuts and its split factor.
_Cuts = tuple[tuple[int, int] | None, ...]

# Looking for a mesh takes a pass over the whole heap, and so is not done for each array.
_found_meshes: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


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


def layout_to_restore(shape: Shape, node: Node, like: Any, is_read_alone: bool) -> Layout | None:
    """None if the array is to be whole. `like` is the live array, or the parameter that it is a moment of."""
    if is_sharded(like) and tuple(like.shape) == shape:
        return Layout.of(like)
    if "mesh" not in node:
        return None
    if is_sharded(like):
        return _as_saved(node, shape, like.device_mesh)
    if like is None and not is_read_alone and (mesh := _find_mesh(node["mesh"])):
        return _as_saved(node, shape, mesh)
    return None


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
    axes = [[range(size)] for size in whole]
    for cut, size, index in zip(cuts, sizes, coordinate, strict=True):
        if cut:
            # A strided shard takes its chunk of each of `factor` chunks. A plain one has the factor 1.
            axis, factor = cut
            chunks = (_chunk(_chunk(axes[axis], factor, each), size, index) for each in range(factor))
            axes[axis] = _joined([run for chunk in chunks for run in chunk])
    return offsets_of(axes), tuple(sum(map(len, runs)) for runs in axes)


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

    if mesh := _found_meshes.get(repr(saved)):
        return mesh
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
    return _found_meshes.setdefault(repr(saved), found[0]) if found else None
