"""What flash-linear-attention's two forms of the rule share. Here the sizes choose the kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import surekern
from surekern._tensors import alike, needs_gradient
from surekern.compat._calls import check_shape, unserved

_LARGEST = 256


def log_decays(function: str, g: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """For `use_gate_in_kernel`."""
    if g is None or A_log is None:
        raise ValueError(f"{function}: use_gate_in_kernel needs g and A_log")
    for name, array in {"A_log": A_log, "dt_bias": dt_bias}.items():
        if array is not None:
            check_shape(function, name, array, g.shape[-1])
    return -A_log.float().exp() * functional.softplus(g.float() if dt_bias is None else g.float() + dt_bias)


def strengths(function: str, beta: Tensor, takes_sigmoid: bool, allows_negative: bool) -> Tensor:
    if not takes_sigmoid:
        if allows_negative:
            raise ValueError(f"{function}: allow_neg_eigval needs use_beta_sigmoid_in_kernel")
        return beta
    return beta.float().sigmoid() * 2 if allows_negative else beta.float().sigmoid()


def delta_rule(
    function: str,
    tokens: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor],
    state: Tensor | None,
    wants_state: bool,
    values_first: bool,
    cu_seqlens: Tensor | None,
    scale: float | None,
    l2_norm: bool,
) -> tuple[Tensor, Tensor | None]:
    """`tokens` are q, k, v, g and beta."""
    q, k, v = tokens[:3]
    check_shape(function, "k", k, "batch", "length", "heads", "K")
    check_shape(function, "v", v, "batch", "length", "heads", "V")
    if k.shape[3] > _LARGEST:
        raise unserved(function, f"k with heads of {k.shape[3]}", f"a state has at most {_LARGEST} rows")
    arrays = [*alike(q, k, v), *tokens[3:]]
    if cu_seqlens is not None:
        if any(array is not None and len(array) != 1 for array in arrays):
            raise ValueError(f"{function}: with cu_seqlens, every array must have a batch of 1")
        arrays = [None if array is None else array.squeeze(0) for array in arrays]
    if state is not None:
        sizes = (v.shape[3], k.shape[3]) if values_first else (k.shape[3], v.shape[3])
        check_shape(function, "initial_state", state, "sequences", v.shape[2], *sizes)
        state = state.float().mT if values_first else state.float()
    options: dict[str, Any] = {
        "cu_seqlens": cu_seqlens,
        "scale": scale,
        "l2_norm": bool(l2_norm),
        "return_state": bool(wants_state),
    }
    if v.shape[3] > _LARGEST:
        y, state = _in_pieces(arrays, state, options)
    else:
        if values_first and wants_state and not needs_gradient(*arrays, state):
            sequences = len(v) if cu_seqlens is None else len(cu_seqlens) - 1
            options["state_out"] = v.new_empty(sequences, *v.shape[2:], k.shape[3], dtype=torch.float32).mT
        y, state = _scan(arrays, state, options)
    if values_first and state is not None:
        state = state.mT.contiguous()
    return (y if cu_seqlens is None else y[None]).to(v.dtype), state


def _scan(arrays: list[Any], state: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Any]:
    results = surekern.gated_delta_rule(*arrays, state=state, **options)
    return (results[0], results[1]) if options["return_state"] else (results, None)


def _in_pieces(arrays: list[Any], state: Tensor | None, options: dict[str, Any]) -> tuple[Tensor, Any]:
    """The columns of v, and of the state, do not mix."""
    q, k, v, g, beta = arrays
    pieces = v.split(_LARGEST, -1)
    states = [None] * len(pieces) if state is None else state.split(_LARGEST, -1)
    results = [_scan([q, k, piece, g, beta], own, options) for piece, own in zip(pieces, states, strict=True)]
    outputs, new_states = zip(*results, strict=True)
    return torch.cat(outputs, -1), torch.cat(new_states, -1) if options["return_state"] else None
