"""What stepkeeper needs to know about a library. Each library has one adapter."""

from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, SupportsFloat

from numpy.typing import NDArray

from stepkeeper._ranks import Team, TrainingThread

from ._gpu_copying import GpuCopier
from ._joining import Join, JoinListener
from ._loading import DataTools, IndexedPass, LoadEvent, Split
from ._placement import Placement
from ._records import Records
from ._settings import Tuner
from ._shards import Part, Shape, Shard

Node = dict[str, Any]  # a JSON object in a manifest's tree
FoundMeshes = dict[str, Any]  # the live mesh for each saved one, since looking for it is slow


class Described(NamedTuple):
    """An array as it will be stored."""

    dtype: str  # a key of DTYPES
    shape: Shape
    source: Any  # what `Adapter.copy` reads
    identity: Hashable  # equal for arrays that are tied
    details: Node | None = None  # whatever else it takes to rebuild it
    shard: Shard | None = None


class Stateful(NamedTuple):
    """An object that is restored by handing it back its state."""

    kind: str  # must be the same at restore
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # The live values that a stored state is checked against. The default is `get()`.
    template: Callable[[], Any] | None = None
    # Why a restored state cannot be set, if it cannot.
    objection: Callable[[Any], str | None] | None = None
    # Whether `set` puts arrays on their devices by itself.
    places_arrays: bool = False
    # The keys of its state that a restart must build too, each with its array, or None if any will do.
    required: Callable[[], dict[str, Any]] = dict
    # The live values that guide a restore which checks nothing. The default is `get()`.
    guide: Callable[[], Any] | None = None
    # For a generator: a value that changes with its state, and that is quick to get and to compare.
    mark: Callable[[], Any] | None = None


# Gives the objects of the state that a value is a part of, by their paths.
StateObjects = Callable[[], Mapping[str, Any]]


class Attributes(NamedTuple):
    """An object's attributes, and which of them to save if training changes them."""

    values: dict[str, Any]
    is_tracked: Callable[[str, Any], bool]


class HiddenState(Protocol):
    """What training changes in a state's objects, and their own `state_dict` leaves out."""

    def begin_training(self, zeroes_gradients: bool) -> None:
        """What differs from now on is saved. All else is left to the program, which may be edited."""

    def get(self) -> Any: ...

    def template(self) -> Any:
        """The live values that guide a restore."""

    def set(self, state: Any) -> None: ...

    def close(self) -> None: ...


class ShardedLike:
    """In a template, stands for a dict of arrays yet to come, which are sharded if this array is."""

    def __init__(self, array: Any) -> None:
        self.array = array


class Spread(dict[Any, Any]):
    """This rank's items of a dict that is spread over several ranks. A restore takes them from any."""

    ranks: list[int] | None = None  # that it is spread over, unless all
    # Gives the whole dict, or raises, for a process that saves without the others.
    gathered: Callable[[], dict[Any, Any]] | None = None
    others: Container[Any] = ()  # in a template, the keys that are not to be restored on this rank


class Stored(Hashable, Protocol):
    """A stored array, read on demand."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape:
        """The whole array's, also when it is stored in shards."""

    @property
    def shard(self) -> Shard | None:
        """The place of this rank's part, if the array is read by the ranks that saved it in shards."""

    def whole(self) -> NDArray[Any]:
        """The array, in its dtype's carrier. Raises LookupError if shards of it are missing."""

    def shards(self) -> Sequence[Part]:
        """With this rank's own last. An array that is not sharded is its own one part."""

    @property
    def meshes(self) -> FoundMeshes | None:
        """Shared by all arrays of one restore. None if one that has no live layout to take is to be whole."""


# Gives a block after which every random stream that a loader may draw from is as it was before.
Rewinder = Callable[[Any], AbstractContextManager[None]]


