"""Normalisation over the last axis."""

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output

__all__ = ["add_layer_norm", "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm"]

_SCALING = {
    "weight": _Kind.ARRAY,
    "bias": _Kind.ARRAY,
    "eps": _Kind.REAL,
    "weight_offset": _Kind.REAL,
    "out_scale": _Kind.REALS,
}
_OUT = _Output("out", dtype="float8_e4m3fn", dtype_if="out_scale")
_PLAIN = {"x": _Kind.ARRAY, **_SCALING}, [_OUT]
_ADDING = (
    {"x": _Kind.ARRAY, "residual": _Kind.ARRAY, **_SCALING},
    [_OUT, _Output("residual_out", dtype_from="residual")],
)
_RMS_NORM = _Operation("rms_norm", *_PLAIN)
_LAYER_NORM = _Operation("layer_norm", *_PLAIN)
_ADD_RMS_NORM = _Operation("add_rms_norm", *_ADDING)
_ADD_LAYER_NORM = _Operation("add_layer_norm", *_ADDING)
_GATED_RMS_NORM = _Operation(
    "gated_rms_norm",
    {
        "x": _Kind.ARRAY,
        "gate": _Kind.ARRAY,
        "weight": _Kind.ARRAY,
        "eps": _Kind.REAL,
        "norm_first": _Kind.FLAG,
        "group_size": _Kind.INTEGER,
    },
    [_Output("out")],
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
