"""Adapters that users register for their own types."""

import datetime
import uuid
import zoneinfo

import numpy as np
import pytest
from checkpoint_support import exact, round_trip, save

from stepkeeper import (
    Checkpointer,
    CheckpointError,
    Run,
    SignatureMismatchError,
    UnstorableError,
    register_adapter,
)
from stepkeeper._frameworks import _registry


@pytest.fixture(autouse=True)
def forget_adapters():
    yield
    _registry._registrations.clear()
    _registry._array_adapter.cache_clear()


class Simulator:
    def __init__(self):
        self.position, self.rng = np.zeros(3), np.random.default_rng(0)


class Table:
    def __init__(self, rows):
        self.rows = rows


def register_simulator():
    register_adapter(Simulator, vars, set_state=lambda simulator, state: vars(simulator).update(state))


def test_a_run_resumes_exactly_with_both_kinds_in_its_state(tmp_path):
    def train(folder, stop_at=None):
        simulator = Simulator()
        with Run(folder, {"simulator": simulator, "seen": Table(np.zeros((1, 3)))}) as run:
            for step in run.steps(6):
                simulator.position += simulator.rng.normal(size=3)
                run.state["seen"] = Table(np.vstack([run.state["seen"].rows, simulator.position]))
                if step == stop_at:
                    run.request_stop()
        return exact(run.state["seen"].rows)

    register_simulator()
    register_adapter(Table, lambda table: table.rows, from_state=Table)
    assert train(tmp_path / "broken", stop_at=2) != train(tmp_path / "broken") == train(tmp_path / "whole")


def test_set_state_serves_subclasses_and_from_state_does_not():
    register_simulator()
    register_adapter(Table, lambda table: table.rows, from_state=Table)
    saved, live = (type("Pendulum", (Simulator,), {})() for _ in range(2))
    saved.position += 1
    assert round_trip(saved, live) is live
    assert live.position.tolist() == [1, 1, 1]
    with pytest.raises(UnstorableError, match=r"Sorted.*register_adapter"):
        round_trip(type("Sorted", (Table,), {})([]))


def test_an_adapter_takes_precedence_over_a_refusal():
    moment = datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC"))
    with pytest.raises(UnstorableError, match="time zone"):
        round_trip(moment)
    register_adapter(
        datetime.datetime,
        lambda moment: [moment.timestamp(), moment.tzinfo.key],
        from_state=lambda state: datetime.datetime.fromtimestamp(state[0], zoneinfo.ZoneInfo(state[1])),
    )
    assert exact(round_trip([moment])) == exact([moment])


def test_a_tensor_subclass_is_stored_by_its_adapter_even_after_it_was_seen_as_a_tensor():
    torch = pytest.importorskip("torch")
    scaled = type("Scaled", (torch.Tensor,), {})
    tensor = torch.ones(2).as_subclass(scaled)
    assert type(round_trip(tensor)) is torch.Tensor
    register_adapter(
        scaled, lambda t: t.as_subclass(torch.Tensor), from_state=lambda t: t.as_subclass(scaled)
    )
    back = round_trip(tensor, torch.zeros(5).as_subclass(scaled))
    assert (type(back), back.tolist()) == (scaled, [1, 1])


def test_a_restore_without_the_adapter_or_with_a_failing_one_changes_nothing(tmp_path):
    register_adapter(uuid.UUID, str, from_state=uuid.UUID)
    save(tmp_path, {"w": np.ones(2), "id": uuid.uuid4()})
    state = {"w": np.zeros(2), "id": None}
    register_adapter(uuid.UUID, str, from_state=int)
    with pytest.raises(CheckpointError, match="cannot be restored: ValueError"):
        Checkpointer(tmp_path).restore(state)
    _registry._registrations.clear()
    with pytest.raises(SignatureMismatchError, match=r"state\['id'\].*uuid:UUID.*register_adapter"):
        Checkpointer(tmp_path).restore(state)
    assert exact(state) == exact({"w": np.zeros(2), "id": None})


@pytest.mark.parametrize(
    ("get_state", "why"),
    [(vars, "holds a Generator, which needs set_state"), (lambda x: x, "another Simulator")],
)
def test_a_state_that_could_not_be_restored_is_refused_at_the_save(tmp_path, get_state, why):
    register_adapter(Simulator, get_state, from_state=dict)
    with pytest.raises(UnstorableError, match=why):
        save(tmp_path, {"simulator": Simulator()})


@pytest.mark.parametrize(
    ("kind", "options", "why"),
    [
        (Table([]), {"from_state": Table}, "takes a class"),
        (dict, {"from_state": dict}, "dict cannot have an adapter"),
        (np.ndarray, {"from_state": np.array}, "ndarray cannot have an adapter"),
        (Table, {}, "pass either"),
        (Table, {"from_state": Table, "set_state": setattr}, "pass either"),
        (Table, {"from_state": "Table"}, "must be functions"),
    ],
)
def test_a_wrong_registration_is_refused(kind, options, why):
    with pytest.raises(TypeError, match=why):
        register_adapter(kind, vars, **options)
