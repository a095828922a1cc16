"""Fused attention."""

from collections.abc import Sequence
from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Array, Integers
from surekern._operation import Kind as _Kind
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output

__all__ = ["attention"]

_ATTENTION = _Operation(
    "attention",
    {
        "q": _Kind.ARRAY,
        "k": _Kind.ARRAY,
        "v": _Kind.ARRAY,
        "q_lens": _Kind.INTEGERS,
        "kv_lens": _Kind.INTEGERS,
        "q_offset": _Kind.INTEGERS,
        "mask": _Kind.ARRAY,
        "causal": _Kind.FLAG,
        "scale": _Kind.REAL,
        "return_lse": _Kind.FLAG,
    },
    [
        _Output("out", lambda q, v: (*q[:-1], *(v or q)[-1:]), ("q", "v")),
        _Output("lse", lambda q: q[:-1], ("q",), dtype="float32", wanted_if="return_lse"),
    ],
    autocast=("q", "k", "v"),
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    q_lens: Sequence[int] | Array | None = None,
    kv_lens: Sequence[int] | Array | None = None,
    q_offset: Integers | None = None,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v` for each head. A query with no key gives 0.

    Args:
        q: (batch, Lq, H, D), with D from 1 to 512. Strided views are not copied.
        k: (batch, Lk, Hk, D), where Hk divides H.
        v: (batch, Lk, Hk, Dv), with Dv from 1 to 512.
        q_lens: each sequence's number of queries in a right-padded batch. Later rows give 0.
        kv_lens: each sequence's number of keys. Later keys and values may hold anything.
        q_offset: query i stands at key position `i + q_offset`. A number or one a sequence; by default
            `kv_len - q_len`, so that the last query meets the last key. 0 is SDPA's alignment.
        mask: boolean (True attends) or additive, broadcasting to (batch, H, Lq, Lk).
        causal: a query sees no key after its own position.
        scale: by default `D ** -0.5`.
        return_lse: return `(out, lse)`, with the natural log of each denominator: float32, (batch, Lq, H).
        out: receives the result; a pair with `return_lse`.

    >>> o = sk.attention(q, k, v, causal=True)
    """
    if not return_lse:
        outs = (out, None)
    elif out is None:
        outs = (None, None)
    elif isinstance(out, (tuple, list)) and len(out) == 2:
        outs = (out[0], out[1])
    else:
        raise TypeError("attention: out is not a pair, but with return_lse it must be (out, lse)")
    o, lse = _run(_ATTENTION, (q, k, v, q_lens, kv_lens, q_offset, mask, causal, scale, return_lse), outs)
    return (o, lse) if return_lse else o
