"""OmegaConf's configurations, as Hydra hands them to a program."""

from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override

from ._adapter import Adapter, Stateful, StateObjects


class OmegaConfAdapter(Adapter):
    library = "omegaconf"

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if not self.is_opaque(value):
            return None
        return Stateful("omegaconf", lambda: _unresolved(value), lambda state: _refill(value, state))

    def is_opaque(self, value: Any) -> bool:
        return isinstance(value, DictConfig | ListConfig)


def _unresolved(config: Any) -> Any:
    """An interpolation stays one, so a secret that it reads from the environment is not stored."""
    return OmegaConf.to_container(config, resolve=False)


def _refill(config: Any, saved: Any) -> None:
    """Node by node, since the program may hold one. A key that the checkpoint lacks stays."""
    live = _unresolved(config)
    with flag_override(config, ["readonly", "struct"], [False, False]):
        if isinstance(live, list):
            del config[len(saved) :]
            config.extend(saved[len(live) :])
            live, saved = dict(enumerate(_unresolved(config))), dict(enumerate(saved))
        for key, value in saved.items():
            if key in live and repr(live[key]) == repr(value):
                continue
            if isinstance(value, dict | list) and type(live.get(key)) is type(value):
                _refill(config[key], value)
            else:
                config[key] = value


ADAPTER = OmegaConfAdapter()
