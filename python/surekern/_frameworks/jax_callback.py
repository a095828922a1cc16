"""Every call in JAX, eager or traced, is a callback into the binding on XLA's stream."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental.buffer_callback import buffer_callback

from surekern import _core
from surekern._frameworks.lists import list_as_array
from surekern._frameworks.tracing import Result, check_without_data, describe_results
from surekern._operation import PER_ROW, Arguments, Array, Operation

_MOST_AXES = 8


class _Operand(Enum):
    """Stands for an input that is an array at run time, among those that are constant."""

    ARRAY = auto()
    INT64_PAIRS = auto()  # JAX holds no int64 by default


class _Signature(NamedTuple):
    """All of a call but its operands."""

    operation: Operation
    constants: tuple[tuple[str, Any], ...]
    results: tuple[tuple[str, Result], ...]
    scratch_bytes: int

    @property
    def operands(self) -> list[str]:
        return [name for name, value in self.constants if isinstance(value, _Operand)]

    @property
    def updated(self) -> list[str]:
        return [name for name in self.operation.updated if name in self.operands]


def call(operation: Operation, arguments: Arguments) -> Arguments:
    """Differentiating this raises."""
    results = {
        name: Result(result.shape, "int32") if result.dtype == "int64" else result
        for name, result in describe_results(operation, arguments).items()
    }
    scratch_bytes = check_without_data(operation, arguments | results, _is_on_gpu(operation, arguments))
    constants, operands = {}, []
    for name, kind in operation.kinds.items():
        value = arguments[name]
        if kind in PER_ROW and value is not None and not hasattr(value, "shape"):
            # As an array, a step or a setting can change without compiling again.
            value = list_as_array(operation, name, value)
        if isinstance(value, np.ndarray) and value.dtype == np.int64:
            operands.append(value.copy()[..., None].view(np.int32))
            value = _Operand.INT64_PAIRS
        elif hasattr(value, "shape"):
            is_followed = isinstance(value, jax.core.Tracer) and not operation.differentiable
            operands.append(jax.lax.stop_gradient(value) if is_followed else value)
            value = _Operand.ARRAY
        constants[name] = value
    signature = _Signature(operation, tuple(constants.items()), tuple(results.items()), scratch_bytes)
    found = varying_as(operands, _compile(signature)(*operands))
    return dict.fromkeys(operation.written) | dict(zip((*results, *signature.updated), found, strict=True))


def varying_as(models: Sequence[Any], arrays: Sequence[Array]) -> list[Any]:
    """Inside `shard_map`, marks `arrays` as differing between devices wherever one of `models` does."""
    axes = frozenset().union(*map(_varying_axes, models))
    missing = [tuple(axes - _varying_axes(array)) for array in arrays]
    return [jax.lax.pcast(x, new, to="varying") if new else x for x, new in zip(arrays, missing, strict=True)]


def _varying_axes(array: Array) -> frozenset[Any]:
    is_traced = isinstance(array, jax.core.Tracer)
    return frozenset(jax.typeof(array).manual_axis_type.varying if is_traced else ())


def _is_on_gpu(operation: Operation, arguments: Arguments) -> bool:
    """Also refuses an array that jit would silently move."""
    first = arguments[operation.first]
    if isinstance(first, jax.core.Tracer):
        return bool(jax.default_backend() != "cpu")
    platform = next(iter(first.devices())).platform
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and platform != "cpu":
            raise ValueError(f"{operation.name}: {name} is on cpu, but {operation.first} is on a GPU")
    return bool(platform != "cpu")


@lru_cache(maxsize=1024)
def _compile(signature: _Signature) -> Callable[..., Any]:
    """Cached, because JAX compiles again for each new callback."""
    operation = signature.operation
    function: Any = _callback(signature)
    if operation.by_rows:
        looping, function = function, custom_vmap(function)
        function.def_vmap(partial(_map_rows, signature, looping))

    @jax.custom_jvp
    def without_gradient(*operands: Array) -> Any:
        return function(*operands)

    @without_gradient.defjvp
    def refuse(operands: Any, tangents: Any) -> Any:
        raise operation.no_gradient()

    return jax.jit(jax.named_call(without_gradient, name=operation.name))


def _callback(signature: _Signature) -> Callable[..., tuple[Array, ...]]:
    """From the operands to the wanted outputs, then the updated inputs. `vmap` makes a loop of it."""
    operation, constants, results, scratch_bytes = signature
    names = signature.operands

    def launch(context: Any, written: tuple[Any, ...], *buffers: Any) -> None:
        outs, updated, scratch = written
        arguments = dict(constants) | {name: out for (name, _), out in zip(results, outs, strict=True)}
        for name, buffer in zip(names, buffers, strict=True):
            is_pairs = arguments[name] is _Operand.INT64_PAIRS
            arguments[name] = _core.Reinterpreted(buffer, "int64") if is_pairs else buffer
        stream = context.stream if buffers[0].__dlpack_device__()[0] != 1 else None
        for name, buffer in zip(signature.updated, updated, strict=True):
            # In a loop on a GPU, XLA may ignore the alias and give a slice of the stacked results instead.
            _core.copy_unless_same(operation.name, stream, arguments[name], buffer)
            arguments[name] = buffer
        operation.function.run(stream, lambda first, size: scratch, arguments)

    def callback(*operands: Array) -> tuple[Array, ...]:
        outs = [jax.ShapeDtypeStruct(result.shape, jnp.dtype(result.dtype)) for _, result in results]
        updated = [names.index(name) for name in signature.updated]
        scratch = jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8) if scratch_bytes else None
        outs, new, _ = buffer_callback(
            launch,
            (outs, [jax.ShapeDtypeStruct(operands[i].shape, operands[i].dtype) for i in updated], scratch),
            vmap_method="sequential",
            input_output_aliases={operand: len(outs) + i for i, operand in enumerate(updated)},
            command_buffer_compatible=not operation.has_state,
        )(*operands)
        return (*outs, *new)

    return callback


def _map_rows(
    signature: _Signature, looping: Callable[..., Any], size: int, are_mapped: list[bool], *operands: Array
) -> tuple[Any, Any]:
    """One call with one more leading axis, unless a weight or the like is mapped too."""
    are_rows = [name in signature.operation.by_rows for name in signature.operands]
    kinds = list(zip(operands, are_mapped, are_rows, strict=True))
    if any(is_mapped and (not is_row or x.ndim > _MOST_AXES) for x, is_mapped, is_row in kinds):
        found = jax.vmap(looping, [0 if is_mapped else None for is_mapped in are_mapped])(*operands)
    else:
        results = tuple((name, Result((size, *each.shape), each.dtype)) for name, each in signature.results)
        stacked = [
            jnp.broadcast_to(x, (size, *x.shape)) if is_row and not is_mapped else x
            for x, is_mapped, is_row in kinds
        ]
        found = _compile(signature._replace(results=results))(*stacked)
    return found, jax.tree.map(lambda _: True, found)
