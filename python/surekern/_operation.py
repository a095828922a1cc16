"""The one description of an operation, from which every framework adapter works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

from surekern import _core

Array: TypeAlias = Any
"""Any object with `__dlpack__`."""
Integers: TypeAlias = int | Sequence[int] | Array
Reals: TypeAlias = float | Sequence[float] | Array
Shape: TypeAlias = tuple[int, ...]


class Kind(Enum):
    ARRAY = auto()
    UPDATED_ARRAY = auto()  # written in place, or returned anew where arrays are immutable
    # A number, a list or an array:
    INTEGERS = auto()
    COUNTERS = auto()  # 64 bits, signed or not
    REALS = auto()
    # Options, which tracing holds constant:
    INTEGER = auto()
    REAL = auto()
    FLAG = auto()
    TEXT = auto()
    # An object of the binding's that the call changes, which no tracer can follow:
    STATE = auto()


PER_ROW = (Kind.INTEGERS, Kind.COUNTERS, Kind.REALS)


def dtype_name(array: Array) -> str:
    return str(array.dtype).rpartition(".")[2]


class Placeholder(Enum):
    FRESH_SEED = auto()


@dataclass(frozen=True)
class Output:
    """A result. It is on the first input's device, and by default has its shape and type."""

    name: str
    # Takes the shapes of the inputs named in `shape_from` (None for one left out). Those are not checked
    # yet, so it must not fail on any.
    shape: Callable[..., Shape] | None = None
    shape_from: tuple[str, ...] = ()
    dtype: str | None = None
    dtype_from: str | None = None
    # `dtype` holds only if this input is given.
    dtype_if: str | None = None
    keeps_memory_order: bool = False
    wanted_if: str | None = None


def output_pair(function: str, out: Any, rule: str) -> tuple[Any, Any]:
    """`out=` for a function with two results. `rule` ends the error for anything else."""
    if out is None:
        return None, None
    if isinstance(out, (tuple, list)) and len(out) == 2:
        return out[0], out[1]
    raise TypeError(f"{function}: out is not a pair, but {rule}")


OPERATIONS: list["Operation"] = []
"""Those that can be traced."""


class Operation:
    """The binding of the same name takes a stream, an allocator, `inputs` and `outputs`, in that order."""

    def __init__(
        self,
        name: str,
        inputs: dict[str, Kind],
        outputs: Sequence[Output],
        *,
        autocast: tuple[str, ...] = (),
        differentiable: bool = True,
    ) -> None:
        self.name = name
        self.kernel: Callable[..., int] = getattr(_core, name.replace(".", "_"))
        self.kinds = tuple(inputs.values())
        self.outputs = tuple(outputs)
        self.names = (*inputs, *(output.name for output in outputs))
        self.position = {name: position for position, name in enumerate(self.names)}
        self.updated = tuple(i for i, kind in enumerate(self.kinds) if kind is Kind.UPDATED_ARRAY)
        self.autocast = tuple(self.position[name] for name in autocast)
        self.differentiable = differentiable
        self.has_state = Kind.STATE in self.kinds
        if not self.has_state:
            OPERATIONS.append(self)
        self.shortcut = _core.Shortcut(
            name.replace(".", "_"),
            [self._for_shortcut(output) for output in outputs],
            self.updated,
            self.kinds.index(Kind.STATE) if self.has_state else -1,
            differentiable,
            bool(autocast),
        )

    def _for_shortcut(self, output: Output) -> tuple[int, int, int, bool]:
        is_like_an_input = output.shape is None and (output.dtype is None or output.dtype_if is not None)
        like = (output.dtype_from or self.names[0]) if is_like_an_input else None
        like_at, unless, wanted_if = (
            self.position[name] if name else -1 for name in (like, output.dtype_if, output.wanted_if)
        )
        return like_at, unless, wanted_if, output.keeps_memory_order

    def wants(self, output: Output, inputs: Sequence[Any]) -> bool:
        if output.wanted_if is None:
            return True
        flag = inputs[self.position[output.wanted_if]]
        return not getattr(flag, "ndim", 0) and bool(flag)  # the binding refuses an array by name

    def shape_of(self, output: Output, inputs: Sequence[Any]) -> Shape | None:
        """None for the shape of the first input."""
        if output.shape is None:
            return None
        return output.shape(*[self._shape(name, inputs) for name in output.shape_from])

    def _shape(self, name: str, inputs: Sequence[Any]) -> Shape | None:
        value = inputs[self.position[name]]
        shape = getattr(value, "shape", None)
        if shape is not None or value is None:
            return None if shape is None else tuple(shape)
        if isinstance(value, (list, tuple, range)) and self.kinds[self.position[name]] in PER_ROW:
            return (len(value),)
        return tuple(self.described(name, inputs).shape)

    def dtype_of(self, output: Output, inputs: Sequence[Any]) -> str | None:
        """None for the type of the first input."""
        if output.dtype_if and inputs[self.position[output.dtype_if]] is None:
            return None
        source = self.described(output.dtype_from, inputs) if output.dtype_from else None
        return output.dtype if source is None else dtype_name(source)

    def described(self, name: str, inputs: Sequence[Any]) -> Any:
        """An input as something with a `shape` and a `dtype`, or None."""
        value = inputs[self.position[name]]
        if value is None or (hasattr(value, "shape") and hasattr(value, "dtype")):
            return value
        return _core.describe(self.name, name, value)

    def untraceable(self) -> TypeError:
        return TypeError(
            f"{self.name}: a sampler changes its own state, so it cannot be traced, and needs plain arrays; "
            "call it outside the traced function, or use sk.sample with a step array"
        )

    def no_gradient(self) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name}: a gradient is needed, but surekern has no backward pass for it"
        )
