"""Depthwise causal convolution."""

from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Shape as _Shape

__all__ = ["causal_conv1d", "causal_conv1d_update"]


def _state_shape(x: _Shape, weight: _Shape | None, state: _Shape | None) -> _Shape:
    if state is not None:
        return state
    return (*x[:2], min(max(weight[-1] - 1, 0), 8) if weight else 0)


_FILTER = {"weight": _Kind.ARRAY, "bias": _Kind.ARRAY, "activation": _Kind.TEXT}
_CONV = _Operation(
    "causal_conv1d",
    {"x": _Kind.ARRAY, **_FILTER, "state": _Kind.ARRAY, "return_state": _Kind.FLAG},
    [
        _Output("out", keeps_memory_order=True),
        _Output("state_out", _state_shape, ("x", "weight", "state"), wanted_if="return_state"),
    ],
    autocast=("x", "state"),
)
_UPDATE = _Operation(
    "causal_conv1d_update",
    {"x": _Kind.ARRAY, "state": _Kind.UPDATED_ARRAY, **_FILTER},
    [_Output("out", keeps_memory_order=True)],
)


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    state: Array | None = None,
    state_out: Array | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """`y[t] = activation(bias + sum(weight[i] * x[t - (W-1) + i]))` for each channel.

    Args:
        x: (batch, channels, length), with time or channels contiguous. `y` keeps its memory order.
        weight: (channels, W) or (channels, 1, W), with W from 1 to 8.
        bias: (channels,).
        activation: None, "silu" or "swish".
        state: (batch, channels, S) with S >= W-1: the last inputs before `x`, newest last. Default: zeros.
        state_out: receives the last S entries of `state` followed by `x`. It may be `state`.
        return_state: return `(y, new_state)` instead of `y`.
        out: receives `y`.

    >>> y, state = sk.causal_conv1d(x, weight, bias, activation="silu", return_state=True)
    """
    y, new_state = _run(_CONV, (x, weight, bias, activation, state, return_state), (out, state_out))
    return (y, new_state) if return_state else y


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """Continue `causal_conv1d` by one step or a few, and advance `state` in place.

    `x` is (batch, channels) or (batch, channels, steps), and `out` may be `x`. `return_state` returns
    `(y, state)`; JAX, whose arrays are immutable, requires it.

    >>> y = sk.causal_conv1d_update(x, state, weight, bias, activation="silu")
    """
    y, new_state = _run(_UPDATE, (x, state, weight, bias, activation), (out,))
    if return_state:
        return y, new_state
    if new_state is not state:
        raise ValueError(
            "causal_conv1d_update: state is immutable, so its new value would be lost; pass return_state=True"
        )
    return y
