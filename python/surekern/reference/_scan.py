from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from surekern.reference._numbers import Doubles, doubles, silu

Step = Callable[[Doubles, Any], tuple[Doubles, Doubles]]
"""From the heads' states and a token's index to their new states and outputs."""


def selective_scan(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    *,
    gate: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    resets: Any = None,
    cu_seqlens: Any = None,
    state: Any = None,
    has_state: Any = None,
    slots: Any = None,
    slots_out: Any = None,
    return_state: bool = False,
    batch_invariant: bool = False,
) -> Any:
    x, d = doubles(x), doubles(dt) + (0 if dt_bias is None else doubles(dt_bias))
    heads = x.shape[-2]
    d = np.logaddexp(0, d) if dt_softplus else d
    d = d if dt_limit is None else np.clip(d, *dt_limit)
    A, B, C = _by_head(A)[:, None], _for_each_head(B, heads), _for_each_head(C, heads)
    gates = None if gate is None else silu(doubles(gate))

    def step(S: Doubles, t: Any) -> tuple[Doubles, Doubles]:
        decay = 0 if resets is not None and resets[t] else np.exp(d[t][:, None, None] * A)
        S = decay * S + (d[t][:, None] * x[t])[:, :, None] * B[t][:, None]
        y = (S @ C[t][:, :, None])[..., 0] + (0 if D is None else _by_head(D) * x[t])
        return S, y if gates is None else y * gates[t]

    shape = heads, x.shape[-1], B.shape[-1]
    return _scan(step, x, shape, cu_seqlens, state, has_state, slots, slots_out, return_state)


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    cu_seqlens: Any = None,
    state: Any = None,
    has_state: Any = None,
    slots: Any = None,
    slots_out: Any = None,
    return_state: bool = False,
    batch_invariant: bool = False,
) -> Any:
    v, beta = doubles(v), doubles(beta)
    heads = v.shape[-2]
    q, k = _for_each_head(q, heads), _for_each_head(k, heads)
    if l2_norm:
        q, k = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    decay = np.ones_like(beta) if g is None else np.exp(doubles(g))

    def step(S: Doubles, t: Any) -> tuple[Doubles, Doubles]:
        S = decay[t][:, None, None] * S
        S = S + k[t][:, :, None] * beta[t][:, None, None] * (v[t][:, None] - k[t][:, None] @ S)
        return S, (q[t][:, None] @ S)[:, 0]

    shape = heads, k.shape[-1], v.shape[-1]
    return _scan(step, v, shape, cu_seqlens, state, has_state, slots, slots_out, return_state)


def selective_state_update(
    x: Any,
    state: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any = None,
    *,
    gate: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    slots: Any = None,
    slots_out: Any = None,
    return_state: bool = False,
) -> Any:
    """Advances `state`, a NumPy array, in place."""

    def scan(x: Any, dt: Any, B: Any, C: Any, gate: Any, **states: Any) -> Any:
        options: dict[str, Any] = {"dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit}
        return selective_scan(x, dt, A, B, C, D, gate=gate, **options, **states)

    y = _update(scan, {"x": x, "dt": dt, "B": B, "C": C, "gate": gate}, state, slots, slots_out)
    return (y, state) if return_state else y


def gated_delta_update(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    *,
    scale: float | None = None,
    l2_norm: bool = False,
    slots: Any = None,
    slots_out: Any = None,
    return_state: bool = False,
) -> Any:
    """Advances `state`, a NumPy array, in place."""
    scan = partial(gated_delta_rule, scale=scale, l2_norm=l2_norm)
    y = _update(scan, {"v": v, "q": q, "k": k, "g": g, "beta": beta}, state, slots, slots_out)
    return (y, state) if return_state else y


def _by_head(values: Any) -> Doubles:
    return doubles(values)[:, None] if np.ndim(values) == 1 else doubles(values)


def _for_each_head(grouped: Any, heads: int) -> Doubles:
    return np.repeat(doubles(grouped), heads // np.shape(grouped)[-2], axis=-2)


def _scan(
    step: Step,
    values: Doubles,
    shape: tuple[int, ...],
    cu_seqlens: Any,
    state: Any,
    has_state: Any,
    slots: Any,
    slots_out: Any,
    return_state: bool,
) -> Any:
    y = np.zeros_like(values)
    sequences: list[list[Any]]
    if cu_seqlens is None:
        sequences = [[(index, t) for t in range(values.shape[1])] for index in range(len(values))]
    else:
        sequences = [list(range(start, end)) for start, end in pairwise(cu_seqlens)]
    states = np.zeros((len(sequences), *shape)) if state is None else doubles(state)
    new_states = states.copy()

    for i, tokens in enumerate(sequences):
        row = i if slots is None else slots[i]
        row_out = row if slots_out is None else slots_out[i]
        if row < 0 or row_out < 0:
            continue
        S = states[row] if state is not None and (has_state is None or has_state[i]) else np.zeros(shape)
        for t in tokens:
            S, y[t] = step(S, t)
        if return_state:
            new_states[row_out] = S
    return (y, new_states) if return_state else y


def _update(scan: Callable[..., Any], arrays: dict[str, Any], state: Any, slots: Any, slots_out: Any) -> Any:
    """`arrays` are those with tokens, the values first."""
    shape, old = np.shape(next(iter(arrays.values()))), doubles(state)
    steps = shape[1] if len(shape) == 4 else 1

    def until(end: int) -> dict[str, Any]:
        tokens = np.s_[:, :end] if len(shape) == 4 else np.s_[:, None]
        return {name: None if each is None else np.asarray(each)[tokens] for name, each in arrays.items()}

    if np.ndim(slots_out) < 2:
        y, state[...] = scan(**until(steps), state=old, slots=slots, slots_out=slots_out, return_state=True)
        return y.reshape(shape)
    rows_read = np.arange(shape[0]) if slots is None else np.asarray(slots)
    for step, rows in enumerate(np.asarray(slots_out).T):
        _, new = scan(**until(step + 1), state=old, slots=rows_read, slots_out=rows, return_state=True)
        written = rows[(rows >= 0) & (rows_read >= 0)]
        state[written] = new[written]
    return scan(**until(steps), state=old, slots=rows_read).reshape(shape)
