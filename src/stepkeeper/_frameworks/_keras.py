"""Keras 3 on any back end: its models, optimizers, metrics, variables and seed generators."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator

from stepkeeper._base import log

from ._adapter import Adapter, Attributes, HiddenState, Stateful, StateObjects
from ._settings import Edit, Revisions, Settings, Tuner, rescaled

# In a model's state, beside its own variables.
_BUILD, _OPTIMIZER, _METRICS = "(build)", "(optimizer)", "(metrics)"
# In an optimizer's: the places in the state of the variables that it updates, and its kind.
_UPDATED, _CLASS = "(updated)", "(class)"


class _GlobalSeeds:
    """What `keras.random` draws from when it is given no seed. Keras makes it at its first use."""

    def get(self) -> Any:
        generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
        return None if generator is None else generator.state.numpy()

    def set(self, state: Any) -> None:
        generator = None if state is None else keras.random.SeedGenerator(0, name="global_seed_generator")
        if generator:
            generator.state.assign(state)
        global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, generator)

    def seed(self, seed: int) -> None:
        if self.get() is not None:
            self.set([seed % 2**31, 0])


_GLOBAL_SEEDS = _GlobalSeeds()


class KerasAdapter(Adapter):
    library = "keras"

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        if isinstance(value, _GlobalSeeds):
            return Stateful("keras.SeedGenerator", value.get, value.set, mark=lambda: repr(value.get()))
        if "state_dict" in vars(type(value)):  # the user's class knows what it needs
            return None
        if isinstance(value, keras.Layer):
            return _layer_state(value, objects)
        if isinstance(value, keras.Optimizer):
            return _optimizer_state(value, objects)
        if isinstance(value, keras.Variable):
            return Stateful("keras.Variable", lambda: value.value, value.assign, places_arrays=True)
        if isinstance(value, keras.Metric | keras.random.SeedGenerator):
            return _variables_state(value)
        return None

    def parts_of(self, value: Any) -> list[Any] | None:
        if not isinstance(value, keras.Layer | keras.Optimizer):
            return None
        owners = [value, *filter(None, [_optimizer_of(value)]), *getattr(value, "metrics", ())]
        variables = [each for owner in owners for each in owner.variables]
        return [*owners[1:], *_layers_in(value)[1:], *variables, *(each.value for each in variables)]

    def attributes_of(self, value: Any) -> Iterator[tuple[str, Attributes]]:
        """Numbers such as a dropout rate. A flag stands for set-up that a new process has yet to do."""
        for at, part in enumerate(_layers_in(value)):
            yield (
                str(at),
                Attributes(vars(part), lambda name, each: type(each) in (int, float) and name[0] != "_"),
            )

    def hidden_state(self, objects: Mapping[str, Any], step: Callable[[], int]) -> HiddenState:
        return _Freezing({path: each for path, each in objects.items() if isinstance(each, keras.Layer)})

    def global_generators(self) -> dict[str, Any]:
        return {"keras": _GLOBAL_SEEDS}

    def tuners(self, objects: Mapping[str, Any]) -> list[Tuner]:
        optimizers = {path: _optimizer_of(each) or each for path, each in objects.items()}
        paths = {each: path for path, each in optimizers.items() if isinstance(each, keras.Optimizer)}
        return [_KerasTuner(path, optimizer) for optimizer, path in paths.items()]


def _optimizer_of(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None) if isinstance(model, keras.Model) else None
    return optimizer if isinstance(optimizer, keras.Optimizer) else None


def _layers_in(value: Any) -> list[Any]:
    """It is the first of them."""
    return list(value._flatten_layers()) if isinstance(value, keras.Layer) else []


def _keyed(variables: Sequence[Any]) -> dict[str, Any]:
    """By their order, since Keras numbers the layers in a name by how many the process has made."""
    return {f"{at}.{each.name}": each.value for at, each in enumerate(variables)}


def _variables_in(state: Mapping[str, Any]) -> list[Any]:
    return [value for key, value in state.items() if not key.startswith("(")]


def _misfit(variables: Sequence[Any], state: Mapping[str, Any]) -> str | None:
    saved, live = (
        [list(each.shape) for each in _variables_in(state)],
        [list(each.shape) for each in variables],
    )
    if len(saved) != len(live):
        advice = "if it makes some at its first use, build it above the block"
        return f"it has {len(live)} variables, and the checkpoint {len(saved)}: {advice}"
    pairs = enumerate(zip(saved, live, strict=True))
    return next(
        (f"its variable {at} is {now}, and the saved one {then}" for at, (then, now) in pairs if then != now),
        None,
    )


def _assign(variables: Sequence[Any], state: Mapping[str, Any]) -> None:
    if misfit := _misfit(variables, state):
        raise ValueError(misfit)
    for variable, value in zip(variables, _variables_in(state), strict=True):
        variable.assign(value)


def _variables_state(owner: Any) -> Stateful:
    def variables() -> list[Any]:
        return [owner.state] if isinstance(owner, keras.random.SeedGenerator) else list(owner.variables)

    return Stateful(
        "keras.Variables",
        lambda: _keyed(variables()),
        lambda state: _assign(variables(), state),
        dict,
        lambda state: _misfit(variables(), state),
        places_arrays=True,
    )


def _layer_state(layer: Any, objects: StateObjects) -> Stateful:
    """A compiled model has its optimizer and its metrics with it."""

    def optimizer() -> Stateful | None:
        own = _optimizer_of(layer)
        return own and _optimizer_state(own, lambda: {"": layer})

    def get() -> dict[str, Any]:
        state = _keyed(layer.variables) | {_BUILD: layer.get_build_config() if layer.built else None}
        if _optimizer_of(layer) and any(each is _optimizer_of(layer) for each in objects().values()):
            state[_OPTIMIZER] = None  # it is saved under its own name
        elif own := optimizer():
            state[_OPTIMIZER] = own.get()
        return state | {_METRICS: [_keyed(each.variables) for each in layer.metrics]}

    def objection(state: Any) -> str | None:
        if not layer.built and state[_BUILD]:
            layer.build_from_config(state[_BUILD])
        if state.get(_OPTIMIZER) and not _optimizer_of(layer):
            return "the checkpoint has its optimizer: compile it above the block"
        own = optimizer() if state.get(_OPTIMIZER) else None
        return _misfit(layer.variables, state) or (
            own.objection(state[_OPTIMIZER]) if own and own.objection else None
        )

    def set_(state: Any) -> None:
        _assign(layer.variables, state)
        if (own := optimizer()) and state.get(_OPTIMIZER):
            own.set(state[_OPTIMIZER])
        for metric, totals in zip(layer.metrics, state[_METRICS], strict=False):
            if _misfit(metric.variables, totals) is None:
                _assign(metric.variables, totals)
            elif any(keras.ops.any(each) for each in totals.values()):
                log.warning(
                    f"the totals of {metric.name} start again, since Keras makes them at the first step"
                )

    return Stateful("keras.Layer", get, set_, dict, objection, places_arrays=True)


def _optimizer_state(optimizer: Any, objects: StateObjects) -> Stateful:
    """Keras makes the moments at the first update, so a restore makes them for the same variables."""

    def places() -> dict[str, Any]:
        found = {}
        for path, value in objects().items():
            if hasattr(type(value), "assign"):
                found[path] = value
            elif hasattr(type(value), "trainable_variables"):
                found |= {f"{path}/{at}": each for at, each in enumerate(value.variables)}
        return found

    def get() -> dict[str, Any]:
        by_id = {id(each): place for place, each in places().items()}
        updated = "\n".join(by_id.get(id(each), "") for each in optimizer._trainable_variables)
        roles = _by_role(optimizer).items()
        values = {
            role: {str(at): each.value for at, each in enumerate(variables)} for role, variables in roles
        }
        return values | {_CLASS: type(optimizer).__name__, _UPDATED: updated if optimizer.built else None}

    def objection(state: Any) -> str | None:
        is_same = state[_CLASS] == type(optimizer).__name__
        return None if is_same else f"the checkpoint has another kind of optimizer, {state[_CLASS]}"

    def set_(state: Any) -> None:
        if not optimizer.built and state[_UPDATED] is not None:
            updated = list(map(places().get, state[_UPDATED].split("\n")))
            if any(each is None for each in updated):
                raise ValueError("it updates variables that the state lacks: build it above the block")
            optimizer.build(updated)
        for role, variables in _by_role(optimizer).items():
            if role in state:  # an edited setting may call for a new kind of moment
                _assign(variables, state[role])
        if "average" not in state:
            _start_averages(optimizer)

    return Stateful("keras.Optimizer", get, set_, dict, objection, places_arrays=True)


def _start_averages(optimizer: Any) -> None:
    """From the weights. Keras does so only at its very first update, and later would start from zero."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if optimizer.use_ema and optimizer.built:
        averages = optimizer._model_variables_moving_average
        for average, weight in zip(averages, optimizer._trainable_variables, strict=True):
            if average is not None:
                average.assign(weight)


