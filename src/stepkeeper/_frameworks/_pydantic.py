"""Pydantic's models and settings."""

from typing import Any

import pydantic

from ._adapter import Adapter
from ._records import Records

_PRIVATE = "__pydantic_private__"


class _Models(Records):
    """A secret is not stored, so it stays the program's."""

    def is_frozen(self, kind: Any) -> bool:
        return bool(kind.model_config.get("frozen"))

    def fields(self, record: Any) -> dict[str, Any]:
        fields = vars(record) | (record.model_extra or {}) | (getattr(record, _PRIVATE) or {})
        return {name: value for name, value in fields.items() if not _holds_secret(value)}

    def blank(self, kind: Any) -> Any:
        return kind.model_construct()

    def set_fields(self, record: Any, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if _holds_secret(vars(record).get(name)):
                continue  # it was not set when the checkpoint was saved
            if name in type(record).__private_attributes__:
                getattr(record, _PRIVATE)[name] = value
            elif name not in type(record).model_fields and record.model_extra is not None:
                record.model_extra[name] = value
            else:
                if name not in vars(record) or repr(vars(record)[name]) != repr(value):
                    record.model_fields_set.add(name)
                vars(record)[name] = value


def _holds_secret(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(map(_holds_secret, value.values() if isinstance(value, dict) else value))
    return isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret)


class PydanticAdapter(Adapter):
    library = "pydantic"

    def records(self, kind: type) -> Records | None:
        return _Models() if issubclass(kind, pydantic.BaseModel) and hasattr(kind, "model_extra") else None

    def split(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        is_url = type(value).__module__ == "pydantic.networks" and hasattr(value, "scheme")
        return (type(value).__name__, {"url": str(value)}) if is_url else None

    def join(self, kind: str, parts: dict[str, Any], like: Any) -> Any:
        if not kind.endswith(("Url", "Dsn")) or not hasattr(pydantic, kind):
            raise LookupError(f"this version of pydantic has no {kind}")
        return getattr(pydantic, kind)(parts["url"])


ADAPTER = PydanticAdapter()
