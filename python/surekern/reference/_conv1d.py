from typing import Any

import numpy as np

from surekern.reference._types import doubles


def causal_conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    state: Any = None,
    return_state: bool = False,
) -> Any:
    x, weight = doubles(x), doubles(weight)
    (batch, channels, length), width = x.shape, weight.shape[-1]
    state = np.zeros((batch, channels, width - 1)) if state is None else doubles(state)
    inputs = np.concatenate([state, x], axis=-1)

    oldest = state.shape[-1] - (width - 1)
    y = np.zeros_like(x) + (0 if bias is None else doubles(bias)[:, None])
    for i in range(width):
        y += weight.reshape(channels, width)[:, i, None] * inputs[..., oldest + i : oldest + i + length]
    if activation is not None:
        y *= np.exp(-np.logaddexp(0, -y))  # the sigmoid
    return (y, inputs[..., length:]) if return_state else y


def causal_conv1d_update(
    x: Any,
    state: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    return_state: bool = False,
) -> Any:
    """Advances `state`, a NumPy array, in place."""
    steps = np.atleast_3d(x)
    y, state[...] = causal_conv1d(steps, weight, bias, activation=activation, state=state, return_state=True)
    y = y.reshape(np.shape(x))
    return (y, state) if return_state else y
