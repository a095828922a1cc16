"""PyTorch's attention function, on `surekern.attention`."""

import math

import torch
from torch.nn.attention.bias import CausalBias as _CausalBias
from torch.nn.attention.bias import CausalVariant as _CausalVariant

from surekern._frameworks.torch_tensors import check_tensor as _check_tensor
from surekern.fmha import attention as _attention

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its arguments, layout and causal alignment.

    The axes before the last two broadcast. Nothing is copied, except where several batch axes cannot be
    viewed as one, or where `key` and `value` have different numbers of heads and neither has one.

    Args:
        query: (..., H, L, D), in float16, bfloat16 or float32, with D up to 576.
        key: (..., Hk, S, D).
        value: (..., Hk, S, Dv), with Dv up to 576.
        attn_mask: boolean (True attends) or additive, broadcasting to (..., H, L, S). An additive one has a
            gradient. `causal_upper_left` and `causal_lower_right` of `torch.nn.attention.bias` are served
            without building a mask.
        dropout_p: the probability that a weight is zeroed, whenever it is not 0. The pattern follows
            `torch.manual_seed`, but is not the one that PyTorch would draw.
        is_causal: query i sees keys 0 to i, whatever L and S are. A mask may hide more.
        scale: by default `D ** -0.5`.
        enable_gqa: lets Hk be any divisor of H. Query head h then takes key head `h // (H // Hk)`.

    Returns:
        (..., H, L, Dv). A query that sees no key gives 0. In memory L comes before H, so
        `out.transpose(-3, -2)` is contiguous.

    Examples:
        >>> o = sk.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_tensor(f"{_NAME}: {name}", tensor)
        if tensor.ndim < 2:
            raise ValueError(
                f"{_NAME}: {name} has shape {tuple(tensor.shape)}, but must be (..., length, size)"
            )
    lengths = query.shape[-2], key.shape[-2]
    is_top_left = is_causal
    if isinstance(attn_mask, _CausalBias):
        is_top_left, is_causal, attn_mask = _is_top_left(attn_mask, is_causal, lengths), True, None
    elif attn_mask is not None:
        _check_tensor(f"{_NAME}: attn_mask", attn_mask)

    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = _with_heads_matched(_padded(query, rank), _padded(key, rank), _padded(value, rank), enable_gqa)
    batch = _batch_shape(q, k, v)
    out: torch.Tensor = _attention(
        _with_one_batch_axis(q, batch).transpose(1, 2),
        _with_one_batch_axis(k, batch).transpose(1, 2),
        _with_one_batch_axis(v, batch).transpose(1, 2),
        # The default, where it says the same, has the quickest kernels.
        q_offset=0 if is_top_left and lengths[0] != lengths[1] else None,
        mask=None if attn_mask is None else _as_mask(attn_mask, (*batch, q.shape[-3], *lengths), rank),
        causal=is_causal,
        scale=scale,
        dropout=dropout_p,
    ).transpose(1, 2)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def _is_top_left(bias: _CausalBias, is_causal: bool, lengths: tuple[int, int]) -> bool:
    if is_causal:
        raise ValueError(f"{_NAME}: attn_mask is a causal bias, so is_causal must be False")
    if bias.variant == _CausalVariant.UPPER_LEFT:
        return True
    if (made_for := (bias.seq_len_q, bias.seq_len_kv)) != lengths:
        raise ValueError(
            f"{_NAME}: attn_mask is a causal bias for the lengths {made_for}, but they are {lengths}"
        )
    return False


def _padded(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """With leading axes of 1, up to `rank` axes and at least four."""
    missing = max(rank, 4) - tensor.ndim
    return tensor[(None,) * missing] if missing else tensor


def _with_heads_matched(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, enable_gqa: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """So that k and v have equally many, which divide q's."""
    heads, of_k, of_v = q.shape[-3], k.shape[-3], v.shape[-3]
    if heads == of_k == of_v:
        return q, k, v
    if heads == 1 and not enable_gqa:
        heads = of_v if of_k == 1 else of_k
    for name, count in (("key", of_k), ("value", of_v)):
        if count != heads and count != 1 and not (enable_gqa and count and heads % count == 0):
            rule = "divide the query's" if enable_gqa else "be 1 or, without enable_gqa=True,"
            raise ValueError(f"{_NAME}: {name} has {count} heads, but that must {rule} {heads}")
    shared = of_k if of_k == of_v else math.lcm(int(of_k), int(of_v))
    return _repeated(q, heads), _repeated(k, shared), _repeated(v, shared)


def _repeated(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    *batch, own, length, size = tensor.shape
    if own == heads:
        return tensor
    return tensor.unsqueeze(-3).expand(*batch, own, heads // own, length, size).flatten(-4, -3)


def _batch_shape(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[int, ...]:
    shapes = q.shape[:-3], k.shape[:-3], v.shape[:-3]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    batch = tuple(a if a != 1 else b if b != 1 else c for a, b, c in zip(*shapes, strict=True))
    if not all(_broadcasts(shape, batch) for shape in shapes):
        given = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"{_NAME}: query, key and value have the batch axes {given}, which do not broadcast")
    return batch


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return all(size == 1 or size == full for size, full in zip(shape[::-1], target[::-1], strict=False))


def _with_one_batch_axis(tensor: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape[:-3] != batch:
        tensor = tensor.expand(*batch, -1, -1, -1)
    return tensor if len(batch) == 1 else tensor.flatten(0, -4)


def _as_mask(mask: torch.Tensor, scores: tuple[int, ...], rank: int) -> torch.Tensor:
    if mask.ndim > rank or not _broadcasts(mask.shape, scores):
        raise ValueError(
            f"{_NAME}: attn_mask has shape {tuple(mask.shape)}, but must broadcast to {scores[-rank:]}"
        )
    if rank <= 4:
        return mask
    mask = _padded(mask, rank)
    is_shared = all(size == 1 for size in mask.shape[:-3])
    return _with_one_batch_axis(mask, mask.shape[:-3] if is_shared else scores[:-3])
