"""mamba-ssm's scan for Mamba-1."""

from typing import Any

from torch import Tensor

import surekern
from surekern._tensors import alike as _alike
from surekern.compat import _calls

__all__ = ["selective_scan_fn"]

_NAME = "selective_scan_fn"


@_calls.in_given_types
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """`surekern.selective_scan` on arrays that have time last. The last state has a gradient too."""
    if A.is_complex():
        raise _calls.unserved(_NAME, "a complex A", "its states are real")
    _calls.check_shape(_NAME, "u", u, "batch", "channels", "length")
    _calls.check_shape(_NAME, "delta", delta, *u.shape)
    _calls.check_shape(_NAME, "A", A, u.shape[1], "N")
    if z is not None:
        _calls.check_shape(_NAME, "z", z, *u.shape)
    x, B, C, z = _alike(u, B, C, z)
    B, C = _by_group("B", B, u, A), _by_group("C", C, u, A)
    if B.shape[2] != C.shape[2]:
        B, C = (_by_channel(array, u.shape[1]) for array in (B, C))
    results = surekern.selective_scan(
        x.mT[..., None],
        delta.mT,
        A,
        B,
        C,
        D,
        gate=None if z is None else z.mT[..., None],
        dt_bias=delta_bias,
        dt_softplus=delta_softplus,
        return_state=return_last_state,
    )
    y = (results[0] if return_last_state else results).squeeze(-1).mT.to(u.dtype)
    y = y if y.stride(-1) == 1 else y.contiguous()
    return (y, results[1].squeeze(2)) if return_last_state else y


def _by_group(name: str, array: Tensor, u: Tensor, A: Tensor) -> Tensor:
    """As (batch, length, groups, N). One that is constant in time has a group for each channel."""
    batch, channels, length = u.shape
    if array.ndim == 2:
        _calls.check_shape(_NAME, name, array, *A.shape)
        return array.expand(batch, length, -1, -1)
    array = array[:, None] if array.ndim == 3 else array
    _calls.check_shape(_NAME, name, array, batch, "groups", A.shape[1], length)
    if channels % array.shape[1]:
        raise ValueError(
            f"{_NAME}: {name} has {array.shape[1]} groups, which do not divide {channels} channels"
        )
    return array.permute(0, 3, 1, 2)


def _by_channel(array: Tensor, channels: int) -> Tensor:
    return array[:, :, :, None].expand(-1, -1, -1, channels // array.shape[2], -1).flatten(2, 3)
