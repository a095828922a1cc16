"""Normalisation over the last axis."""

from surekern._frameworks import run as _run
from surekern._frameworks.negative_zeros import negative_zeros as _negative_zeros
from surekern._operation import Arguments as _Arguments
from surekern._operation import Array
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output

__all__ = ["add_layer_norm", "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm"]

_OUT = _Output("out", dtype="float8_e4m3fn", dtype_if="out_scale")
_RMS_NORM, _LAYER_NORM = (_Operation(name, [_OUT], by_rows=("x",)) for name in ("rms_norm", "layer_norm"))
_ADD_RMS_NORM, _ADD_LAYER_NORM = (
    _Operation(
        name,
        [_OUT, _Output("residual_out", dtype_from="residual")],
        gradients=[_Output("grad_x"), _Output("grad_residual", like="residual_out", same_as="grad_x")],
        by_rows=("x", "residual"),
    )
    for name in ("add_rms_norm", "add_layer_norm")
)
_GATED_RMS_NORM = _Operation("gated_rms_norm", [_Output("out")], by_rows=("x", "gate"))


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

    Examples:
        >>> y = sk.rms_norm(x, weight)
    """
    arguments = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "out_scale": out_scale,
        "out": out,
    }
    return _run(_RMS_NORM, arguments)["out"]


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

    Examples:
        >>> y = sk.layer_norm(x, weight, bias)
    """
    arguments = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "out_scale": out_scale,
        "out": out,
    }
    return _run(_LAYER_NORM, arguments)["out"]


def add_rms_norm(
    x: Array,
    residual: Array | None,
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

    In a first layer, `residual` is None. The total is then `x` itself, or a copy of it if there is an `out`
    or a `residual_out`, which may be float32.

    Examples:
        >>> y, residual = sk.add_rms_norm(x, residual, weight)
    """
    arguments = {
        "x": x,
        "residual": residual,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "out_scale": out_scale,
        "out": out,
        "residual_out": residual_out,
    }
    if residual is None:
        return _without_residual(_ADD_RMS_NORM, _RMS_NORM, arguments)
    results = _run(_ADD_RMS_NORM, arguments)
    return results["out"], results["residual_out"]


def add_layer_norm(
    x: Array,
    residual: Array | None,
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

    Examples:
        >>> y, residual = sk.add_layer_norm(x, residual, weight, bias)
    """
    arguments = {
        "x": x,
        "residual": residual,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "out_scale": out_scale,
        "out": out,
        "residual_out": residual_out,
    }
    if residual is None:
        return _without_residual(_ADD_LAYER_NORM, _LAYER_NORM, arguments)
    results = _run(_ADD_LAYER_NORM, arguments)
    return results["out"], results["residual_out"]


def _without_residual(adding: _Operation, plain: _Operation, arguments: _Arguments) -> tuple[Array, Array]:
    x, residual_out = arguments["x"], arguments["residual_out"]
    if residual_out is None and arguments["out"] is None:
        del arguments["residual"], arguments["residual_out"]
        return _run(plain, arguments)["out"], x
    # `out` may overwrite x. Adding -0 makes the copy, to the bit, under all the checks of one call.
    zeros = _negative_zeros(adding, arguments)
    arguments["x"], arguments["residual"] = (zeros, x) if residual_out is x else (x, zeros)
    results = _run(adding, arguments)
    return results["out"], results["residual_out"]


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

    Examples:
        >>> y = sk.gated_rms_norm(x, z, weight, group_size=512)
    """
    arguments = {
        "x": x,
        "gate": gate,
        "weight": weight,
        "eps": eps,
        "weight_offset": 0.0,
        "norm_first": norm_first,
        "group_size": group_size,
        "out": out,
    }
    return _run(_GATED_RMS_NORM, arguments)["out"]
