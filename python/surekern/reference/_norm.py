from typing import Any

import numpy as np

from surekern.reference._types import Doubles, doubles


def rms_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-6, weight_offset: float = 0.0
) -> Doubles:
    x = doubles(x)
    y: Doubles = x / np.sqrt(_mean(x * x) + eps)
    if weight is not None:
        y = y * (doubles(weight) + weight_offset)
    return y if bias is None else y + doubles(bias)


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5, weight_offset: float = 0.0
) -> Doubles:
    x = doubles(x)
    return rms_norm(x - _mean(x), weight, bias, eps=eps, weight_offset=weight_offset)


def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Doubles, Doubles]:
    total = _rounded_sum(x, residual)
    return rms_norm(total, weight, bias, eps=eps, weight_offset=weight_offset), total


def add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
) -> tuple[Doubles, Doubles]:
    total = _rounded_sum(x, residual)
    return layer_norm(total, weight, bias, eps=eps, weight_offset=weight_offset), total


def _rounded_sum(x: Any, residual: Any) -> Doubles:
    return doubles((doubles(x) + doubles(residual)).astype(np.asarray(residual).dtype))


def _mean(x: Doubles) -> Any:
    return x.sum(axis=-1, keepdims=True) / max(x.shape[-1], 1)
