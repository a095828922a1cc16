from typing import Any

import numpy as np

from surekern.reference._norm import rms_norm
from surekern.reference._numbers import Doubles, doubles


def rope(
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    *,
    positions: Any = None,
    interleaved: bool = False,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Doubles, Doubles | None]:
    rows = ... if positions is None else np.asarray(positions, dtype=np.int64)
    cos, sin = (doubles(table)[rows][..., None, :] for table in (cos, sin))
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))

    def turned(x: Any, weight: Any) -> Doubles:
        y = doubles(x) if weight is None else rms_norm(x, weight, eps=eps, weight_offset=weight_offset)
        a, b = y[..., first], y[..., second]
        y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
        return y

    return turned(q, q_weight), None if k is None else turned(k, k_weight)