def _by_role(optimizer: Any) -> dict[str, list[Any]]:
    """Its variables, under "momentum" and so on. The rest of their names has the numbers of layers."""
    found = defaultdict(list)
    for variable in optimizer.variables:
        found[variable.name.rpartition("_")[2]].append(variable)
    return found


class _Freezing:
    """Which layers and weights are trainable, for each model in which training has changed that."""

    def __init__(self, models: dict[str, Any]) -> None:
        self._models = models
        self._at_start: dict[int, bool] = {}
        self._changed: set[str] = set()

    def begin_training(self, zeroes_gradients: bool) -> None:
        self._at_start = {id(each): each.trainable for path in self._models for each in self._parts(path)}

    def get(self) -> dict[str, list[bool]]:
        for path in self._models.keys() - self._changed:
            if any(
                self._at_start.get(id(each), each.trainable) != each.trainable for each in self._parts(path)
            ):
                self._changed.add(path)
        return {path: [bool(each.trainable) for each in self._parts(path)] for path in sorted(self._changed)}

    def template(self) -> None:
        return None

    def set(self, state: dict[str, list[bool]]) -> None:
        for path in state.keys() & self._models.keys():
            self._changed.add(path)
            for part, is_trainable in zip(self._parts(path), state[path], strict=False):
                part.trainable = is_trainable

    def close(self) -> None:
        self._models = {}

    def _parts(self, path: str) -> list[Any]:
        """A layer comes before what is in it, since setting it sets all that too."""
        return [*_layers_in(self._models[path]), *self._models[path].weights]


