"""The eager call, in terms of the few things that differ between frameworks."""

import importlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from surekern import _core
from surekern._frameworks.lists import is_list, list_as_array
from surekern._operation import Array, Operation, Output, Placeholder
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

    def run(self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        if override.handle is None:
            return self.launch(operation, inputs, outs, self.current_stream(inputs[0]))
        with self.using_stream(inputs[0], override.handle):
            return self.launch(operation, inputs, outs, override.handle)

    def launch(
        self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any], stream: int | None
    ) -> list[Any]:
        results = self.complete(operation, inputs, outs)
        _core.prefer_huge_pages(results, outs)
        arguments = [*inputs, *results]
        direct_types = self.direct_types
        for position, value in enumerate(arguments):
            if type(value) not in direct_types:
                arguments[position] = self.convert(operation, position, value, inputs[0])
        operation.kernel(stream, self.scratch, *arguments)
        for position in operation.updated:
            results.append(inputs[position])
        return results

    def complete(self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        """`outs`, with the wanted outputs allocated that the caller did not give."""
        results = list(outs)
        for number, output in enumerate(operation.outputs):
            if results[number] is None and operation.wants(output, inputs):
                results[number] = self.allocate(operation, output, inputs)
        return results

    def allocate(self, operation: Operation, output: Output, inputs: Sequence[Any]) -> Array:
        first = inputs[0]
        if not hasattr(first, "__array_namespace__"):
            operation.described(operation.names[0], inputs)  # says so if it is no array at all
            raise TypeError(
                f"{operation.name}: {operation.names[0]} is of type {type(first).__name__}, "
                "for which surekern cannot allocate a result; pass an array and out="
            )
        namespace = first.__array_namespace__()
        shape, dtype = operation.shape_of(output, inputs), operation.dtype_of(output, inputs)
        if output.dtype_if and dtype and not hasattr(namespace, dtype):
            raise TypeError(
                f"{operation.name}: the result is {dtype}, which {type(first).__name__} lacks; pass out="
            )
        return namespace.empty(
            first.shape if shape is None else shape,
            dtype=getattr(namespace, dtype, first.dtype) if dtype else first.dtype,
            device=first.device,
        )

    def convert(self, operation: Operation, position: int, value: Any, first: Array) -> Any:
        """An argument in the form that the binding takes."""
        if isinstance(value, np.generic):
            return value.item()
        if value is Placeholder.FRESH_SEED:
            return _core.Frozen(self.fresh_seed(first), FROZEN_SEED)
        if is_list(operation, position, value):
            return _core.Frozen(list_as_array(operation, position, value), FROZEN_LIST)
        writes = position >= len(operation.kinds) or position in operation.updated
        return adapter_for(value).export(value, f"{operation.name}: {operation.names[position]}", writes)

    def export(self, array: Array, label: str, writes: bool) -> Any:
        """One of this framework's arrays in the form that the binding takes. `label` begins an error."""
        return array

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
