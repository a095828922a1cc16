"""Fused attention."""

from collections.abc import Sequence
from numbers import Integral as _Integral
from typing import Any

from surekern._frameworks import run as _run
from surekern._operation import Arguments as _Arguments
from surekern._operation import Array, Integers, Reals
from surekern._operation import Operation as _Operation
from surekern._operation import Output as _Output
from surekern._operation import Placeholder as _Placeholder
from surekern._operation import option_pair as _pair

__all__ = ["append_kv", "attention", "merge_attention", "paged_attention", "varlen_attention"]


def _describe(name: str, values: str, autocast: tuple[str, ...], learned: tuple[str, ...] = ()) -> _Operation:
    """The gradients of `learned` inputs take a pass each, so they are found only if needed."""
    out = _Output("out", lambda q, v: (*q[:-1], *(v or q)[-1:]), ("q", values))
    lse = _Output("lse", lambda q: q[:-1], ("q",), dtype="float32", wanted_if="return_lse")
    gradients = [_Output(f"grad_{each}", like=each, wanted_if=f"needs_grad_{each}") for each in learned]
    return _Operation(name, [out, lse], gradients=gradients, autocast=autocast)


_ATTENTION = _describe("attention", "v", autocast=("q", "k", "v"), learned=("sinks", "mask"))
_VARLEN_ATTENTION = _describe("varlen_attention", "v", autocast=("q", "k", "v"), learned=("sinks",))
_PAGED_ATTENTION = _describe("paged_attention", "v_cache", autocast=("q",))  # a cache is never copied
_APPEND_KV = _Operation("append_kv")
_MERGE_ATTENTION = _Operation(
    "merge_attention",
    [_Output("out"), _Output("lse", lambda out: out[:-1], ("out_a",), dtype="float32")],
    by_rows=("out_a", "lse_a", "out_b", "lse_b"),
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    q_lens: Sequence[int] | Array | None = None,
    kv_lens: Sequence[int] | Array | None = None,
    kv_starts: Sequence[int] | Array | None = None,
    q_offset: Integers | None = None,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Sequence[float] | Array | None = None,
    sinks: Sequence[float] | Array | None = None,
    dropout: float = 0.0,
    seed: Integers | None = None,
    step: Integers = 0,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v` for each head. A query with no key gives 0.

    Args:
        q: (batch, Lq, H, D), with D from 1 to 576. Strided views are not copied.
        k: (batch, Lk, Hk, D), where Hk divides H.
        v: (batch, Lk, Hk, Dv), with Dv from 1 to 576.
        q_lens: each sequence's number of queries in a right-padded batch. Later rows give 0.
        kv_lens: where each sequence's keys end. Later keys and values may hold anything.
        kv_starts: where they begin, in a left-padded batch. Earlier ones may hold anything.
        q_offset: query i stands at key position `p = i + q_offset`. A number or one a sequence; by default
            `kv_len - q_len`, so that the last query meets the last key. 0 is SDPA's alignment.
        mask: boolean (True attends) or additive, broadcasting to (batch, H, Lq, Lk).
        causal: a query sees no key after its own position.
        scale: by default `D ** -0.5`.
        window: `(left, right)` allows the keys from `p - left` to `p + right`. None or a negative number is
            unbounded. A model's sliding window of n keys is `(n - 1, 0)`.
        softcap: a scaled score s becomes `softcap * tanh(s / softcap)`. None or 0 is off.
        alibi_slopes: (H,) or (batch, H). The score of key j then loses its slope times `abs(p - j)`.
        sinks: (H,). One more logit in each denominator.
        dropout: the probability that a weight is zeroed. The others are scaled up; the lse stays as it is.
        seed: chooses dropout's pattern, with `step`. Each is a number, or one a sequence. None takes a seed
            from the framework's generator.
        step: another value gives another pattern.
        batch_invariant: a query's bits depend only on itself, its position and the keys that it sees, however
            the sequence is batched or chunked. It may be slower.
        return_lse: return `(out, lse)`, with the natural log of each denominator: float32, (batch, Lq, H).
        out: receives the result; a pair with `return_lse`.

    Examples:
        >>> o = sk.attention(q, k, v, causal=True)
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "kv_starts": kv_starts,
        "q_offset": q_offset,
        "mask": mask,
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": _or_fresh(seed, dropout),
        "step": step,
        "batch_invariant": batch_invariant,
        "return_lse": return_lse,
    }
    return _attend(_ATTENTION, arguments, window, out)


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Sequence[int] | Array,
    cu_seqlens_k: Sequence[int] | Array | None = None,
    *,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Sequence[float] | Array | None = None,
    sinks: Sequence[float] | Array | None = None,
    dropout: float = 0.0,
    seed: Integers | None = None,
    step: Integers = 0,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`attention` for sequences packed end to end, with the same options.

    A sequence's last query stands at its last key. Tokens past the last offset give 0.

    Args:
        q: (tokens, H, D).
        k: (key tokens, Hk, D).
        v: (key tokens, Hk, Dv).
        cu_seqlens_q: sequences + 1 offsets into q, rising from 0. Sequences may be empty.
        cu_seqlens_k: as many into k and v. By default `cu_seqlens_q`.
        max_seqlen_q: the longest sequence's queries, as a hint for speed. A wrong one does no harm.

    Examples:
        >>> o = sk.varlen_attention(q, k, v, [0, 300, 512, 2048], causal=True)
    """
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": _or_fresh(seed, dropout),
        "step": step,
        "batch_invariant": batch_invariant,
        "return_lse": return_lse,
    }
    return _attend(_VARLEN_ATTENTION, arguments, window, out)


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Sequence[Sequence[int]] | Array,
    kv_lens: Sequence[int] | Array,
    *,
    cu_seqlens_q: Sequence[int] | Array | None = None,
    max_seqlen_q: int | None = None,
    mask: Array | None = None,
    k_scale: Reals | None = None,
    v_scale: Reals | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Sequence[float] | Array | None = None,
    sinks: Sequence[float] | Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`attention` over a paged cache, causal by default and without dropout. It needs no planning.

    Args:
        q: (batch, Lq, H, D), or with `cu_seqlens_q` (tokens, H, D). A sequence's last query stands at its
            last key.
        k_cache: (pages, page size, Hk, D), with any page size and strides, of q's type or float8 e4m3.
        v_cache: the same with Dv. For latent attention it is a view, such as `k_cache[..., :512]`.
        page_table: (batch, max pages). Entries that hold no visible key are ignored.
        kv_lens: each sequence's keys, the queries' own included. 0 is padding, which gives 0.
        cu_seqlens_q: batch + 1 offsets into q, so that one call serves decoding and prefill together.
        max_seqlen_q: as in `varlen_attention`.
        mask: boolean, for a tree of drafts. It hides more of a sequence's last Lq keys from its queries, and
            is (batch, Lq, Lq), or with `cu_seqlens_q` (tokens, the most queries of a sequence).
        k_scale: a float8 cache's values are what is stored times this: a number, or (Hk,) float32.
        v_scale: the same for `v_cache`.

    Examples:
        >>> o = sk.paged_attention(q, k_cache, v_cache, page_table, kv_lens)
    """
    arguments = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": max_seqlen_q,
        "mask": mask,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "causal": causal,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "batch_invariant": batch_invariant,
        "return_lse": return_lse,
    }
    return _attend(_PAGED_ATTENTION, arguments, window, out)


def append_kv(
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    page_table: Sequence[Sequence[int]] | Array,
    kv_lens: Sequence[int] | Array,
    *,
    cu_seqlens: Sequence[int] | Array | None = None,
    k_scale: Reals | None = None,
    v_scale: Reals | None = None,
) -> tuple[Array, Array | None]:
    """Store each sequence's new keys and values at its end, in place, and return `(k_cache, v_cache)`.

    `k` and `v` are (batch, L, Hk, D or Dv), or with `cu_seqlens` (tokens, Hk, D or Dv). The other arguments
    are as in `paged_attention`: `kv_lens` counts the new tokens too, and 0 stores nothing. Into a float8
    cache goes each value over its scale, saturating. For a latent cache, whose values are part of its keys,
    `v` and `v_cache` are None. JAX's caches are returned as new arrays.

    Examples:
        >>> k_cache, v_cache = sk.append_kv(k, v, k_cache, v_cache, page_table, kv_lens)
    """
    arguments = {
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "cu_seqlens": cu_seqlens,
        "k_scale": k_scale,
        "v_scale": v_scale,
    }
    results = _run(_APPEND_KV, arguments)
    return results["k_cache"], results["v_cache"]


def merge_attention(
    out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Join the results of the same queries over two disjoint sets of keys, and return `(out, lse)`.

    Sinks must have gone into one part only. A part whose lse is -inf adds nothing, whatever it holds.

    Args:
        out_a: (..., Dv), as `attention` returns it.
        lse_a: (...), float32.
        out: a pair that receives the results. It may be `(out_a, lse_a)`.

    Examples:
        >>> o, lse = sk.merge_attention(*over_prefix, *over_suffix)
    """
    arguments = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    arguments["out"], arguments["lse"] = _pair("merge_attention", "out", out, "it must be (out, lse)")
    results = _run(_MERGE_ATTENTION, arguments)
    return results["out"], results["lse"]


def _or_fresh(seed: Integers | None, dropout: Any) -> Any:
    """Without dropout, the framework's generator is left alone."""
    is_off = dropout is None or (isinstance(dropout, (int, float)) and dropout == 0)
    return _Placeholder.FRESH_SEED if seed is None and not is_off else seed


def _attend(operation: _Operation, arguments: _Arguments, window: Any, out: Any) -> Any:
    return_lse = arguments["return_lse"]
    outs = (
        _pair(operation.name, "out", out, "with return_lse it must be (out, lse)")
        if return_lse
        else (out, None)
    )
    arguments["out"], arguments["lse"] = outs
    arguments["window[0]"], arguments["window[1]"] = _sides(operation.name, window)
    results = _run(operation, arguments)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _sides(function: str, window: Any) -> tuple[Any, Any]:
    if window is None:
        return None, None
    if isinstance(window, (tuple, list)) and len(window) == 2:
        return window[0], window[1]
    keys, left = (window, int(window) - 1) if isinstance(window, _Integral) else ("n", "n - 1")
    raise TypeError(
        f"{function}: window is {window!r}, but must be a pair (left, right); "
        f"for a sliding window of {keys} keys, write ({left}, 0)"
    )
