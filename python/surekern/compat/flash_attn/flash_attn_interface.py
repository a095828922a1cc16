"""flash-attn's attention functions."""

from typing import Any

from torch import Tensor

import surekern
from surekern.compat import _calls
from surekern.compat.flash_attn import _options
from surekern.compat.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


@_calls.in_given_types
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`surekern.attention`. Its gradients always repeat, whatever `deterministic` says."""
    _check_probabilities("flash_attn_func", dropout_p, return_attn_probs)
    options = _options.scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _returned(surekern.attention(q, k, v, dropout=dropout_p, return_lse=return_attn_probs, **options))


@_calls.in_given_types
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`surekern.varlen_attention`, or with a `block_table`, `paged_attention`."""
    _check_probabilities("flash_attn_varlen_func", dropout_p, return_attn_probs)
    options = _options.scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    # It is only a hint, which is not worth waiting for where callers pass a tensor.
    options["max_seqlen_q"] = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    options["return_lse"] = return_attn_probs
    if block_table is None:
        return _returned(
            surekern.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, dropout=dropout_p, **options)
        )
    if dropout_p:
        raise _calls.unserved(
            "flash_attn_varlen_func", "dropout_p with a block_table", "pages have no dropout"
        )
    lengths = cu_seqlens_k.diff()
    return _returned(
        surekern.paged_attention(q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, **options)
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the parts of `qkv`, which is (batch, length, 3, heads, size)."""
    _calls.check_shape("flash_attn_qkvpacked_func", "qkv", qkv, "batch", "length", 3, "heads", "size")
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `q` and the parts of `kv`, which is (batch, length, 2, heads, size)."""
    _calls.check_shape("flash_attn_kvpacked_func", "kv", kv, "batch", "length", 2, "heads", "size")
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on the parts of `qkv`, which is (tokens, 3, heads, size)."""
    _calls.check_shape("flash_attn_varlen_qkvpacked_func", "qkv", qkv, "tokens", 3, "heads", "size")
    q, k, v = qkv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `q` and the parts of `kv`, which is (tokens, 2, heads, size)."""
    _calls.check_shape("flash_attn_varlen_kvpacked_func", "kv", kv, "tokens", 2, "heads", "size")
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def _check_probabilities(function: str, dropout_p: float, return_attn_probs: bool) -> None:
    if return_attn_probs and dropout_p:
        raise _calls.unserved(function, "return_attn_probs with dropout_p", "no kernel stores the weights")


def _returned(results: Any) -> Any:
    """Without dropout, the original's probabilities are empty too."""
    if not isinstance(results, tuple):
        return results
    out, lse = results
    return out, _options.heads_first(lse), out.new_empty(0)
