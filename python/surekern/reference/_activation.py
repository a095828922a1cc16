import math
from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, saturated, silu


def gated_activation(gate: Any, up: Any, *, activation: str = "silu", out_scale: Any = None) -> Doubles:
    y = {"silu": silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}[activation](doubles(gate)) * doubles(up)
    return y if out_scale is None else saturated(y / doubles(out_scale).item())


def _gelu(x: Doubles) -> Doubles:
    return doubles(x * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2)


def _gelu_tanh(x: Doubles) -> Doubles:
    """x (1 + tanh(u)) / 2, in a form that does not cancel."""
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return doubles(x * np.exp(-np.logaddexp(0, -2 * u)))
