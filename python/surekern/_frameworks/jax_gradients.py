"""Gradients in JAX, from each operation's description of its backward pass."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from surekern._frameworks import run
from surekern._frameworks.gradients import check_gradients_exist, input_gradients
from surekern._frameworks.jax_callback import call, varying_as
from surekern._frameworks.lists import is_list, list_as_array
from surekern._operation import Array, Operation


def call_with_gradient(operation: Operation, inputs: Sequence[Any]) -> list[Any]:
    named = dict(zip(operation.names, inputs, strict=False))
    traced = {name: value for name, value in named.items() if isinstance(value, jax.core.Tracer)}
    # The rules may run much later, so they keep no tracer, and no list that the caller could change.
    constants = {
        name: list_as_array(operation, position, value).tolist()
        if is_list(operation, position, value)
        else value
        for position, (name, value) in enumerate(named.items())
        if name not in traced
    }
    refusal = operation.why_no_gradient(inputs)

    def in_order(arrays: dict[str, Array]) -> list[Any]:
        values = constants | arrays
        return [values[name] for name in operation.names[: len(operation.kinds)]]

    @jax.custom_vjp
    def function(arrays: dict[str, Array]) -> list[Any]:
        return call(operation, in_order(arrays))

    def forward(primals: dict[str, Any]) -> tuple[list[Any], Any]:
        arrays = {name: primal.value for name, primal in primals.items()}
        inputs = in_order(arrays)
        results = run(operation, tuple(operation.wanting_saved(inputs)), (None,) * len(operation.outputs))
        arrays |= {output.name: result for output, result in zip(operation.outputs, results, strict=True)}
        saved = {name: arrays[name] for name in operation.saved_names() if name in arrays}
        # Only arrays can be kept, so the names are keys without values.
        needed = {name: None for name, primal in primals.items() if primal.perturbed}
        return operation.only_wanted(results, inputs), (saved, needed, dict.fromkeys(primals))

    def backward(kept: Any, of_results: Sequence[Any]) -> tuple[dict[str, Array | None]]:
        saved, needed, gradients = kept
        given = [None if isinstance(gradient, SymbolicZero) else gradient for gradient in of_results]
        present = [gradient for gradient in given if gradient is not None]
        if not present:
            return (gradients,)
        check_gradients_exist(operation, refusal, needed)
        if given[0] is None:
            given[0] = jnp.zeros_like(present[0], of_results[0].dtype, of_results[0].shape)
        found = input_gradients(operation, constants | saved, given)
        return (gradients | {name: found[name] for name in needed},)

    function.defvjp(forward, backward, symbolic_zeros=True)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(function(traced))
    # In shard_map, which takes such rules only under jit. Marked so, a shared weight's gradient is summed.
    arrays = list(traced.values())
    return list(jax.jit(function)(dict(zip(traced, varying_as(arrays, arrays), strict=True))))
