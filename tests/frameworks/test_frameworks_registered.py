"""Adapters that users register for their own types."""

import collections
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
from stepkeeper._frameworks import registrations


@pytest.fixture(autouse=True)
def forget_adapters():
    yield
    registrations.clear()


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
    with pytest.raises(CheckpointError, match=r"from_state of state\['id'\] raised ValueError"):
        Checkpointer(tmp_path).restore(state)
    registrations.clear()
    with pytest.raises(SignatureMismatchError, match=r"state\['id'\].*uuid:UUID.*register_adapter"):
        Checkpointer(tmp_path).restore(state)
    assert exact(state) == exact({"w": np.zeros(2), "id": None})


@pytest.mark.parametrize(
    ("get_state", "why"),
    [
        (vars, r"\['rng'\].*a Generator is restored in place, so the adapter needs set_state"),
        (lambda simulator: collections.deque([simulator.rng]), "needs set_state"),
        (lambda x: x, "another Simulator"),
    ],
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
        (collections.OrderedDict, {"from_state": dict}, "OrderedDict cannot have an adapter"),
        (np.ndarray, {"from_state": np.array}, "ndarray cannot have an adapter"),
        (Table, {}, "pass either"),
        (Table, {"from_state": Table, "set_state": setattr}, "pass either"),
        (Table, {"from_state": "Table"}, "must be functions"),
    ],
)
def test_a_wrong_registration_is_refused(kind, options, why):
    with pytest.raises(TypeError, match=why):
        register_adapter(kind, vars, **options)


def test_a_class_that_no_module_holds_and_a_rare_builtin_come_back_where_there_was_none():
    class Local(Table):
        pass

    register_adapter(Local, lambda table: table.rows, from_state=Local)
    register_adapter(slice, lambda part: [part.start, part.stop], from_state=lambda ends: slice(*ends))
    table, part = round_trip([Local([1]), slice(1, 2)], [])
    assert (type(table), table.rows, part) == (Local, [1], slice(1, 2))


def test_a_subclass_with_a_state_dict_keeps_what_the_adapter_of_its_base_would_lose():
    class Damped(Simulator):
        damping = 0

        def state_dict(self):
            return {"damping": self.damping}

        def load_state_dict(self, state):
            self.damping = state["damping"]

    register_adapter(Simulator, lambda simulator: None, set_state=lambda simulator, state: None)
    saved = Damped()
    saved.damping = 3
    assert round_trip(saved, Damped()).damping == 3


def test_a_registered_tensor_subclass_is_still_a_tensor_to_logs_and_jobs():
    torch = pytest.importorskip("torch")
    scaled, results = type("Scaled", (torch.Tensor,), {}), []
    register_adapter(scaled, lambda t: t.tolist(), from_state=torch.tensor)
    loss = (torch.ones(1, requires_grad=True) * 2).as_subclass(scaled)
    with Run() as run:
        run.every(lambda step: loss, steps=1, then=lambda copy: results.append(copy.item()))
        for _ in run.steps(1):
            run.log(loss=loss)
    assert results == [2]


def test_many_registered_arrays_are_not_pooled_as_bare_ones(tmp_path):
    register_adapter(np.memmap, np.asarray, from_state=lambda array: array.view(np.memmap))
    save(tmp_path, {f"w{index}": np.ones(2).view(np.memmap) for index in range(20)})
    Checkpointer(tmp_path).restore(state := {"w7": None})
    assert (type(state["w7"]), state["w7"].tolist()) == (np.memmap, [1, 1])


def test_a_rebuilt_value_does_not_take_the_place_of_an_array():
    register_adapter(uuid.UUID, str, from_state=uuid.UUID)
    with pytest.raises(SignatureMismatchError, match="has a ndarray and the checkpoint has a uuid:UUID"):
        round_trip(uuid.uuid4(), np.ones(2))


def test_a_forgotten_set_state_adapter_is_named(tmp_path):
    register_simulator()
    save(tmp_path, {"simulator": Simulator()})
    registrations.clear()
    with pytest.raises(SignatureMismatchError, match=r"has a Simulator.*register_adapter"):
        Checkpointer(tmp_path).restore({"simulator": Simulator()})
