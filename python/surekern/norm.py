"""Normalisation over the last axis."""

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import gradients_of as _gradients_of

__all__ = ["add_layer_norm", "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm"]

_SCALING = {"weight": _Kind.ARRAY, "bias": _Kind.ARRAY, "eps": _Kind.REAL, "weight_offset": _Kind.REAL}
_OUT = _Output("out", dtype="float8_e4m3fn", dtype_if="out_scale")


def _describe_plain(name: str) -> _Operation:
    inputs = {"x": _Kind.ARRAY, **_SCALING}
    backward = _Operation(
        f"{name}_backward", {"grad_out": _Kind.ARRAY, **inputs}, _gradients_of("x", "weight", "bias")
    )
    return _Operation(name, {**inputs, "out_scale": _Kind.REALS}, [_OUT], by_rows=("x",), backward=backward)


def _describe_adding(name: str) -> _Operation:
    """The backward pass needs only the total."""
    backward = _Operation(
        f"{name}_backward",
        {"grad_out": _Kind.ARRAY, "grad_residual_out": _Kind.ARRAY, "residual_out": _Kind.ARRAY, **_SCALING},
        [
            _Output("grad_x"),
            _Output("grad_residual", like="residual_out", same_as="grad_x"),
            *_gradients_of("weight", "bias"),
        ],
    )
    inputs = {"x": _Kind.ARRAY, "residual": _Kind.ARRAY, **_SCALING, "out_scale": _Kind.REALS}
    outputs = [_OUT, _Output("residual_out", dtype_from="residual")]
    return _Operation(name, inputs, outputs, by_rows=("x", "residual"), backward=backward)


_RMS_NORM = _describe_plain("rms_norm")
_LAYER_NORM = _describe_plain("layer_norm")
_ADD_RMS_NORM = _describe_adding("add_rms_norm")
_ADD_LAYER_NORM = _describe_adding("add_layer_norm")
_GATED = {
    "x": _Kind.ARRAY,
    "gate": _Kind.ARRAY,
    "weight": _Kind.ARRAY,
    "eps": _Kind.REAL,
    "norm_first": _Kind.FLAG,
    "group_size": _Kind.INTEGER,
}
_GATED_RMS_NORM = _Operation(
    "gated_rms_norm",
    _GATED,
    [_Output("out")],
    by_rows=("x", "gate"),
    backward=_Operation(
        "gated_rms_norm_backward", {"grad_out": _Kind.ARRAY, **_GATED}, _gradients_of("x", "gate", "weight")
    ),
)


def rms_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * (weight + weight_offset) + bias` over the last axis, rounded once.

    `weight` and `bias` have that axis's length and any float type. Without a weight nothing is scaled.
    `out` may be `x`. With `out_scale`, a number or a float32 array of one element, the result is
    `y / out_scale` in float8 e4m3, saturating.

    >>> y = sk.rms_norm(x, weight)
    """
    return _run(_RMS_NORM, (x, weight, bias, eps, weight_offset, out_scale), (out,))[0]


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """As `rms_norm`, after subtracting each row's mean.

    >>> y = sk.layer_norm(x, weight, bias)
    """
    return _run(_LAYER_NORM, (x, weight, bias, eps, weight_offset, out_scale), (out,))[0]


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_scale: float | Array | None = None,
    out: Array | None = None,
    residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """Return `(rms_norm(total), total)`, where `total` is `x + residual` rounded to `residual`'s type.

    `residual` has the type of `x`, or is float32. `out` may be `x`, and `residual_out` may be `residual`.

    >>> y, residual = sk.add_rms_norm(x, residual, weight)
    """
    y, total = _run(
        _ADD_RMS_NORM, (x, residual, weight, bias, eps, weight_offset, out_scale), (out, residual_out)
    )
    return y, total


def add_layer_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_scale: float | Array | None = None,
    out: Array | None = None,
    residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """As `add_rms_norm`, with `layer_norm`.

    >>> y, residual = sk.add_layer_norm(x, residual, weight, bias)
    """
    y, total = _run(
        _ADD_LAYER_NORM, (x, residual, weight, bias, eps, weight_offset, out_scale), (out, residual_out)
    )
    return y, total


def gated_rms_norm(
    x: Array,
    gate: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    norm_first: bool = False,
    group_size: int | None = None,
    out: Array | None = None,
) -> Array:
    """`rms_norm(x * silu(gate), weight)`, or with `norm_first`, `rms_norm(x, weight) * silu(gate)`.

    `gate` has the shape and type of `x`. `group_size` normalises each run of that many columns by itself.
    `out` may be `x`.

    >>> y = sk.gated_rms_norm(x, z, weight, group_size=512)
    """
    return _run(_GATED_RMS_NORM, (x, gate, weight, eps, norm_first, group_size), (out,))[0]
