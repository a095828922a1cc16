"""JAX arrays and tracers."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import take_current_trace

from surekern._frameworks.adapter import FROZEN_SEED, Adapter
from surekern._frameworks.jax_callback import call
from surekern._frameworks.jax_gradients import call_with_gradient
from surekern._frameworks.numpy import check_readable
from surekern._operation import Arguments, Array, Operation, Placeholder


class JaxAdapter(Adapter):
    array_types = (jax.Array, jax.core.Tracer)

    def run(self, operation: Operation, arguments: Arguments) -> Arguments:
        for output in operation.outputs:
            if arguments[output.name] is not None:
                raise ValueError(_immutable(f"{operation.name}: {output.name}"))
        arguments = {name: self._settle(operation, name, value) for name, value in arguments.items()}
        has_tracers = any(isinstance(value, jax.core.Tracer) for value in arguments.values())
        if not operation.has_state:
            return (call_with_gradient if has_tracers and operation.backward else call)(operation, arguments)
        if has_tracers or _is_tracing():
            raise operation.untraceable()
        # XLA runs the call later, on a stream of its own, so only waiting keeps it among the others.
        arguments["state"].wait(operation.name)
        return dict(jax.block_until_ready(call(operation, arguments)))

    def export(self, array: Array, label: str, writes: bool) -> Any:
        if writes:
            raise ValueError(_immutable(label))
        if isinstance(array, jax.core.Tracer):
            raise TypeError(f"{label} is traced by JAX, so the first argument must be a JAX array too")
        return array

    def _settle(self, operation: Operation, name: str, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            check_readable(value, f"{operation.name}: {name}")
        if value is not Placeholder.FRESH_SEED:
            return value
        if _is_tracing():
            raise ValueError(f"{operation.name}: {name}{FROZEN_SEED}")
        return self.fresh_seed(None)


def _is_tracing() -> bool:
    """Whether one call may stand for many, as under jit, vmap and shard_map, but not grad alone."""
    with take_current_trace() as trace:
        while type(trace).__name__ in ("JVPTrace", "LinearizeTrace"):
            trace = trace.parent_trace
        return type(trace).__name__ != "EvalTrace"


def _immutable(label: str) -> str:
    return f"{label} cannot be written, because JAX arrays are immutable; use the result"


ADAPTER = JaxAdapter()
