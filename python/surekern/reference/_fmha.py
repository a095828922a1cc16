from typing import Any

import numpy as np

from surekern.reference._types import doubles


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    q_lens: Any = None,
    kv_lens: Any = None,
    q_offset: Any = None,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    q, k, v = doubles(q), doubles(k), doubles(v)
    (batch, q_length, heads, head_size), (_, k_length, kv_heads, _) = q.shape, k.shape
    q_lens = np.broadcast_to(q_length if q_lens is None else q_lens, batch)
    kv_lens = np.broadcast_to(k_length if kv_lens is None else kv_lens, batch)
    offsets = np.broadcast_to(kv_lens - q_lens if q_offset is None else q_offset, batch)
    mask = np.asarray(True if mask is None else mask)
    added = np.where(mask, 0, -np.inf) if mask.dtype == bool else doubles(mask)
    added = np.broadcast_to(added, (batch, heads, q_length, k_length))
    scale = head_size**-0.5 if scale is None else scale

    out, lse = np.zeros((*q.shape[:-1], v.shape[-1])), np.full(q.shape[:-1], -np.inf)
    for b, h in np.ndindex(batch, heads):
        queries, keys, shared = q_lens[b], kv_lens[b], h // (heads // kv_heads)
        if causal:  # no query sees the keys after the last one's position
            keys = min(max(int(offsets[b]) + int(queries), 0), keys)
        scores = scale * q[b, :queries, h] @ k[b, :keys, shared].T + added[b, h, :queries, :keys]
        if causal:
            scores[np.arange(keys) - np.arange(queries)[:, None] > offsets[b]] = -np.inf

        highest = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        has_keys = highest != -np.inf
        weights = np.exp(scores - np.where(has_keys, highest, 0))
        total = np.where(has_keys, weights.sum(axis=-1, keepdims=True), 1)
        out[b, :queries, h] = weights @ v[b, :keys, shared] / total
        lse[b, :queries, h] = (highest + np.log(total))[:, 0]
    return (out, lse) if return_lse else out
