"""Records: objects that are stored as their fields, and built again without running their code."""

import argparse
import dataclasses
import types
from typing import Any

_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Records:
    """How dataclasses and namespaces are taken apart and put together. An adapter may know other kinds."""

    @staticmethod
    def covers(kind: type) -> bool:
        return kind in _NAMESPACES or dataclasses.is_dataclass(kind)

    def is_frozen(self, kind: Any) -> bool:
        return kind not in _NAMESPACES and kind.__dataclass_params__.frozen

    def fields(self, record: Any) -> dict[str, Any]:
        declared = () if type(record) in _NAMESPACES else dataclasses.fields(record)
        present = {
            field.name: getattr(record, field.name) for field in declared if hasattr(record, field.name)
        }
        return present | getattr(record, "__dict__", {})

    def blank(self, kind: Any) -> Any:
        return kind() if kind in _NAMESPACES else object.__new__(kind)

    def set_fields(self, record: Any, fields: dict[str, Any]) -> None:
        """Without running any property or `__setattr__`."""
        for name, field in fields.items():
            if isinstance(getattr(type(record), name, None), types.MemberDescriptorType):
                object.__setattr__(record, name, field)
            else:
                vars(record)[name] = field
