"""Private copies of functions, in which some global names mean something else. The originals never change."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

StandIns = Mapping[str, Callable[..., Any]]
"""For a global name, what to call in its place. That gets the name's own value as its first argument."""

# Beside a function's own file, calls are followed into this one.
_SHARED_FILE = "transformers.masking_utils"


class ObjectStandIn:
    """The base of a stand-in for an object, such as a registry. It passes on what it does not define."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __contains__(self, key: object) -> bool:
        return key in self._own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """With those of nested functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def plain_function(value: Any) -> Any:
    """The `kernels` package makes a module of a function. This is that function, or else `value`."""
    if isinstance(value, torch.nn.Module) and hasattr(value, "kernel_layer_name"):
        contents = map(_contents, getattr(type(value).forward, "__closure__", None) or ())
        return next((inner for inner in contents if isinstance(inner, FunctionType)), value)
    return value


class CallGraph:
    """What functions reach through their globals and closures, as these are now."""

    def __init__(self) -> None:
        self._edges: dict[FunctionType, tuple[dict[str, Any], dict[int, FunctionType]]] = {}
        self._reads: list[tuple[Mapping[str, Any], str, Any]] = []

    def is_current(self) -> bool:
        return all(namespace.get(name, self) is value for namespace, name, value in self._reads)

    def methods(self, kind: type) -> dict[str, FunctionType]:
        """Those that the class itself defines."""
        found = {name: value for name, value in vars(kind).items() if isinstance(value, FunctionType)}
        self._reads += [(vars(kind), name, value) for name, value in found.items()]
        return found

    def reach(self, value: Any) -> set[FunctionType]:
        """The functions that calling it may run."""
        found: set[FunctionType] = set()
        waiting = list(_functions_in(value))
        while waiting:
            if (function := waiting.pop()) not in found:
                found.add(function)
                followed, wrapped = self._edges_of(function)
                waiting += [*wrapped.values(), *_functions_in(followed)]
        return found

    def names(self, value: Any) -> set[str]:
        """The global names that calling it may read."""
        return {name for function in self.reach(value) for name in self._edges_of(function)[0]}

    def rebind(self, value: Any, stand_ins: StandIns, copies: dict[FunctionType, FunctionType]) -> Any:
        """`value` itself, if it reaches none of the names. `copies` collects the functions made."""
        if self.names(value).isdisjoint(stand_ins):
            return value
        if isinstance(value, dict):
            return {key: self.rebind(each, stand_ins, copies) for key, each in value.items()}
        if value not in copies:
            self._copy(value, stand_ins, copies)
        return copies[value]

    def _copy(
        self, function: FunctionType, stand_ins: StandIns, copies: dict[FunctionType, FunctionType]
    ) -> None:
        followed, wrapped = self._edges_of(function)
        # With a `__name__`, torch.compile would guard on that module's globals and not on these.
        namespace = {name: value for name, value in function.__globals__.items() if name != "__name__"}
        closure = tuple(
            CellType() if place in wrapped else cell for place, cell in enumerate(function.__closure__ or ())
        )
        # A new code object, because torch.compile keeps its graphs on that.
        copy = copies[function] = FunctionType(
            function.__code__.replace(), namespace, function.__name__, function.__defaults__, closure
        )
        for attribute in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
            setattr(copy, attribute, getattr(function, attribute))
        vars(copy).update(vars(function))
        for place, inner in wrapped.items():
            closure[place].cell_contents = self.rebind(inner, stand_ins, copies)
        for name, value in followed.items():
            if name in stand_ins:
                namespace[name] = _stand_in(stand_ins[name], namespace[name])
            elif (rebound := self.rebind(value, stand_ins, copies)) is not value:
                namespace[name] = rebound

    def _edges_of(self, function: FunctionType) -> tuple[dict[str, Any], dict[int, FunctionType]]:
        """Its globals, with None for those not to follow; and what it wraps, by place in its closure."""
        if function not in self._edges:
            namespace = function.__globals__
            names = {name for code in code_objects(function.__code__) for name in code.co_names}
            read = {name: namespace[name] for name in names & namespace.keys()}
            self._reads += [(namespace, name, value) for name, value in read.items()]
            files = namespace.get("__name__"), _SHARED_FILE
            plain = {name: plain_function(value) for name, value in read.items()}
            followed = {name: value if _is_helper(value, files) else None for name, value in plain.items()}
            contents = dict(enumerate(map(_contents, function.__closure__ or ())))
            wrapped = {place: inner for place, inner in contents.items() if isinstance(inner, FunctionType)}
            self._edges[function] = followed, wrapped
        return self._edges[function]


def _stand_in(ours: Callable[..., Any], theirs: Any) -> Any:
    return ours(theirs) if isinstance(ours, type) else partial(ours, theirs)


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if isinstance(value, FunctionType):
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _functions_in(each)


def _is_helper(value: Any, files: tuple[str | None, ...], depth: int = 2) -> bool:
    if isinstance(value, dict):  # a table of functions
        return depth > 0 and any(_is_helper(each, files, depth - 1) for each in value.values())
    return isinstance(value, FunctionType) and value.__module__ in files


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # never assigned
        return None
