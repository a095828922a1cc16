"""The eager call, in terms of the few things that differ between frameworks."""

import importlib
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from surekern import _core
from surekern._frameworks.lists import list_as_array
from surekern._operation import Arguments, Array, Operation, Output, Placeholder
from surekern._streams import override

PLAIN_VALUES = frozenset({type(None), bool, int, float, str})
FROZEN_LIST = " is a list, which a CUDA graph would freeze; pass an array on the device"
FROZEN_SEED = (
    " is None, but a fresh seed would be frozen by graph capture or jax.jit, and shared under jax.vmap; "
    "pass a seed, and a step array that changes between calls"
)


class Adapter:
    """Serves any array with `__dlpack__`; results need `__array_namespace__`. Subclasses know a framework."""

    array_types: tuple[type, ...] = ()
    direct_types: frozenset[type] = PLAIN_VALUES
    """What the binding takes as it is."""
    scratch: Callable[[Array, int], Array] | None = None
    """Allocates bytes on the first input's GPU. None leaves that to CUDA."""

    def run(self, operation: Operation, arguments: Arguments) -> Arguments:
        first = arguments[operation.first]
        if override.handle is None:
            return self.launch(operation, arguments, self.current_stream(first))
        with self.using_stream(first, override.handle):
            return self.launch(operation, arguments, override.handle)

    def launch(self, operation: Operation, arguments: Arguments, stream: int | None) -> Arguments:
        results = arguments.copy()
        for name, result in self.allocate_missing(operation, arguments).items():
            _core.prefer_huge_pages(result)
            results[name] = result
        converted, direct_types, first = results.copy(), self.direct_types, arguments[operation.first]
        for name, value in results.items():
            if type(value) not in direct_types:
                converted[name] = self.convert(operation, name, value, first)
        operation.function.run(stream, self.scratch, converted)
        return results

    def allocate_missing(self, operation: Operation, arguments: Arguments) -> Arguments:
        """The wanted outputs that the caller did not give."""
        missing = {}
        for output in operation.outputs:
            if arguments[output.name] is None and operation.wants(output, arguments):
                missing[output.name] = self.allocate(operation, output, arguments)
        return missing

    def allocate(self, operation: Operation, output: Output, arguments: Arguments) -> Array:
        first = arguments[operation.first]
        if not hasattr(first, "__array_namespace__"):
            operation.described(operation.first, arguments)  # says so if it is no array at all
            raise TypeError(
                f"{operation.name}: {operation.first} is of type {type(first).__name__}, "
                "for which surekern cannot allocate a result; pass an array and out="
            )
        namespace = first.__array_namespace__()
        shape, dtype = operation.shape_of(output, arguments), operation.dtype_of(output, arguments)
        if output.dtype_if and dtype and not hasattr(namespace, dtype):
            raise TypeError(
                f"{operation.name}: the result is {dtype}, which {type(first).__name__} lacks; pass out="
            )
        return namespace.empty(
            first.shape if shape is None else shape,
            dtype=getattr(namespace, dtype, first.dtype) if dtype else first.dtype,
            device=first.device,
        )

    def convert(self, operation: Operation, name: str, value: Any, first: Array) -> Any:
        """An argument in the form that the binding takes."""
        if isinstance(value, np.generic):
            return value.item()
        if value is Placeholder.FRESH_SEED:
            return _core.Frozen(self.fresh_seed(first), FROZEN_SEED)
        if operation.is_list(name, value):
            return _core.Frozen(list_as_array(operation, name, value), FROZEN_LIST)
        adapter = self if isinstance(value, self.array_types) else adapter_for(value)
        return adapter.export(value, f"{operation.name}: {name}", name in operation.written)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        """One of this framework's arrays in the form that the binding takes. `label` begins an error."""
        return array

    def has_unusual_arrays(self, arguments: Arguments) -> bool:
        """Whether some are not dense and in memory, so that only `run` knows what to do with them."""
        return False

    def current_stream(self, first: Array) -> int | None:
        """None leaves it to DLPack's exchange table, or else to the default stream."""
        return None

    def using_stream(self, first: Array, handle: int) -> AbstractContextManager[Any]:
        """Makes the framework allocate for this stream."""
        return nullcontext()

    def fresh_seed(self, first: Array) -> int | Array:
        return secrets.randbits(64)


_ADAPTER_MODULES = {"torch": "torch", "numpy": "numpy", "cupy": "cupy", "jax": "jax", "jaxlib": "jax"}


def adapter_for(value: Any) -> Adapter:
    kind: Any = type(value)
    return _adapter_for_type(kind)


@lru_cache(maxsize=256)
def _adapter_for_type(kind: type) -> Adapter:
    for base in kind.__mro__:
        name = _ADAPTER_MODULES.get(base.__module__.partition(".")[0])
        if name is not None:
            adapter: Adapter = importlib.import_module(f"surekern._frameworks.{name}").ADAPTER
            if issubclass(kind, adapter.array_types):
                return adapter
    return Adapter()
