"""Looking into a stored tree without restoring it."""

from collections.abc import Iterator
from typing import Any

from stepkeeper._frameworks import Node

from ._encode import COLLECTIONS, MAPPINGS
from ._plain import CODECS

Keys = tuple[str, ...]


def children_of(node: Any) -> dict[str, Any] | None:
    """By their keys, as text. None for an array, a plain value, a pickle or a table."""
    if type(node) is list:
        return {str(at): each for at, each in enumerate(node)}
    if type(node) is not dict:
        return None
    if node["type"] in MAPPINGS and type(node["keys"]) is type(node["values"]) is list:
        return dict(zip(map(_spelled, node["keys"]), node["values"], strict=True))
    if node["type"] in COLLECTIONS:
        return children_of(node["items"])
    fields: dict[str, Any] | None = node.get("fields")
    return fields


def is_array(node: Any) -> bool:
    return type(node) is dict and "key" in node


def leaves_of(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    while type(node) is dict and node["type"] in ("stateful", "registered"):
        node = node["state"]
    if (children := children_of(node)) is None:
        yield keys, node
    for key, child in (children or {}).items():
        yield from leaves_of(child, (*keys, key))


def with_item(node: Node, keys: Keys, value: Any) -> Node:
    """A copy of the tree of some nested dicts, with another plain value under `keys`."""
    at, values = node["keys"].index(keys[0]), list(node["values"])
    values[at] = with_item(values[at], keys[1:], value) if keys[1:] else value
    return node | {"values": values}


def _spelled(key: Any) -> str:
    if type(key) is dict and key["type"] in CODECS:
        return str(CODECS[key["type"]].decode(key["value"]))
    if type(key) is dict and (parts := children_of(key)) is not None:
        return ".".join(map(_spelled, parts.values()))
    return str(key.get("name", key) if type(key) is dict else key)
