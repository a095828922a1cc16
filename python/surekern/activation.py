"""The gate of an MLP."""

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output

__all__ = ["gated_activation"]

_GATED_ACTIVATION = _Operation(
    "gated_activation", [_Output("out", dtype="float8_e4m3fn", dtype_if="out_scale")], by_rows=("gate", "up")
)


def gated_activation(
    gate: Array,
    up: Array,
    *,
    activation: str = "silu",
    out_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """`activation(gate) * up`, rounded once. `activation` is "silu", "gelu" or "gelu_tanh".

    The two have one shape and type, and may be halves of one array. `out` may be `gate`. With `out_scale`, a
    number or a float32 array of one element, the result is `y / out_scale` in float8 e4m3, saturating.

    Examples:
        >>> y = sk.gated_activation(*projected.chunk(2, -1))
    """
    arguments = {"gate": gate, "up": up, "activation": activation, "out_scale": out_scale, "out": out}
    return _run(_GATED_ACTIVATION, arguments)["out"]
