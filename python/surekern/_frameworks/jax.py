"""JAX arrays and tracers. Every call, eager or traced, is a callback into the binding on XLA's stream."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from surekern import _core
from surekern._frameworks.adapter import FROZEN_SEED, Adapter
from surekern._frameworks.lists import list_as_array
from surekern._frameworks.tracing import Result, check_without_data, describe_results
from surekern._operation import PER_ROW, Array, Kind, Operation, Placeholder


class _Operand(Enum):
    """Stands for an input that is an array at run time, among those that are constant."""

    ARRAY = auto()
    INT64_PAIRS = auto()  # JAX holds no int64 by default


class JaxAdapter(Adapter):
    array_types = (jax.Array, jax.core.Tracer)

    def run(self, operation: Operation, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        for output, out in zip(operation.outputs, outs, strict=True):
            if out is not None:
                raise ValueError(_immutable(f"{operation.name}: {output.name}"))
        if operation.has_state and (_is_tracing() or any(isinstance(v, jax.core.Tracer) for v in inputs)):
            raise operation.untraceable()
        inputs = [self._settle(operation, position, value) for position, value in enumerate(inputs)]
        results = tuple(
            Result(result.shape, "int32") if result and result.dtype == "int64" else result
            for result in describe_results(operation, inputs)
        )
        scratch_bytes = check_without_data(operation, inputs, results, _is_on_gpu(operation, inputs))

        constants, operands = [], []
        for position, (kind, value) in enumerate(zip(operation.kinds, inputs, strict=True)):
            if hasattr(value, "shape"):
                constants.append(_Operand.ARRAY)
                operands.append(value if operation.differentiable else jax.lax.stop_gradient(value))
            elif kind in PER_ROW and value is not None:
                # As an array, a step or a setting can change without compiling again.
                values = list_as_array(operation, position, value)
                constants.append(_Operand.ARRAY if kind is Kind.REALS else _Operand.INT64_PAIRS)
                operands.append(values if kind is Kind.REALS else values[..., None].view(np.int32))
            else:
                constants.append(value)
        call = _compile(operation, tuple(constants), results, scratch_bytes)
        if not operation.has_state:
            return list(call(*operands))
        # XLA runs the call later, on a stream of its own, so only waiting keeps it among the others.
        inputs[operation.kinds.index(Kind.STATE)].wait(operation.name)
        return list(jax.block_until_ready(call(*operands)))

    def export(self, array: Array, label: str, writes: bool) -> Any:
        if writes:
            raise ValueError(_immutable(label))
        return array

    def _settle(self, operation: Operation, position: int, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is not Placeholder.FRESH_SEED:
            return value
        if _is_tracing():
            raise ValueError(f"{operation.name}: {operation.names[position]}{FROZEN_SEED}")
        return self.fresh_seed(None)


def _is_tracing() -> bool:
    """Under jit, even a computation on constants gives a tracer."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def _immutable(label: str) -> str:
    return f"{label} cannot be written, because JAX arrays are immutable; use the result"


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
def _compile(
    operation: Operation, constants: tuple[Any, ...], results: tuple[Result | None, ...], scratch_bytes: int
) -> Callable[..., Any]:
    """Cached, because JAX compiles again for each new callback."""
    positions = [position for position, constant in enumerate(constants) if isinstance(constant, _Operand)]

    def launch(context: Any, written: tuple[Any, ...], *buffers: Any) -> None:
        outs, updated, scratch = written
        inputs = list(constants)
        for position, buffer in zip(positions, buffers, strict=True):
            is_pairs = constants[position] is _Operand.INT64_PAIRS
            inputs[position] = _core.Reinterpreted(buffer, "int64") if is_pairs else buffer
        for position, buffer in zip(operation.updated, updated, strict=True):
            inputs[position] = buffer
        stream = context.stream if buffers[0].__dlpack_device__()[0] != 1 else None
        operation.kernel(stream, lambda first, size: scratch, *inputs, *outs)

    @jax.custom_jvp
    def call(*operands: Array) -> tuple[Array | None, ...]:
        outs = [result and jax.ShapeDtypeStruct(result.shape, jnp.dtype(result.dtype)) for result in results]
        updated = [positions.index(position) for position in operation.updated]
        scratch = jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8) if scratch_bytes else None
        first_updated = sum(out is not None for out in outs)
        outs, new, _ = buffer_callback(
            launch,
            (outs, [jax.ShapeDtypeStruct(operands[i].shape, operands[i].dtype) for i in updated], scratch),
            vmap_method="sequential",
            input_output_aliases={operand: first_updated + i for i, operand in enumerate(updated)},
            command_buffer_compatible=True,
        )(*operands)
        return (*outs, *new)

    @call.defjvp
    def differentiate(operands: Any, tangents: Any) -> Any:
        raise operation.no_gradient("surekern has gradients only in PyTorch" if operation.backward else None)

    return jax.jit(call)


ADAPTER = JaxAdapter()
