"""flash-attn's attention on a cache. One without a table is paged too: each of its rows is a page."""

from typing import Any

import torch
from torch import Tensor

import surekern
from surekern.compat._calls import check_shape, without_backward
from surekern.compat.flash_attn._options import heads_first, scoring

_NAME = "flash_attn_with_kvcache"


@without_backward
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`surekern.rope`, `append_kv` and `paged_attention` in turn. Pages may have any size."""
    check_shape(_NAME, "q", q, "batch", "length", "heads", "size")
    check_shape(_NAME, "k_cache", k_cache, "rows", "length", "heads", "size")
    check_shape(_NAME, "v_cache", v_cache, *k_cache.shape[:3], "size")
    by_sequence = {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad}
    for name, values in (by_sequence | {"cache_seqlens": cache_seqlens}).items():
        if isinstance(values, Tensor):
            check_shape(_NAME, name, values, len(q))
        if block_table is not None and by_sequence.get(name) is not None:
            raise ValueError(f"{_NAME}: {name} is for a cache without pages, but there is a block_table")
    _check_together(k=k, v=v)
    _check_together(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    if k is None and rotary_cos is not None:
        raise ValueError(f"{_NAME}: rotary_cos is given, but it needs new keys k")
    if k is not None and cache_seqlens is None:
        raise ValueError(f"{_NAME}: k is given, but there is no cache_seqlens to say where it goes")

    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_softmax_lse
    table = _one_page_each(q, cache_batch_idx) if block_table is None else block_table
    lengths = k_cache.shape[1] * table.shape[-1] if cache_seqlens is None else cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = q.new_full((len(q),), lengths, dtype=torch.int32)

    if k is not None:
        check_shape(_NAME, "k", k, len(q), "length", *k_cache.shape[2:])
        _check_before_writing(q, k_cache, alibi_slopes)
        if rotary_cos is not None:
            queries_advance = causal or options["window"] is not None
            q, k = _turned(q, k, rotary_cos, rotary_sin, lengths, rotary_interleaved, queries_advance)
        lengths = lengths + k.shape[1]
        surekern.append_kv(k, v, k_cache, v_cache, table, lengths)
    if cache_leftpad is None:
        results = surekern.paged_attention(q, k_cache, v_cache, table, lengths, **options)
    else:
        results = _attend_past_padding(q, k_cache, v_cache, cache_batch_idx, cache_leftpad, lengths, options)
    return (results[0], heads_first(results[1])) if return_softmax_lse else results


def _check_together(**pair: Tensor | None) -> None:
    if len({array is None for array in pair.values()}) > 1:
        raise ValueError(f"{_NAME}: {' and '.join(pair)} must be given together")


def _check_before_writing(q: Tensor, k_cache: Tensor, alibi_slopes: Tensor | None) -> None:
    """What only the attention would refuse, which comes after the cache has changed."""
    batch, _, heads, size = q.shape
    if size != k_cache.shape[3] or heads % max(k_cache.shape[2], 1):
        raise ValueError(
            f"{_NAME}: q has shape {tuple(q.shape)}, which does not fit k_cache's {tuple(k_cache.shape)}"
        )
    if q.dtype != k_cache.dtype:
        raise TypeError(f"{_NAME}: q is {q.dtype}, but k_cache is {k_cache.dtype}")
    for name, array in {"q": q, "alibi_slopes": alibi_slopes}.items():
        if array is not None and array.device != k_cache.device:
            raise ValueError(f"{_NAME}: {name} is on {array.device}, but k_cache is on {k_cache.device}")
    if alibi_slopes is not None:
        check_shape(_NAME, "alibi_slopes", alibi_slopes, *[batch] * (alibi_slopes.ndim > 1), heads)


def _one_page_each(q: Tensor, rows: Tensor | None) -> Tensor:
    return (torch.arange(len(q), dtype=torch.int32, device=q.device) if rows is None else rows)[:, None]


def _turned(
    q: Tensor, k: Tensor, cos: Any, sin: Any, first: Tensor, interleaved: bool, queries_advance: bool
) -> tuple[Any, Any]:
    """Where queries do not advance, all stand at the first new key's position."""

    def turn(x: Tensor, other: Tensor | None, advances: bool) -> tuple[Any, Any]:
        positions = first[:, None]
        if advances and x.shape[1] > 1:
            positions = positions + torch.arange(x.shape[1], device=x.device)
        return surekern.rope(x, other, cos, sin, positions=positions, interleaved=interleaved)

    if q.shape[1] == k.shape[1] and (queries_advance or q.shape[1] == 1):
        return turn(q, k, True)
    return turn(q, None, queries_advance)[0], turn(k, None, True)[0]


def _attend_past_padding(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    rows: Tensor | None,
    starts: Tensor,
    ends: Tensor,
    options: dict[str, Any],
) -> Any:
    batch, capacity = len(q), k_cache.shape[1]
    if rows is None:
        # With as many queries as the cache has room, `attention` wants to be told that all are real.
        q_lens = torch.full_like(ends, capacity) if q.shape[1] == capacity else None
        caches = k_cache[:batch], v_cache[:batch]
        return surekern.attention(q, *caches, q_lens=q_lens, kv_starts=starts, kv_lens=ends, **options)
    # A paged sequence starts with its first page, so each token becomes a page.
    table = (rows * capacity + starts)[:, None] + torch.arange(capacity, dtype=torch.int32, device=q.device)
    k_pages, v_pages = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
    # A length out of range must not reach into the next row.
    lengths = torch.where((starts >= 0) & (ends <= capacity), ends - starts, -1)
    return surekern.paged_attention(q, k_pages, v_pages, table, lengths, **options)
