from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]


def doubles(values: Any) -> Doubles:
    return np.asarray(values).astype(np.float64)


def or_default(setting: Any, default: float) -> Any:
    """None is the default, also within a list."""
    if isinstance(setting, (list, tuple)):
        return [or_default(each, default) for each in setting]
    return default if setting is None else setting


def per_row(setting: Any, rows: tuple[int, ...]) -> Any:
    values = np.asarray(setting)
    return np.broadcast_to(values.reshape(()), rows) if values.size == 1 else values.reshape(rows)


def silu(x: Doubles) -> Doubles:
    return doubles(x * np.exp(-np.logaddexp(0, -x)))


def saturated(x: Doubles) -> Doubles:
    """Within the range of float8 e4m3."""
    return np.clip(x, -448, 448)
