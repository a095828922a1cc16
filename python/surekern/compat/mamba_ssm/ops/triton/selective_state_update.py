"""mamba-ssm's decoding step, for both Mambas."""

from typing import Any

import torch
from torch import Tensor

import surekern
from surekern._frameworks.torch_tensors import check_dense as _check_dense
from surekern._tensors import alike as _alike
from surekern.compat import _calls

__all__ = ["selective_state_update"]

_NAME = "selective_state_update"


@_calls.without_backward
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Any:
    """`surekern.selective_state_update`. For speed, Mamba-2's `dt`, `A` and `dt_bias` are expanded views."""
    for name, given in {"state": state, "x": x}.items():
        _check_dense(f"{_NAME}: {name}", given)
    shape, dtype = x.shape, x.dtype
    x, B, C, z = _alike(x, B, C, z)
    # Each array may leave out its axis of heads or groups.
    state = state[:, None] if state.ndim == 3 else state
    x, dt, B, C, z = (_with_axis(array, 3, 1) for array in (x, dt, B, C, z))
    A, D, dt_bias = _with_axis(A, 3, 0), _with_axis(D, 2, 0), _with_axis(dt_bias, 2, 0)
    _calls.check_shape(_NAME, "state", state, "rows", "heads", "size", "N")
    _, heads, size, entries = state.shape
    _calls.check_shape(_NAME, "A", A, heads, size, entries)
    for name, array in {"x": x, "dt": dt, "z": z, "D": D, "dt_bias": dt_bias}.items():
        if array is not None:
            _calls.check_shape(_NAME, name, array, *x.shape[:1] * (name in ("x", "dt", "z")), heads, size)

    is_tied = all(array is None or _repeats(array, -1) for array in (dt, A, dt_bias)) and _repeats(A, -2)
    # A copy stands in for a state that surekern's update cannot take as it is.
    kept = state if state.dtype in (torch.float32, x.dtype) else state.float()
    if is_tied:
        dt, A, dt_bias, advanced = dt[..., 0], A[:, 0, 0], None if dt_bias is None else dt_bias[:, 0], kept
    else:  # each channel is a head, as in Mamba-1
        if min(heads, size) > 1 and kept.stride(1) != size * kept.stride(2):
            kept = kept.contiguous()
        x, z, advanced = _as_channels(x), _as_channels(z), kept.flatten(1, 2)[:, :, None]
        dt, A = dt.flatten(1), A.flatten(0, 1)
        D, dt_bias = (None if array is None else array.flatten() for array in (D, dt_bias))
    y = surekern.selective_state_update(
        x,
        advanced,
        dt,
        A,
        B,
        C,
        D,
        gate=z,
        dt_bias=dt_bias,
        dt_softplus=dt_softplus,
        slots=state_batch_indices,
    )
    if kept is not state:
        state.copy_(kept)
    return y.reshape(shape).to(dtype)


def _with_axis(array: Any, axes: int, place: int) -> Any:
    return array.unsqueeze(place) if array is not None and array.ndim == axes - 1 else array


def _repeats(array: Tensor, axis: int) -> bool:
    return array.stride(axis) == 0 or array.shape[axis] == 1


def _as_channels(array: Any) -> Any:
    return None if array is None else array.flatten(1)[..., None]
