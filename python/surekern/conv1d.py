"""Depthwise causal convolution."""

from collections.abc import Sequence
from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Shape as _Shape
from surekern._operation import gradients_of as _gradients_of

__all__ = ["causal_conv1d", "causal_conv1d_update"]


def _state_shape(x: _Shape, weight: _Shape | None, cu_seqlens: _Shape | None, state: _Shape | None) -> _Shape:
    if state is not None:
        return state
    sequences = (max(cu_seqlens[0] - 1, 0),) if cu_seqlens else x[:1]
    return (*sequences, *x[1:2], min(max(weight[-1] - 1, 0), 8) if weight else 0)


_FILTER = {"weight": _Kind.ARRAY, "bias": _Kind.ARRAY, "activation": _Kind.TEXT}
_SEQUENCES = {
    "x": _Kind.ARRAY,
    **_FILTER,
    "cu_seqlens": _Kind.INTEGERS,
    "state": _Kind.ARRAY,
    "has_state": _Kind.INTEGERS,
    "slots": _Kind.INTEGERS,
    "rewind": _Kind.INTEGERS,
    "slots_out": _Kind.INTEGERS,
}
_CONV = _Operation(
    "causal_conv1d",
    {**_SEQUENCES, "return_state": _Kind.FLAG, "copies_other_rows": _Kind.FLAG},
    [
        _Output("out", keeps_memory_order=True),
        _Output("state_out", _state_shape, ("x", "weight", "cu_seqlens", "state"), wanted_if="return_state"),
    ],
    autocast=("x", "state"),
    backward=_Operation(
        "causal_conv1d_backward",
        {
            "grad_out": _Kind.ARRAY,
            "grad_state_out": _Kind.ARRAY,
            **_SEQUENCES,
            "copies_other_rows": _Kind.FLAG,
        },
        _gradients_of("x", "weight", "bias", "state"),
    ),
)
_UPDATE = _Operation(
    "causal_conv1d_update",
    {
        "x": _Kind.ARRAY,
        "state": _Kind.UPDATED_ARRAY,
        **_FILTER,
        "slots": _Kind.INTEGERS,
        "rewind": _Kind.INTEGERS,
    },
    [_Output("out", keeps_memory_order=True)],
)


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

    >>> y, state = sk.causal_conv1d(x, weight, bias, activation="silu", return_state=True)
    """
    copies = state_out is None and (slots is not None or slots_out is not None or rewind is not None)
    sequences = cu_seqlens, state, has_state, slots, rewind, slots_out
    y, new_state = _run(
        _CONV, (x, weight, bias, activation, *sequences, return_state, copies), (out, state_out)
    )
    return (y, new_state) if return_state else y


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

    >>> y = sk.causal_conv1d_update(x, state, weight, bias, activation="silu")
    """
    y, new_state = _run(_UPDATE, (x, state, weight, bias, activation, slots, rewind), (out,))
    if return_state:
        return y, new_state
    if new_state is not state:
        raise ValueError(
            "causal_conv1d_update: state is immutable, so its new value would be lost; pass return_state=True"
        )
    return y
