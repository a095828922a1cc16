"""mamba-ssm's scan for Mamba-2."""

from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

import surekern
from surekern import _documents
from surekern._tensors import alike as _alike
from surekern.compat import _calls

__all__ = ["mamba_chunk_scan_combined"]

_NAME = "mamba_chunk_scan_combined"


@_calls.in_given_types
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """`surekern.selective_scan`. Each run of equal numbers in `seq_idx` is a sequence."""
    _calls.check_shape(_NAME, "x", x, "batch", "length", "heads", "size")
    batch, length = x.shape[:2]
    tokens: dict[str, Any] = dict(zip(("x", "B", "C", "gate", "dt"), (*_alike(x, B, C, z), dt), strict=True))
    state = None if initial_states is None else initial_states.float()
    limit = None if dt_softplus and tuple(dt_limit) == (0, inf) else dt_limit
    scan = partial(
        surekern.selective_scan, A=A, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=limit
    )
    if seq_idx is not None:
        _calls.check_shape(_NAME, "seq_idx", seq_idx, batch, length)
    if return_varlen_states:
        _check_packable(tokens, state)
        offsets = _given_offsets(cu_seqlens, seq_idx, x)
        y, of_sequences = _documents.scan_documents(scan, tokens, offsets, state, wants_states=True)
        states = (
            [_documents.last_of_rows(of_sequences, offsets, batch, length)] if return_final_states else []
        )
        states.append(of_sequences[:-1].to(C.dtype))
    else:
        # For offsets, the host would have to wait for the number of sequences.
        resets = None if seq_idx is None else _documents.changes(seq_idx, at_first=False)
        found = scan(**tokens, resets=resets, state=state, return_state=return_final_states)
        y, *states = found if return_final_states else [found]
    y = y.to(x.dtype).contiguous()
    return (y, *states) if states else y


def _check_packable(tokens: dict[str, Any], state: Tensor | None) -> None:
    batch, length = tokens["x"].shape[:2]
    for name, array in tokens.items():
        if array is not None:
            _calls.check_shape(_NAME, name, array, batch, length, *array.shape[2:])
    if state is not None:
        _calls.check_shape(_NAME, "initial_states", state, batch, "heads", "size", "N")


def _given_offsets(cu_seqlens: Tensor | None, seq_idx: Tensor | None, x: Tensor) -> Tensor:
    """Any tokens past the last offset become one more sequence."""
    if cu_seqlens is None or len(x) != 1:
        raise ValueError(f"{_NAME}: return_varlen_states needs cu_seqlens, and a batch of 1")
    if seq_idx is None and len(cu_seqlens) > 2:
        raise _calls.unserved(_NAME, "cu_seqlens without seq_idx", "its sequences would run into each other")
    return torch.nn.functional.pad(cu_seqlens, (0, 1), value=x.shape[1])
