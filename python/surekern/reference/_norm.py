from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, saturated, silu


def rms_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: Any = None,
) -> Doubles:
    x = doubles(x)
    y: Doubles = x / np.sqrt(_mean(x * x) + eps)
    if weight is not None:
        y = y * (doubles(weight) + weight_offset)
    if bias is not None:
        y = y + doubles(bias)
    return y if out_scale is None else saturated(y / doubles(out_scale).item())


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: Any = None,
) -> Doubles:
    x = doubles(x)
    return rms_norm(x - _mean(x), weight, bias, eps=eps, weight_offset=weight_offset, out_scale=out_scale)


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: Any = None,
) -> tuple[Doubles, Doubles]:
    total = _rounded_sum(x, residual)
    return rms_norm(total, weight, bias, eps=eps, weight_offset=weight_offset, out_scale=out_scale), total


def add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: Any = None,
) -> tuple[Doubles, Doubles]:
    total = _rounded_sum(x, residual)
    return layer_norm(total, weight, bias, eps=eps, weight_offset=weight_offset, out_scale=out_scale), total


def gated_rms_norm(
    x: Any,
    gate: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    norm_first: bool = False,
    group_size: int | None = None,
) -> Doubles:
    x, factors = doubles(x), silu(doubles(gate))
    groups = x.shape if group_size is None else (*x.shape[:-1], x.shape[-1] // group_size, group_size)
    y = rms_norm((x if norm_first else x * factors).reshape(groups), eps=eps).reshape(x.shape)
    if weight is not None:
        y = y * doubles(weight)
    return y * factors if norm_first else y


def _rounded_sum(x: Any, residual: Any) -> Doubles:
    if residual is None:
        return doubles(x)
    return doubles((doubles(x) + doubles(residual)).astype(np.asarray(residual).dtype))


def _mean(x: Doubles) -> Any:
    return x.sum(axis=-1, keepdims=True) / max(x.shape[-1], 1)
