"""The one description of an operation, from which every framework adapter works."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

from surekern import _core

Array: TypeAlias = Any
"""Any object with `__dlpack__`."""
Integers: TypeAlias = int | Sequence[int] | Array
Reals: TypeAlias = float | Sequence[float] | Array
Shape: TypeAlias = tuple[int, ...]
Arguments: TypeAlias = dict[str, Any]
"""All of an operation's inputs and outputs, by name. An output is an array to write, or None."""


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
    OUTPUT = auto()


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
    # Takes the shapes of the inputs named in `shape_from` (None for one left out, and an option's value).
    # Those are not checked yet, so it must not fail on any. Without it, the shape is that of the one input
    # named there.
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


def option_pair(function: str, name: str, value: Any, rule: str) -> tuple[Any, Any]:
    """An argument of two parts, such as `out=` for two results. `rule` ends the error for anything else."""
    if value is None:
        return None, None
    if isinstance(value, (tuple, list)) and len(value) == 2:
        return value[0], value[1]
    raise TypeError(f"{function}: {name} is not a pair, but {rule}")


def update_results(function: str, results: Arguments, state: Array, return_state: bool) -> Any:
    """What a function returns that advances `state` in place."""
    if return_state:
        return results["out"], results["state"]
    if results["state"] is not state:
        raise ValueError(
            f"{function}: state is immutable, so its new value would be lost; pass return_state=True"
        )
    return results["out"]


OPERATIONS: list["Operation"] = []


