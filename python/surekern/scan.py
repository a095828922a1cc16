"""State-space and delta-rule scans."""

from collections.abc import Sequence
from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Array
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Shape as _Shape
from surekern._operation import option_pair as _option_pair
from surekern._operation import update_results as _update_results

__all__ = ["gated_delta_rule", "gated_delta_update", "selective_scan", "selective_state_update"]


def _selective_state(
    x: _Shape | None, B: _Shape | None, cu_seqlens: _Shape | None, state: _Shape | None
) -> _Shape:
    if state is not None:
        return state
    x, B = x or (), B or ()
    sequences = (max(cu_seqlens[0] - 1, 0),) if cu_seqlens else x[:1]
    return (*sequences, *x[-2:-1], *(min(size, 256) for size in (*x[-1:], *B[-1:])))


def _delta_state(
    v: _Shape | None, k: _Shape | None, cu_seqlens: _Shape | None, state: _Shape | None
) -> _Shape:
    shape = _selective_state(v, k, cu_seqlens, state)
    return shape if state is not None else (*shape[:-2], *shape[-2:][::-1])


def _new_state(shape: Any, values: str, keys: str) -> _Output:
    inputs = values, keys, "cu_seqlens", "state"
    return _Output("state_out", shape, inputs, dtype="float32", wanted_if="return_state")


_LIKE_X, _LIKE_V = _Output("out", keeps_memory_order=True), _Output("out", shape_from=("v",), dtype_from="v")
_SELECTIVE = _Operation(
    "selective_scan",
    [_LIKE_X, _new_state(_selective_state, "x", "B")],
    autocast=("x", "B", "C", "gate"),
    added={"resets": None},
)
_SELECTIVE_UPDATE = _Operation("selective_state_update", [_LIKE_X])
_DELTA = _Operation(
    "gated_delta_rule", [_LIKE_V, _new_state(_delta_state, "v", "k")], autocast=("q", "k", "v")
)
_DELTA_UPDATE = _Operation("gated_delta_update", [_LIKE_V])
_LIMIT_RULE = "must be (lowest, highest)"


def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    gate: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    resets: Array | None = None,
    cu_seqlens: Sequence[int] | Array | None = None,
    state: Array | None = None,
    has_state: Sequence[bool] | Array | None = None,
    slots: Sequence[int] | Array | None = None,
    state_out: Array | None = None,
    slots_out: Sequence[int] | Array | None = None,
    return_state: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """The core of Mamba and Mamba-2. For each head, with a state `S` of (P, N):

        d = clamp(softplus(dt + dt_bias), *dt_limit)    # each step only if asked for
        S = exp(d * A) * S + d * outer(x, B)
        y = (S @ C + D * x) * silu(gate)

    Args:
        x: (batch, L, H, P), or with `cu_seqlens` (tokens, H, P). `y` keeps its memory order.
        dt: (batch, L, H).
        A: (H,), as in Mamba-2; or (H, N), as in Mamba-1, whose channels are heads with P = 1.
        B: (batch, L, G, N), of `x`'s type. Head h takes group `h // (H // G)`.
        C: like `B`.
        D: (H,) or (H, P).
        gate: like `x`.
        dt_bias: (H,).
        resets: (batch, L), bool, if `A` is (H,). Where it is true, 0 takes the place of `exp(d * A)`.
        state: (rows, H, P, N), in float32 or `x`'s type. A new state is float32.
        batch_invariant: a sequence has the same bits in any batch, and when it is cut at multiples of 32.

    `cu_seqlens`, `has_state`, `slots`, `state_out`, `slots_out`, `return_state` and `out` are as in
    `causal_conv1d`.

    Examples:
        >>> y, state = sk.selective_scan(x, dt, A, B, C, D, dt_softplus=True, return_state=True)
    """
    dt_min, dt_max = _option_pair("selective_scan", "dt_limit", dt_limit, _LIMIT_RULE)
    arguments = {
        "x": x,
        "dt": dt,
        "A": A,
        "B": B,
        "C": C,
        "D": D,
        "gate": gate,
        "dt_bias": dt_bias,
        "dt_softplus": dt_softplus,
        "dt_limit[0]": dt_min,
        "dt_limit[1]": dt_max,
        "resets": resets,
        "cu_seqlens": cu_seqlens,
        "state": state,
        "has_state": has_state,
        "slots": slots,
        "state_out": state_out,
        "slots_out": slots_out,
        "return_state": return_state,
        "batch_invariant": batch_invariant,
        "out": out,
        "copies_other_rows": state_out is None and (slots is not None or slots_out is not None),
    }
    results = _run(_SELECTIVE, arguments)
    return (results["out"], results["state_out"]) if return_state else results["out"]


