"""Depthwise causal convolution."""

from collections.abc import Sequence
from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Shape as _Shape
from surekern._operation import update_results as _update_results

__all__ = ["causal_conv1d", "causal_conv1d_update"]


def _state_shape(x: _Shape, weight: _Shape | None, cu_seqlens: _Shape | None, state: _Shape | None) -> _Shape:
    if state is not None:
        return state
    sequences = (max(cu_seqlens[0] - 1, 0),) if cu_seqlens else x[:1]
    return (*sequences, *x[1:2], min(max(weight[-1] - 1, 0), 8) if weight else 0)


_OUT = _Output("out", keeps_memory_order=True)
_NEW_STATE = _Output(
    "state_out", _state_shape, ("x", "weight", "cu_seqlens", "state"), wanted_if="return_state"
)
_CONV = _Operation("causal_conv1d", [_OUT, _NEW_STATE], autocast=("x", "state"))
_UPDATE = _Operation("causal_conv1d_update", [_OUT])


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Sequence[int] | Array | None = None,
    state: Array | None = None,
    has_state: Sequence[bool] | Array | None = None,
    slots: Sequence[int] | Array | None = None,
    rewind: Sequence[int] | Array | None = None,
    state_out: Array | None = None,
    slots_out: Sequence[int] | Array | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """`y[t] = activation(bias + sum(weight[i] * x[t - (W-1) + i]))` for each channel.

    Args:
        x: (batch, channels, length), or with `cu_seqlens` (tokens, channels). `y` keeps its memory order.
        weight: (channels, W) or (channels, 1, W), with W from 1 to 8.
        bias: (channels,).
        activation: None, "silu" or "swish".
        cu_seqlens: sequences + 1 offsets, rising from 0. Tokens past the last give 0.
        state: (rows, channels, S) with S >= W-1: the last inputs before `x`, newest last. Default: zeros.
        has_state: one flag a sequence. Where it is false, the state reads as zeros.
        slots: each sequence's row in `state`. A negative one is padding: output 0, nothing stored.
        rewind: for each sequence, how many of its state's newest entries to forget first, up to S - (W-1).
        state_out: receives the last S entries of `state` followed by `x`. It may be `state`.
        slots_out: each sequence's row in `state_out`. By default `slots`.
        return_state: return `(y, new_state)`. Without `state_out`, that is a copy of `state` with the
            sequences' rows replaced.
        out: receives `y`.

    Examples:
        >>> y, state = sk.causal_conv1d(x, weight, bias, activation="silu", return_state=True)
    """
    copies = state_out is None and (slots is not None or slots_out is not None or rewind is not None)
    arguments = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "activation": activation,
        "cu_seqlens": cu_seqlens,
        "state": state,
        "has_state": has_state,
        "slots": slots,
        "rewind": rewind,
        "state_out": state_out,
        "slots_out": slots_out,
        "return_state": return_state,
        "out": out,
        "copies_other_rows": copies,
    }
    results = _run(_CONV, arguments)
    return (results["out"], results["state_out"]) if return_state else results["out"]


def causal_conv1d_update(
    x: Array,
    state: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    slots: Sequence[int] | Array | None = None,
    rewind: Sequence[int] | Array | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """Continue `causal_conv1d` by one step or a few, and advance `state` in place.

    `x` is (batch, channels) or (batch, channels, steps), and `out` may be `x`. `slots` and `rewind` are as
    there. `return_state` returns `(y, state)`; JAX, whose arrays are immutable, requires it.

    Examples:
        >>> y = sk.causal_conv1d_update(x, state, weight, bias, activation="silu")
    """
    arguments = {
        "x": x,
        "state": state,
        "weight": weight,
        "bias": bias,
        "activation": activation,
        "slots": slots,
        "rewind": rewind,
        "out": out,
    }
    return _update_results("causal_conv1d_update", _run(_UPDATE, arguments), state, return_state)
