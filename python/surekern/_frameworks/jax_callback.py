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
from surekern._operation import PER_ROW, Array, Operation

_MOST_AXES = 8


class _Operand(Enum):
    """Stands for an input that is an array at run time, among those that are constant."""

    ARRAY = auto()
    INT64_PAIRS = auto()  # JAX holds no int64 by default


class _Signature(NamedTuple):
    """All of a call but its operands."""

    operation: Operation
    constants: tuple[Any, ...]
    results: tuple[Result | None, ...]
    scratch_bytes: int

    @property
    def positions(self) -> list[int]:
        """Of the operands, among the inputs."""
        return [position for position, value in enumerate(self.constants) if isinstance(value, _Operand)]


def call(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    """Differentiating this raises."""
    results = tuple(
        Result(result.shape, "int32") if result and result.dtype == "int64" else result
        for result in describe_results(operation, inputs)
    )
    scratch_bytes = check_without_data(operation, inputs, results, _is_on_gpu(operation, inputs))
    constants, operands = [], []
    for position, (kind, value) in enumerate(zip(operation.kinds, inputs, strict=True)):
        if kind in PER_ROW and value is not None and not hasattr(value, "shape"):
            # As an array, a step or a setting can change without compiling again.
            value = list_as_array(operation, position, value)
        if isinstance(value, np.ndarray) and value.dtype == np.int64:
            constants.append(_Operand.INT64_PAIRS)
            operands.append(value.copy()[..., None].view(np.int32))
        elif hasattr(value, "shape"):
            constants.append(_Operand.ARRAY)
            is_followed = isinstance(value, jax.core.Tracer) and not operation.differentiable
            operands.append(jax.lax.stop_gradient(value) if is_followed else value)
        else:
            constants.append(value)
    found = _compile(_Signature(operation, tuple(constants), results, scratch_bytes))(*operands)
    return varying_as(operands, found)


def varying_as(models: Sequence[Any], arrays: Sequence[Array | None]) -> list[Any]:
    """Inside `shard_map`, marks `arrays` as differing between devices wherever one of `models` does."""
    axes = frozenset().union(*map(_varying_axes, models))
    missing = [() if array is None else tuple(axes - _varying_axes(array)) for array in arrays]
    return [jax.lax.pcast(x, new, to="varying") if new else x for x, new in zip(arrays, missing, strict=True)]


def _varying_axes(array: Array) -> frozenset[Any]:
    is_traced = isinstance(array, jax.core.Tracer)
    return frozenset(jax.typeof(array).manual_axis_type.varying if is_traced else ())


def _is_on_gpu(operation: Operation, inputs: Sequence[Any]) -> bool:
    """Also refuses an array that jit would silently move."""
    if isinstance(inputs[0], jax.core.Tracer):
        return bool(jax.default_backend() != "cpu")
    platform = next(iter(inputs[0].devices())).platform
    for name, value in zip(operation.names, inputs, strict=False):
        if isinstance(value, np.ndarray) and platform != "cpu":
            raise ValueError(f"{operation.name}: {name} is on cpu, but {operation.names[0]} is on a GPU")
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


def _callback(signature: _Signature) -> Callable[..., tuple[Array | None, ...]]:
    """From the operands to the outputs, then the updated inputs. `vmap` makes a loop of it."""
    operation, constants, results, scratch_bytes = signature
    positions = signature.positions

    def launch(context: Any, written: tuple[Any, ...], *buffers: Any) -> None:
        outs, updated, scratch = written
        inputs = list(constants)
        for position, buffer in zip(positions, buffers, strict=True):
            is_pairs = constants[position] is _Operand.INT64_PAIRS
            inputs[position] = _core.Reinterpreted(buffer, "int64") if is_pairs else buffer
        stream = context.stream if buffers[0].__dlpack_device__()[0] != 1 else None
        for position, buffer in zip(operation.updated, updated, strict=True):
            # In a loop on a GPU, XLA may ignore the alias and give a slice of the stacked results instead.
            _core.copy_unless_same(operation.name, stream, inputs[position], buffer)
            inputs[position] = buffer
        operation.kernel(stream, lambda first, size: scratch, *inputs, *outs)

    def callback(*operands: Array) -> tuple[Array | None, ...]:
        outs = [result and jax.ShapeDtypeStruct(result.shape, jnp.dtype(result.dtype)) for result in results]
        updated = [positions.index(position) for position in operation.updated]
        scratch = jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8) if scratch_bytes else None
        first_updated = sum(out is not None for out in outs)
        outs, new, _ = buffer_callback(
            launch,
            (outs, [jax.ShapeDtypeStruct(operands[i].shape, operands[i].dtype) for i in updated], scratch),
            vmap_method="sequential",
            input_output_aliases={operand: first_updated + i for i, operand in enumerate(updated)},
            command_buffer_compatible=not operation.has_state,
        )(*operands)
        return (*outs, *new)

    return callback


def _map_rows(
    signature: _Signature, looping: Callable[..., Any], size: int, are_mapped: list[bool], *operands: Array
) -> tuple[Any, Any]:
    """One call with one more leading axis, unless a weight or the like is mapped too."""
    are_rows = [position in signature.operation.by_rows for position in signature.positions]
    kinds = list(zip(operands, are_mapped, are_rows, strict=True))
    if any(is_mapped and (not is_row or x.ndim > _MOST_AXES) for x, is_mapped, is_row in kinds):
        found = jax.vmap(looping, [0 if is_mapped else None for is_mapped in are_mapped])(*operands)
    else:
        results = tuple(
            result and Result((size, *result.shape), result.dtype) for result in signature.results
        )
        stacked = [
            jnp.broadcast_to(x, (size, *x.shape)) if is_row and not is_mapped else x
            for x, is_mapped, is_row in kinds
        ]
        found = _compile(signature._replace(results=results))(*stacked)
    return found, jax.tree.map(lambda _: True, found)
