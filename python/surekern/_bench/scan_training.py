"""Workloads for both passes of the scans, at the shapes of their forward ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from surekern._bench import scan
from surekern._bench.workload import Inputs, Variant, Workload, both_passes, gradient_error, gradients

# Only so many of the last sequence's first tokens get a gradient in a check, which keeps its reference small.
CHECKED_TOKENS = 160


def workloads(device: torch.device) -> list[Workload]:
    return [_trained(row) for row in scan.sequence_workloads(device)]


def demo(device: torch.device) -> list[Workload]:
    return []


def _trained(forward: Workload) -> Workload:
    is_delta = forward.operation == "delta rule"

    def make_inputs() -> Inputs:
        inputs = forward.make_inputs()
        return *inputs, torch.randn_like(inputs[2 if is_delta else 0])

    def checked(arrays: Inputs) -> Inputs:
        return tuple(array[-1:, :CHECKED_TOKENS] if array.ndim > 2 else array for array in arrays)

    def error(*inputs: torch.Tensor) -> float:
        change = torch.zeros_like(inputs[-1])
        change[-1, :CHECKED_TOKENS] = inputs[-1][-1, :CHECKED_TOKENS]
        found = checked(gradients(forward.ours, 1, *inputs[:-1], change))
        return gradient_error(
            found, _plain_delta_rule if is_delta else _plain_selective_scan, checked(inputs), 1
        )

    variants = {
        kind: variant._replace(call=partial(gradients, variant.call, 1))
        for kind, variant in forward.variants.items()
        if kind != "invariant"
    }
    alone = Variant(forward.ours, prepare=lambda *inputs: inputs[:-1])
    return replace(
        both_passes(replace(forward, make_inputs=make_inputs), error),
        variants={"forward alone": alone} | variants,
        moved_bytes=0,
        compares_memory=True,
    )


def _recur(step: Callable[..., tuple[Any, Any]], *arrays: torch.Tensor) -> torch.Tensor:
    """`step` takes the state and each array's token, and gives the new state and the output."""
    state, outputs = arrays[0].new_zeros(()), []
    for token in zip(*(array.unbind(1) for array in arrays), strict=True):
        state, y = step(state, *token)
        outputs.append(y)
    return torch.stack(outputs, 1)


def _by_head(grouped: torch.Tensor, heads: int) -> torch.Tensor:
    return grouped.repeat_interleave(heads // grouped.shape[2], 2)


def _plain_selective_scan(x: Any, dt: Any, A: Any, B: Any, C: Any, D: Any, dt_bias: Any, *gate: Any) -> Any:
    def step(state: Any, x: Any, d: Any, B: Any, C: Any) -> tuple[Any, Any]:
        state = (d * A.view(len(A), 1, -1)).exp() * state + d * x[..., None] * B[:, :, None]
        return state, (state * C[:, :, None]).sum(-1)

    steps = functional.softplus(dt + dt_bias)[..., None, None]
    y = _recur(step, x, steps, _by_head(B, len(A)), _by_head(C, len(A))) + D[:, None] * x
    return y * functional.silu(gate[0]) if gate else y


def _plain_delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    def step(state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> tuple[Any, Any]:
        state = g.exp()[..., None, None] * state
        state = state + k * (beta[..., None] * (v - (k * state).sum(-2)))[:, :, None]
        return state, (q * state).sum(-2) * q.shape[-2] ** -0.5

    q, k = (functional.normalize(_by_head(array, v.shape[2]), dim=-1)[..., None] for array in (q, k))
    return _recur(step, q, k, v, g, beta)
