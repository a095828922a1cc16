"""causal-conv1d's two functions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import surekern
from surekern import _documents
from surekern._tensors import needs_gradient as _needs_gradient
from surekern.compat import _calls

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


@_calls.in_given_types
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`surekern.causal_conv1d`. A run of one number in `seq_idx` is a sequence, or padding if negative."""
    convolve = partial(surekern.causal_conv1d, weight=weight, bias=bias, activation=activation)
    if seq_idx is not None:
        if return_final_states:
            raise ValueError("causal_conv1d_fn: return_final_states cannot be combined with seq_idx")
        return _in_documents(convolve, x, seq_idx, initial_states)
    if not return_final_states or final_states_out is None:
        return convolve(x, state=initial_states, return_state=return_final_states)
    if not _needs_gradient(x, weight, bias, initial_states):
        return convolve(x, state=initial_states, state_out=final_states_out, return_state=True)
    # The backward pass needs the old states, which may be the ones to overwrite.
    y, states = convolve(
        x, state=None if initial_states is None else initial_states.clone(), return_state=True
    )
    _calls.check_shape("causal_conv1d_fn", "final_states_out", final_states_out, *states.shape)
    return y, final_states_out.detach().copy_(states)  # the caller's tensor stays out of the graph


def _in_documents(convolve: Any, x: Tensor, seq_idx: Tensor, states: Tensor | None) -> Any:
    _calls.check_shape("causal_conv1d_fn", "x", x, "batch", "channels", "length")
    batch, _, length = x.shape
    _calls.check_shape("causal_conv1d_fn", "seq_idx", seq_idx, batch, length)
    if states is not None:
        _calls.check_shape("causal_conv1d_fn", "initial_states", states, batch, "channels", "entries")
    if x.is_cpu and not torch.compiler.is_compiling():
        offsets = _documents.counted_offsets(seq_idx)
    else:
        offsets = _documents.padded_offsets(seq_idx)
    starts = offsets[:-1].clamp(max=batch * length - 1)
    sequences = {"cu_seqlens": offsets, "slots": seq_idx.flatten()[starts]}
    if states is not None:
        is_real = (sequences["slots"] >= 0) & (offsets.diff() > 0)
        rows = torch.where(is_real, starts // length, -1)
        sequences |= {"slots": rows, "state": states, "has_state": starts % length == 0}
    return convolve(x.mT.flatten(0, 1), **sequences).unflatten(0, (batch, length)).mT


@_calls.without_backward
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Any:
    """`surekern.causal_conv1d_update`. With `cache_seqlens`, input t is kept in entry `t % S`."""
    update = partial(surekern.causal_conv1d_update, x, weight=weight, bias=bias, activation=activation)
    if cache_seqlens is None:
        return update(conv_state, slots=conv_state_indices)

    function, batch, earlier = "causal_conv1d_update", len(x), weight.shape[-1] - 1
    rows, states = conv_state_indices, batch if conv_state_indices is None else "rows"
    _calls.check_shape(function, "conv_state", conv_state, states, "channels", "entries")
    _calls.check_shape(function, "cache_seqlens", cache_seqlens, batch)
    entries = conv_state.shape[2]
    if entries < max(earlier, 1):
        raise ValueError(
            f"{function}: conv_state has {entries} entries, but needs at least {max(earlier, 1)}"
        )
    numbers = torch.arange(batch, device=x.device)
    if rows is None:
        rows, readable, slots = numbers, numbers, None
    else:
        _calls.check_shape(function, "conv_state_indices", rows, batch)
        readable = rows.clamp(0, len(conv_state) - 1)
        # Among the gathered states, a row that is padding or out of range stays so.
        slots = torch.where(rows == readable, numbers, rows.sign() * batch)
    newest = (cache_seqlens[:, None] + torch.arange(-earlier, 0, device=x.device)) % entries
    y = update(conv_state[readable[:, None], :, newest].mT, slots=slots)
    _store_in_ring(x if x.ndim == 3 else x[..., None], conv_state, rows, cache_seqlens)
    return y


def _store_in_ring(x: Tensor, states: Tensor, rows: Tensor, seen: Tensor) -> None:
    """A ring is a paged cache whose table names one page twice. `append_kv` skips padding without a wait."""
    steps, entries = x.shape[2], states.shape[2]
    kept = min(steps, entries)
    ends = torch.where(rows < 0, 0, (seen + (steps - kept)) % entries + kept)
    table = rows[:, None].expand(-1, 2)
    surekern.append_kv(x[..., steps - kept :].mT[..., None], None, states.mT[..., None], None, table, ends)
