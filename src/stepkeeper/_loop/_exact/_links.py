"""Arrays that share their memory with one of the state's, as an observation may with its environment.

A restore makes a copy of each, which would no longer follow what is written to the other.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import Placement, array_adapter, stateful
from stepkeeper.checkpoint import PLAIN_TYPES, digest_of_all

from ._members import arrays_in, member_at, with_member


class Link(TypedDict):
    at: list[Any]  # the keys that lead to the array, in the value that holds it
    owner: list[Any]  # the name in the state, and the keys that lead to the array whose memory it is
    # Unless it is that very array, these two in bytes:
    offset: NotRequired[int]
    strides: NotRequired[list[int]]


class _Region(NamedTuple):
    """A dense array of the state that no other contains."""

    path: list[Any]
    array: Any
    placement: Placement


class Links:
    """Finds them in a state, as it is at one save."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def of(self, value: Any) -> list[Link]:
        """For the value of a variable."""
        return [link for keys, array in arrays_in(value) if (link := self._link(keys, array))]

    def within_state(self) -> dict[str, list[Link]]:
        """By the name of the entry that has the view."""
        found = {}
        for name, entry in self._state.items():
            if _may_come_back_apart(entry):
                found[name] = [each for each in self.of(entry) if each["owner"] != [name, *each["at"]]]
        return {name: links for name, links in found.items() if links}

    def _link(self, keys: list[Any], array: Any) -> Link | None:
        if path := self._paths_of_regions.get(id(array)):
            return Link(at=keys, owner=path)
        if (view := _placement(array)) is None:
            return None
        after = bisect.bisect(self._regions, _start(view), key=lambda each: _start(each.placement))
        if not after or not (region := self._regions[after - 1]).placement.contains(view):
            return None
        offset = view.address - region.placement.address
        return Link(at=keys, owner=region.path, offset=offset, strides=list(view.strides))

    @functools.cached_property
    def _paths_of_regions(self) -> dict[int, list[Any]]:
        return {id(each.array): each.path for each in self._regions}

    @functools.cached_property
    def _regions(self) -> list[_Region]:
        """In the order of their addresses."""
        bare = {name: each for name, each in self._state.items() if array_adapter(type(each))}
        others = {name: each for name, each in self._state.items() if name not in bare}
        # A bare entry comes last, since it is likely to be only another name for an object's array.
        dense = [
            _Region(path, array, placement)
            for path, array in [*arrays_in(others), *arrays_in(bare)]
            if (placement := _placement(array)) and placement.is_dense()
        ]
        regions: list[_Region] = []
        for each in sorted(dense, key=_outer_first):
            if not (regions and regions[-1].placement.contains(each.placement)):
                regions.append(each)
        return regions


def relinked(value: Any, links: Sequence[Link], state: Mapping[str, Any]) -> Any:
    """A copy stays if the state has other values there, as when a class leaves its array unsaved."""
    for link in links:
        name, *keys = link["owner"]
        copy, shared = member_at(value, link["at"]), member_at(state.get(name), keys)
        if "offset" in link:
            shared = _view_into(shared, link["offset"], link["strides"], copy)
        if shared is copy or type(shared) is not type(copy) or not array_adapter(type(copy)):
            continue
        is_shared_already = (place := _placement(copy)) is not None and place == _placement(shared)
        if not is_shared_already and digest_of_all(shared) == digest_of_all(copy):
            value = with_member(value, link["at"], shared)
    return value


def _may_come_back_apart(entry: Any) -> bool:
    """A library restores its own objects' arrays in place."""
    if type(entry) in PLAIN_TYPES:
        return False
    return stateful(entry) is None or (is_user_module(type(entry).__module__) and not callable(entry))


def _placement(array: Any) -> Placement | None:
    adapter = array_adapter(type(array))
    return adapter.placement(array) if adapter else None


def _start(placement: Placement) -> tuple[str, int]:
    return placement.device, placement.address


def _outer_first(region: _Region) -> tuple[str, int, int]:
    return *_start(region.placement), -region.placement.nbytes()


def _view_into(array: Any, offset: int, strides: list[int], like: Any) -> Any:
    """None unless it fits, since the program may have been edited."""
    owner, viewer = array_adapter(type(array)), array_adapter(type(like))
    whole, view = _placement(array), _placement(like)
    if not (owner and viewer and whole and view and len(strides) == len(view.shape)):
        return None
    if not whole.contains(view._replace(address=whole.address + offset, strides=strides)):
        return None
    return viewer.view_of_bytes(owner.raw_bytes(array), offset, strides, like)