class Operation:
    """A function of the binding. Its arguments' names and kinds come from its `Args`' list of fields.

    `outputs` says how to allocate the results. A backward pass needs that only for the `gradients` that are
    not like their inputs. The inputs named in `by_rows`, and all the outputs, share any leading axes, along
    which nothing is mixed. `saved_if` names the inputs that the backward pass reads only beside another.

    Saved `torch.export` programs hold the operators' arguments by position. So `added` has the inputs that
    are newer than the function, oldest first, each with the value that leaves a call as it was without it.
    """

    def __init__(
        self,
        name: str,
        outputs: Sequence[Output] = (),
        *,
        gradients: Sequence[Output] = (),
        autocast: tuple[str, ...] = (),
        by_rows: tuple[str, ...] = (),
        saved_if: Mapping[str, str] | None = None,
        differentiable: bool = True,
        added: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.identifier = name, name.replace(".", "_")
        self.autocast, self.by_rows, self.differentiable = autocast, by_rows, differentiable
        self.function = _core.Function(name, [output.wanted_if for output in outputs if output.wanted_if])
        # The binding finds interned names without a look-up.
        self.kinds = {sys.intern(field): Kind[kind] for field, kind in self.function.fields}
        self.inputs = {field: kind for field, kind in self.kinds.items() if kind is not Kind.OUTPUT}
        self.first = next(iter(self.inputs))
        self.added = {field: value for field, value in (added or {}).items() if field in self.inputs}
        self.updated = tuple(field for field, kind in self.kinds.items() if kind is Kind.UPDATED_ARRAY)
        described = {output.name: output for output in outputs}
        self.outputs = tuple(
            described.get(field) or Output(field, like=field.removeprefix("grad_"))
            for field, kind in self.kinds.items()
            if kind is Kind.OUTPUT
        )
        self.written = (*(output.name for output in self.outputs), *self.updated)
        self.has_state = Kind.STATE in self.kinds.values()

        has_backward = _core.has_function(f"{name}_backward")
        self.backward = Operation(f"{name}_backward", gradients, added=added) if has_backward else None
        # The inputs and outputs that the backward pass takes.
        self.saved = tuple(field for field in self.kinds if self.backward and field in self.backward.inputs)
        self.saved_if = dict(saved_if or {})
        self._flags_of_saved = {
            o.wanted_if: True for o in self.outputs if o.wanted_if and o.name in self.saved
        }
        # Its arguments with nothing given.
        self.blank: Arguments = {
            field: False if kind is Kind.FLAG else None for field, kind in self.kinds.items()
        }
        # The backward pass's fields for the gradients of the results, and of the inputs that have one.
        self.result_gradients = tuple(f"grad_{output.name}" for output in self.outputs)
        self.input_gradients = {
            output.name.removeprefix("grad_"): output
            for output in (self.backward.outputs if self.backward else ())
        }
        self._check_names(outputs)
        results = [self._for_shortcut(output) for output in self.outputs]
        self.shortcut = _core.Shortcut(self.function, results, differentiable, bool(autocast))
        OPERATIONS.append(self)

    def _check_names(self, described: Sequence[Output]) -> None:
        inputs = {*self.autocast, *self.by_rows}
        for output in self.outputs:
            inputs |= {*output.shape_from, *filter(None, [output.dtype_from, output.dtype_if, output.like])}
        outputs = {output.name for output in described if output not in self.outputs}
        if unknown := (inputs - self.inputs.keys()) | outputs:
            raise ImportError(
                f"{self.name}: its Outputs and its list of fields disagree on {sorted(unknown)}"
            )
        taken = self.backward.inputs if self.backward else {}
        given = {*self.saved, *self.result_gradients}
        if unknown := {name for name, kind in taken.items() if kind is not Kind.FLAG} - given:
            raise ImportError(f"{self.name}: its backward pass takes {sorted(unknown)}, which it lacks")

    def _for_shortcut(self, output: Output) -> _core.Result:
        is_like_an_input = output.shape is None and (output.dtype is None or output.dtype_if is not None)
        like = (output.like or output.dtype_from or self.first) if is_like_an_input else None
        return _core.Result(
            name=output.name,
            like=None if output.same_as else like,
            unless=output.dtype_if,
            wanted_if=output.wanted_if,
            keeps_memory_order=output.keeps_memory_order or bool(output.like),
        )

    def wants(self, output: Output, arguments: Arguments) -> bool:
        if output.like:
            model = arguments[output.like]
            is_array = hasattr(model, "dtype") or hasattr(model, "__dlpack__")
            if not is_array or (output.same_as and model.dtype == arguments[self.first].dtype):
                return False
        if output.wanted_if is None:
            return True
        flag = arguments[output.wanted_if]
        return not getattr(flag, "ndim", 0) and bool(flag)  # the binding refuses an array by name

    def only_wanted(self, results: Sequence[Any], arguments: Arguments) -> Arguments:
        """From a value for each output, in order."""
        pairs = zip(self.outputs, results, strict=True)
        return {output.name: result if self.wants(output, arguments) else None for output, result in pairs}

    def writes_in_place(self, arguments: Arguments) -> bool:
        return any(arguments[name] is not None for name in self.written)

    def wanting_saved(self, arguments: Arguments) -> Arguments:
        """`arguments`, changed to ask for the optional outputs that the backward pass takes."""
        return arguments | self._flags_of_saved

    def to_save(self, values: Arguments) -> Arguments:
        """What the backward pass takes of a call's inputs and results. None for one that it will not read."""
        kept = {name: values[name] for name in self.saved}
        for name, other in self.saved_if.items():
            if values[other] is None:
                kept[name] = None
        return kept

    def why_no_gradient(self, arguments: Arguments) -> str | None:
        """What these arguments take from an operation that has a backward pass."""
        for output in self.outputs:
            if output.dtype_if and arguments[output.dtype_if] is not None:
                return f"a {output.dtype} result has none"
        return None

    def shape_of(self, output: Output, arguments: Arguments) -> Shape | None:
        """None for the shape of the first input."""
        if output.like:
            return self._shape(output.like, arguments)
        if output.shape is None:
            return self._shape(output.shape_from[0], arguments) if output.shape_from else None
        return output.shape(
            *[
                arguments[name] if self.kinds[name] in OPTIONS else self._shape(name, arguments)
                for name in output.shape_from
            ]
        )

    def _shape(self, name: str, arguments: Arguments) -> Shape | None:
        value = arguments[name]
        shape = getattr(value, "shape", None)
        if shape is not None or value is None:
            return None if shape is None else tuple(shape)
        return (len(value),) if self.is_list(name, value) else tuple(self.described(name, arguments).shape)

    def dtype_of(self, output: Output, arguments: Arguments) -> str | None:
        """None for the type of the first input."""
        if output.dtype_if and arguments[output.dtype_if] is None:
            return None
        model = output.like or output.dtype_from
        source = self.described(model, arguments) if model else None
        return output.dtype if source is None else dtype_name(source)

    def described(self, name: str, arguments: Arguments) -> Any:
        """An input as something with a `shape` and a `dtype`, or None."""
        value = arguments[name]
        if value is None or (hasattr(value, "shape") and hasattr(value, "dtype")):
            return value
        return _core.describe(self.name, name, value)

    def is_list(self, name: str, value: Any) -> bool:
        """Whether this argument is a list, in a place that takes one."""
        return isinstance(value, (list, tuple, range)) and self.kinds[name] in PER_ROW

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
