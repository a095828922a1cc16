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
    # An object of the binding's that the call changes, which only torch.compile can trace:
    STATE = auto()


PER_ROW = (Kind.INTEGERS, Kind.COUNTERS, Kind.REALS)
OPTIONS = (Kind.INTEGER, Kind.REAL, Kind.FLAG, Kind.TEXT)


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
    # An input whose shape, type and memory order it has instead. It is wanted only if that is an array.
    like: str | None = None
    # An earlier output, like the first input, which stands in for it where their types are the same.
    same_as: str | None = None


def gradient_name(name: str) -> str:
    return f"grad_{name}"


def gradients_of(*names: str) -> list[Output]:
    return [Output(gradient_name(name), like=name) for name in names]


def output_pair(function: str, out: Any, rule: str) -> tuple[Any, Any]:
    """`out=` for a function with two results. `rule` ends the error for anything else."""
    if out is None:
        return None, None
    if isinstance(out, (tuple, list)) and len(out) == 2:
        return out[0], out[1]
    raise TypeError(f"{function}: out is not a pair, but {rule}")


OPERATIONS: list["Operation"] = []


class Operation:
    """The binding of the same name takes a stream, an allocator, `inputs` and `outputs`, in that order.

    The inputs of its `backward` pass are named for this one's inputs and outputs and the outputs' gradients,
    and its outputs for the inputs' gradients. The inputs named in `by_rows`, and all the outputs, share any
    leading axes, along which nothing is mixed.
    """

    def __init__(
        self,
        name: str,
        inputs: dict[str, Kind],
        outputs: Sequence[Output],
        *,
        autocast: tuple[str, ...] = (),
        by_rows: tuple[str, ...] = (),
        differentiable: bool = True,
        backward: "Operation | None" = None,
    ) -> None:
        self.name = name
        self.identifier = name.replace(".", "_")
        self.kernel: Callable[..., int] = getattr(_core, self.identifier)
        self.kinds = tuple(inputs.values())
        self.outputs = tuple(outputs)
        self.names = (*inputs, *(output.name for output in outputs))
        self.position = {name: position for position, name in enumerate(self.names)}
        self.updated = tuple(i for i, kind in enumerate(self.kinds) if kind is Kind.UPDATED_ARRAY)
        self.autocast = tuple(self.position[name] for name in autocast)
        self.by_rows = tuple(self.position[name] for name in by_rows)
        self.differentiable = differentiable
        self.backward = backward
        self.has_state = Kind.STATE in self.kinds
        OPERATIONS.append(self)
        self.shortcut = _core.Shortcut(
            self.identifier,
            [self._for_shortcut(output) for output in outputs],
            self.updated,
            self.kinds.index(Kind.STATE) if self.has_state else -1,
            differentiable,
            bool(autocast),
        )

    def _for_shortcut(self, output: Output) -> tuple[int, int, int, bool]:
        if output.like:
            return -1 if output.same_as else self.position[output.like], -1, -1, True
        is_like_an_input = output.shape is None and (output.dtype is None or output.dtype_if is not None)
        like = (output.dtype_from or self.names[0]) if is_like_an_input else None
        like_at, unless, wanted_if = (
            self.position[name] if name else -1 for name in (like, output.dtype_if, output.wanted_if)
        )
        return like_at, unless, wanted_if, output.keeps_memory_order

    def wants(self, output: Output, inputs: Sequence[Any]) -> bool:
        if output.like:
            model = inputs[self.position[output.like]]
            return hasattr(model, "dtype") and not (output.same_as and model.dtype == inputs[0].dtype)
        if output.wanted_if is None:
            return True
        flag = inputs[self.position[output.wanted_if]]
        return not getattr(flag, "ndim", 0) and bool(flag)  # the binding refuses an array by name

    def only_wanted(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(self.outputs, results, strict=True)
        return [result if self.wants(output, inputs) else None for output, result in pairs]

    def saved_names(self) -> list[str]:
        """Of the inputs and outputs that the backward pass takes."""
        return [name for name in self.names if self.backward and name in self.backward.position]

    def wanting_saved(self, inputs: Sequence[Any]) -> list[Any]:
        """`inputs`, changed to ask for the optional outputs that the backward pass takes."""
        inputs = list(inputs)
        for output in self.outputs:
            if output.wanted_if and self.backward and output.name in self.backward.position:
                inputs[self.position[output.wanted_if]] = True
        return inputs

    def why_no_gradient(self, inputs: Sequence[Any]) -> str | None:
        """What these inputs take from an operation that has a backward pass."""
        for output in self.outputs:
            if output.dtype_if and inputs[self.position[output.dtype_if]] is not None:
                return f"a {output.dtype} result has none"
        return None

    def shape_of(self, output: Output, inputs: Sequence[Any]) -> Shape | None:
        """None for the shape of the first input."""
        if output.like:
            return self._shape(output.like, inputs)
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
        model = output.like or output.dtype_from
        source = self.described(model, inputs) if model else None
        return output.dtype if source is None else dtype_name(source)

    def described(self, name: str, inputs: Sequence[Any]) -> Any:
        """An input as something with a `shape` and a `dtype`, or None."""
        value = inputs[self.position[name]]
        if value is None or (hasattr(value, "shape") and hasattr(value, "dtype")):
            return value
        return _core.describe(self.name, name, value)

    def untraceable(self) -> TypeError:
        return TypeError(
            f"{self.name}: a sampler changes its own state, so only torch.compile can trace it, and "
            "it needs plain arrays; call it outside the traced function, or use sk.sample with a step array"
        )

    def no_gradient(self, reason: str | None = None) -> NotImplementedError:
        function = self.name.removesuffix("_backward")
        if function != self.name:
            reason = "its backward pass has none, so there is no second derivative"
        reason = reason or "surekern has no backward pass for it"
        return NotImplementedError(f"{function}: a gradient is needed, but {reason}")