class Adapter:
    """The defaults suit a library that has no such thing."""

    library: str
    # Its arrays never change, so none is a view of our memory, and one may replace another library's.
    is_immutable = False

    # Arrays

    def is_array(self, kind: type) -> bool:
        return False

    def describe(self, array: Any) -> Described:
        """Raises TypeError, with the reason, for an array that cannot be stored."""
        raise NotImplementedError

    def target(self, memory: NDArray[Any], dtype: str) -> Any:
        """What `copy` writes to, given memory of the stored shape in the dtype's carrier."""
        return memory

    def copy(self, sources: list[Any], targets: list[Any]) -> None:
        raise NotImplementedError

    def gpu_copier(self) -> type[GpuCopier] | None:
        """What takes over from `copy` for the arrays on GPUs, once the program uses one."""

    def view(self, target: Any, like: Any) -> Any:
        """A filled `target`, as an array that can stand in for `like`."""
        raise NotImplementedError

    def detached_copy(self, array: Any) -> Any:
        """A copy of an array that `copy.deepcopy` would refuse, or else None."""

    def reduced(self, array: Any) -> tuple[Any, ...] | None:
        """What `__reduce__` could give for `array`, if that is much quicker than what it does give."""

    def sample(self, source: Any, stride: int) -> Any:
        """Every `stride`th element of `source`."""
        return source.reshape(-1)[::stride]

    def is_on_host(self, source: Any) -> bool:
        """Whether numpy can read `source` without waiting for a device."""
        return False

    def count_of_writes(self, array: Any) -> int:
        """A number that most changes in place raise."""
        return 0

    def capture_scalar(self, array: Any, /) -> SupportsFloat:
        """The one number in `array` as it is now, without waiting for a device. Raises NotAScalarError."""
        raise NotImplementedError

    def build(self, stored: Stored, node: Node, like: Any, place: bool) -> Any:
        """A new array. With `place` it goes where `like` is or, with no `like`, where the saved one was."""
        raise NotImplementedError

    def is_writable(self, array: Any) -> bool:
        return False

    def write(self, array: Any, value: Any) -> None:
        raise NotImplementedError

    # Views

    def placement(self, array: Any, /) -> Placement | None:
        """None for an array that shares its memory with no other, or whose memory is out of reach."""

    def raw_bytes(self, array: Any, /) -> Any:
        """The memory of a dense array that has a placement, as a flat array of bytes."""
        raise NotImplementedError

    def view_of_bytes(self, raw: Any, offset: int, strides: Sequence[int], like: Any, /) -> Any:
        """A view such as `like` into any library's `raw_bytes`, or None if there can be none."""

    # Many small arrays as one

    def form_of(self, array: Any, /) -> Hashable | None:
        """Equal for arrays that differ only in their values. None for one that cannot be stacked."""

    def forms_of(self, arrays: list[Any]) -> list[Any] | None:
        """For arrays of one class: equal if each has the form that it had. None if any has none."""
        forms = list(map(self.form_of, arrays))
        return None if None in forms else forms

    def address_of(self, array: Any, /) -> int:
        """Of arrays of one form, equal for those that are tied."""
        raise NotImplementedError

    def stack(self, arrays: list[Any], /) -> Any:
        raise NotImplementedError

    def unstack(self, stack: Any, node: Node) -> list[Any]:
        """Each row with memory of its own, so that none keeps the others alive. `node` describes a row."""
        raise NotImplementedError

    # Other values

    def stateful(self, value: Any, objects: StateObjects) -> Stateful | None:
        """How to get and set the state of a random generator, or of an object that needs special care."""

    def records(self, kind: type) -> Records | None:
        """If instances of this class are stored as their fields."""

    def is_opaque(self, value: Any) -> bool:
        """Whether it is a mapping that must not be looked into, since reading an item runs code."""
        return False

    def parts_of(self, value: Any) -> list[Any] | None:
        """The live objects and arrays that are saved with `value`, if it is a model of this library's."""

    def is_generator(self, kind: type) -> bool:
        return False

    def global_generators(self) -> dict[str, Any]:
        """The generators that the library draws from when it is given none."""
        return {}

    def seed(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def split(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        """The kind and the parts of another value of this library's, if it can be stored as parts."""

    def join(self, kind: str, parts: dict[str, Any], like: Any) -> Any:
        """Undo `split`. Raises LookupError, with the reason, if that takes a `like` of the same kind."""
        raise NotImplementedError

    def refiller(self, live: Any, joined: Any) -> Callable[[], None] | None:
        """If `live` can be changed in place, the function that makes it equal to what `join` gave."""

    # Training

    def attributes_of(self, value: Any) -> Iterable[tuple[str, Attributes]]:
        """Those of a model's parts, by their names, that training may change."""
        return ()

    def hidden_state(self, objects: Mapping[str, Any], step: Callable[[], int]) -> HiddenState | None:
        """Whatever else of the `objects` of a state must be saved. `step` counts the finished steps."""

    def attached_code(self, value: Any, /) -> Iterable[tuple[str, str]]:
        """The hooks and functions that are set on `value`: the path of each one's part, and what it is."""
        return ()

    def platform(self) -> dict[str, str]:
        """What the results of this library's kernels may depend on, such as its version."""
        return {}

    def flaw_of(self, value: Any, /) -> str | None:
        """What this object of a state, or this loader, keeps that cannot be saved, if it does."""

    def on_backward_through(self, array: Any, callback: Callable[[], object], /) -> None:
        """If `array` is part of an autograd graph, call `callback` when a gradient passes through it."""

    def flaws(self) -> Iterable[tuple[str, str]]:
        """The program's functions that keep what cannot be saved, each with what that is."""
        return ()

    def keeps_nothing(self, value: Any, /) -> bool:
        """Whether what a step changes in `value` is of no use to the next step."""
        return False

    def is_saved_unasked(self, value: Any) -> bool:
        """Whether a loop that uses `value` has it saved: nobody would think of it as state."""
        return False

    def team(self, training: TrainingThread) -> Team | None:
        """The ranks that the program has set up, if there are several."""

    def prepare_ranks(self, objects: Iterable[Any], /) -> None:
        """Called on every rank with the program's objects, before the restore and at an outermost loop."""

    def flaws_of_ranks(self, objects: Iterable[Any], /) -> Iterable[tuple[str, str]]:
        """The objects that `prepare_ranks` could not prepare, each with what follows from that."""
        return ()

    def replicas_of(self, value: Any, /) -> int | None:
        """If `value` is a model, on how many ranks it is kept alike."""

    def watch_joins(self, listener: JoinListener) -> Callable[[], None] | None:
        """Tell `listener` of each `Join`, until the function that this returns is called."""

    def open_join(self) -> Join | None:
        """One that exists already, and so may have been entered before the run."""

    def tuners(self, objects: Mapping[str, Any], /) -> list[Tuner]:
        """One for each optimizer among the objects of a state."""
        return []

    # Loaders

    def loader_generators(self) -> dict[str, Any]:
        """The generators of the loaders that exist, by names that a restart will give them too."""
        return {}

    def guard_loaders(self, rewound: Rewinder) -> None:
        """Until `release_loaders`, have workers survive a signal, and starting them draw nothing."""

    def release_loaders(self, end_workers: bool) -> None:
        """Undo `guard_loaders`."""

    def finish_lazy_load(self, loader: Any) -> bool:
        """If `loader` takes up a loaded state only at its next `iter`, do that now and return True."""
        return False

    def has_lossy_state(self, loader: Any) -> bool:
        """Whether the `state_dict` of this part of a loader is too little for an exact resume."""
        return False

    def drop_loaded_state(self, loader: Any, is_first_pass: bool) -> None:
        """Have this part of a loader begin its next pass as it would in an unbroken run."""

    def skip_passes(self, loader: Any, count: int) -> None:
        """Have a loader that counts its passes out of sight count these too."""

    def wrapped_loader(self, loader: Any) -> tuple[Any, int] | None:
        """The loader whose batches this one hands on one for one, and by how many it looks ahead."""

    def groups(self, loader: Any, batches: Iterator[Any], size: int) -> Iterator[list[Any]] | None:
        """The batches in lists, if that takes more than cutting them up."""

    def indexed_pass(
        self, loader: Any, tools: DataTools, taken: Callable[[], int], look_ahead: int
    ) -> IndexedPass | None:
        """`taken` counts the batches that are trained on, which a wrapper runs `look_ahead` ahead of."""

    def split_of(self, loader: Any) -> Split | None:
        """If this loader gives each rank its share of one order, as with a `DistributedSampler`."""

    def spy_on_loads(self, spy: Callable[[LoadEvent], None] | None) -> None:
        """Tell `spy` what any loader with an index does, until it is replaced by None."""


def dense_order(shape: Shape, strides: Sequence[int]) -> list[int] | None:
    """The axes from the slowest in memory to the fastest, unless that is their own order.

    It is stored because kernels, and so the bits of their results, can depend on it.
    """
    if any(stride <= 0 for stride in strides):
        return None
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return None if order == sorted(order) else order


class Leaf(NamedTuple):
    """An array to be stored, less its data: usually the same from one save to the next."""

    key: str
    dtype: str
    shape: Shape
    shard: Shard | None
    adapter: Adapter
    element: str | None = None  # the real dtype, also of one stored as bytes; None for plain values
    is_stack: bool = False  # of a table's many small arrays

    @property
    def is_packed(self) -> bool:
        """Whether it stands for many values, so that no live array could take its place."""
        return self.element is None or self.is_stack