class _KerasTuner:
    """Of an optimizer's settings only a fixed learning rate is saved. The others apply by themselves."""

    def __init__(self, path: str, optimizer: Any) -> None:
        self._path, self.optimizer = path, optimizer
        self.objects = [optimizer]
        self._edits: Sequence[Edit] = ()

    def settings(self) -> Settings:
        return {self._path: _settings_of(self.optimizer)}

    def revisions(self, edits: Sequence[Edit]) -> Revisions:
        self._edits = edits
        return {}

    def catch_up(self) -> str:
        for edit in self._edits:
            if edit.keys[-1] == "learning_rate" and type(edit.old) is type(edit.new) is float:
                self.optimizer.learning_rate = rescaled(_as_typed(self.optimizer.learning_rate), edit)
            elif edit.keys[-1] == "use_ema":  # the optimizer may have been restored before the weights
                _start_averages(self.optimizer)
        return ""

    def stretch(self, ratio: float, epochs: int) -> str:
        """Its schedules go by the optimizer's own count of steps, on which its moments depend too."""
        return ""


def _settings_of(optimizer: Any) -> dict[str, Any]:
    """Not from `get_config`, which a schedule of the user's need not have."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    rate = optimizer._learning_rate
    if isinstance(rate, keras.Variable):
        return _numbers_in(optimizer) | {"learning_rate": _as_typed(rate)}
    schedule = {"class": type(rate).__name__, **_numbers_in(rate)}
    return _numbers_in(optimizer) | {"learning_rate": schedule}


def _numbers_in(owner: Any) -> dict[str, Any]:
    public = {name: each for name, each in getattr(owner, "__dict__", {}).items() if name[0] != "_"}
    return {
        name: each
        for name, each in public.items()
        if isinstance(each, int | float | None) and name != "built"
    }


def _as_typed(rate: Any) -> float:
    """The shortest number that gives the variable its value."""
    return float(str(rate.numpy()))


ADAPTER = KerasAdapter()
