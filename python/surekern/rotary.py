"""Rotary position embedding."""

from surekern._frameworks import run as _run
from surekern._operation import Array, Integers
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import option_pair as _option_pair

__all__ = ["rope"]

_ROPE = _Operation(
    "rope",
    [_Output("q_out", like="q"), _Output("k_out", like="k")],
    gradients=[_Output("grad_q", like="grad_q_out"), _Output("grad_k", like="grad_k_out")],
    saved_if={"q": "q_weight", "k": "k_weight"},
)


def rope(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    *,
    positions: Integers | None = None,
    interleaved: bool = False,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Array, Array | None] | None = None,
) -> tuple[Array, Array | None]:
    """Turn each head's pairs of columns: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`. Return `(q, k)`.

    `q` and `k` are (batch, L, heads, D) or (tokens, heads, D), with their own head counts; `k` may be None.
    `cos` and `sin` have R / 2 columns, and the first R of the D columns turn, in pairs (i, i + R/2), or with
    `interleaved` (2i, 2i + 1). With `positions` they are tables with a row for each position. Otherwise they
    broadcast to the tokens' axes.

    With `q_weight` or `k_weight`, those heads first go through `rms_norm`. Either way the result is rounded
    once. `out=(q, k)` works in place.

    Examples:
        >>> q, k = sk.rope(q, k, cos, sin, positions=positions)
    """
    q_out, k_out = _option_pair("rope", "out", out, "must be (q, k)")
    arguments = {
        "q": q,
        "k": k,
        "cos": cos,
        "sin": sin,
        "positions": positions,
        "interleaved": interleaved,
        "q_weight": q_weight,
        "k_weight": k_weight,
        "eps": eps,
        "weight_offset": weight_offset,
        "q_out": q_out,
        "k_out": k_out,
    }
    results = _run(_ROPE, arguments)
    return results["q_out"], results["k_out"]
