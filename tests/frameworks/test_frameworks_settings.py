"""OmegaConf and pydantic objects in the state."""

import enum
from pathlib import Path

import numpy as np
import pytest
from cli_support import files_of
from exact_support import Warnings

from stepkeeper import Checkpointer, Run

omegaconf, pydantic = pytest.importorskip("omegaconf"), pytest.importorskip("pydantic")
OmegaConf = omegaconf.OmegaConf


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Data(pydantic.BaseModel, frozen=True):
    root: Path = Path("data")
    mirror: pydantic.HttpUrl = pydantic.HttpUrl("http://127.0.0.1/data")


class Settings(pydantic.BaseModel, extra="allow", validate_assignment=True):
    lr: float = 0.1
    size: Size = Size.SMALL
    data: Data = Data()
    stages: list[Data] = pydantic.Field(default_factory=list)
    token: pydantic.SecretStr = pydantic.SecretStr("hunter2")
    _misses: int = 0


def hydra_style(rate=0.1, **more):
    config = OmegaConf.create(
        {"optimizer": {"lr": rate, "betas": [0.9, 0.99]}, "twice": "${optimizer.lr}", "later": "???", **more}
    )
    OmegaConf.set_struct(config, True)
    return config


def test_an_omegaconf_is_restored_in_place_with_its_flags_and_interpolations(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    config = hydra_style(token="${oc.env:TOKEN}", size=Size.SMALL)
    with Run(tmp_path, {"config": config}) as run:
        for _ in run.steps(2):
            config.optimizer.lr /= 2
            config.optimizer.betas[0], config.size = 0.5, Size.LARGE
    assert not any(b"hunter2" in content for content in files_of(tmp_path).values())

    again = hydra_style(token="${oc.env:TOKEN}", size=Size.SMALL)
    inner = again.optimizer
    OmegaConf.set_readonly(inner, True)
    with Warnings() as said, Run(tmp_path, {"config": again}):
        pass
    assert (again, said) == (config, [])
    assert (inner.lr, again.twice, again.token) == (0.025, 0.025, "hunter2")
    assert OmegaConf.is_readonly(inner)
    assert OmegaConf.is_struct(again)


def test_an_edit_to_an_omegaconf_is_named_and_its_new_key_stays(tmp_path):
    for config in hydra_style(), hydra_style(0.3, dropout=0.5):
        with Warnings() as said, Run(tmp_path, {"config": config}) as run:
            list(run.steps(2))
    assert (config.optimizer.lr, config.dropout) == (0.1, 0.5)
    assert "state['config']['optimizer']['lr'] is 0.1, not 0.3" in said[0]


def test_a_pydantic_model_is_restored_in_place_and_its_secret_is_not_stored(tmp_path):
    settings = Settings()
    with Run(tmp_path, {"settings": settings}) as run:
        for step in run.steps(2):
            settings.lr, settings.size, settings.note = settings.lr / 2, Size.LARGE, "extra"
            settings.stages.append(Data(root=f"stage-{step}", mirror="http://127.0.0.1/other"))
            settings._misses += 1
    assert not any(b"hunter2" in content for content in files_of(tmp_path).values())

    again = Settings(token="rotated")
    with Warnings() as said, Run(tmp_path, {"settings": again}):
        pass
    assert (again.token.get_secret_value(), again._misses, said) == ("rotated", 2, [])
    assert again.model_dump(exclude={"token"}) == settings.model_dump(exclude={"token"})
    assert again.data == Data()


def test_an_edit_to_a_pydantic_model_is_named(tmp_path):
    for settings in Settings(), Settings(data=Data(root="other")):
        with Warnings() as said, Run(tmp_path, {"settings": settings}) as run:
            list(run.steps(2))
    assert "state['settings']['data']['root'] is 'data', not 'other'" in said[0]


def test_settings_that_the_loop_only_reads_need_not_be_in_the_state(tmp_path):
    config, settings, weights = hydra_style(), Settings(), np.zeros(1)
    with Warnings() as said, Run(tmp_path, {"weights": weights}) as run:
        for _ in run.steps(5):
            weights += config.optimizer.lr + settings.lr
    assert said == []
    assert Checkpointer(tmp_path / "checkpoints").steps() == [5]


def test_an_interpolation_in_a_list_that_training_has_changed_stays_one(tmp_path):
    for total in (1, 2):
        config = OmegaConf.create({"n": 1, "items": [0, "${n}"]})
        with Run(tmp_path, {"config": config}) as run:
            for _ in run.steps(total):
                config["items"][0] += 1
                config["items"].append(7)
    assert OmegaConf.to_container(config)["items"] == [2, "${n}", 7, 7]


def test_a_secret_that_is_given_later_or_lies_in_a_dict_stays_the_programs(tmp_path):
    class Access(pydantic.BaseModel):
        token: pydantic.SecretStr | None = None
        keys: dict[str, pydantic.SecretStr]

    for access in Access(keys={"a": "old"}), Access(token="given", keys={"a": "new"}):
        with Run(tmp_path, {"access": access}) as run:
            list(run.steps(1))
    assert (access.token.get_secret_value(), access.keys["a"].get_secret_value()) == ("given", "new")