def selective_state_update(
    x: Array,
    state: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    gate: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    slots: Sequence[int] | Array | None = None,
    slots_out: Sequence[int] | Sequence[Sequence[int]] | Array | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """Continue `selective_scan` by one step or a few, and advance `state` in place.

    The arrays have no length axis, or a few steps on it, and `out` may be `x`. `slots_out` may be
    (batch, steps): the state after each step then goes to its own row, or nowhere for a negative one.
    `return_state` returns `(y, state)`; JAX, whose arrays are immutable, requires it.

    Examples:
        >>> y = sk.selective_state_update(x, state, dt, A, B, C, D, dt_softplus=True)
    """
    dt_min, dt_max = _option_pair("selective_state_update", "dt_limit", dt_limit, _LIMIT_RULE)
    arguments = {
        "x": x,
        "state": state,
        "dt": dt,
        "A": A,
        "B": B,
        "C": C,
        "D": D,
        "gate": gate,
        "dt_bias": dt_bias,
        "dt_softplus": dt_softplus,
        "dt_limit[0]": dt_min,
        "dt_limit[1]": dt_max,
        "slots": slots,
        "slots_out": slots_out,
        "out": out,
    }
    return _update_results("selective_state_update", _run(_SELECTIVE_UPDATE, arguments), state, return_state)


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: Sequence[int] | Array | None = None,
    state: Array | None = None,
    has_state: Sequence[bool] | Array | None = None,
    slots: Sequence[int] | Array | None = None,
    state_out: Array | None = None,
    slots_out: Sequence[int] | Array | None = None,
    return_state: bool = False,
    batch_invariant: bool = False,
    out: Array | None = None,
) -> Any:
    """The core of Gated DeltaNet. For each value head, with a state `S` of (K, V):

        S = exp(g) * S
        S = S + outer(k, beta * (v - k @ S))
        y = scale * q @ S

    Args:
        q: (batch, L, Hk, K), or with `cu_seqlens` (tokens, Hk, K). Head h takes `h // (H // Hk)`.
        k: like `q`.
        v: (batch, L, H, V), of `q`'s type.
        g: (batch, L, H), or None for no decay. -inf forgets everything.
        beta: (batch, L, H), usually from 0 to 2.
        scale: by default `K ** -0.5`.
        l2_norm: first multiply `q` and `k` by `rsqrt(sum of squares + 1e-6)`.
        state: (rows, H, K, V), in float32 or `q`'s type. A new state is float32.

    The other arguments are as in `selective_scan`.

    Examples:
        >>> y, state = sk.gated_delta_rule(q, k, v, g, beta, l2_norm=True, return_state=True)
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "scale": scale,
        "l2_norm": l2_norm,
        "cu_seqlens": cu_seqlens,
        "state": state,
        "has_state": has_state,
        "slots": slots,
        "state_out": state_out,
        "slots_out": slots_out,
        "return_state": return_state,
        "batch_invariant": batch_invariant,
        "out": out,
        "copies_other_rows": state_out is None and (slots is not None or slots_out is not None),
    }
    results = _run(_DELTA, arguments)
    return (results["out"], results["state_out"]) if return_state else results["out"]


def gated_delta_update(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array,
    state: Array,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    slots: Sequence[int] | Array | None = None,
    slots_out: Sequence[int] | Sequence[Sequence[int]] | Array | None = None,
    return_state: bool = False,
    out: Array | None = None,
) -> Any:
    """Continue `gated_delta_rule` by one step or a few, as `selective_state_update` does. `out` may be `v`.

    Examples:
        >>> y = sk.gated_delta_update(q, k, v, g, beta, state, l2_norm=True)
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "state": state,
        "scale": scale,
        "l2_norm": l2_norm,
        "slots": slots,
        "slots_out": slots_out,
        "out": out,
    }
    return _update_results("gated_delta_update", _run(_DELTA_UPDATE, arguments), state, return_state)
