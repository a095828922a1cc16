"""mamba-ssm's gated norm."""

from typing import Any

import torch
from torch import Tensor

import surekern
from surekern._tensors import alike as _alike
from surekern.compat import _calls

__all__ = ["rmsnorm_fn"]


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Any:
    """`surekern.gated_rms_norm`. With a bias or without a gate it takes `rms_norm`, once for each group."""
    if z is None:
        return _in_groups(x, weight, bias, eps, group_size)
    if bias is None:
        values, gate = _alike(x, z)
        options: dict[str, Any] = {"eps": eps, "group_size": group_size, "norm_first": norm_before_gate}
        return surekern.gated_rms_norm(values, gate, weight, **options).to(x.dtype)
    # In float32, so that the result is still rounded once.
    values, gate = x.float(), z.float()
    if norm_before_gate:
        return surekern.gated_activation(gate, _in_groups(values, weight, bias, eps, group_size)).to(x.dtype)
    return _in_groups(surekern.gated_activation(gate, values), weight, bias, eps, group_size).to(x.dtype)


def _in_groups(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, group_size: int | None) -> Any:
    width = x.shape[-1]
    if group_size is None or group_size == width:
        return surekern.rms_norm(x, weight, bias, eps=eps)
    if group_size < 1 or width % group_size:
        raise ValueError(f"rmsnorm_fn: group_size is {group_size}, but must divide x's width, {width}")
    for name, array in {"weight": weight, "bias": bias}.items():
        if array is not None:
            _calls.check_shape("rmsnorm_fn", name, array, width)
    groups = (array.split(group_size, -1) for array in (x, weight, bias) if array is not None)
    return torch.cat([surekern.rms_norm(*group, eps=eps) for group in zip(*groups, strict=True)], -1)
