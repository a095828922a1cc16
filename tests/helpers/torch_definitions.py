"""The functions that have gradients, in plain PyTorch. In float64 they are the reference for those, and in
any other type the yardstick for the error."""

from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from surekern.reference._dropout import streams


def _normalise(function, x, weight, bias, eps, weight_offset=0.0):
    weight = None if weight is None else (weight + weight_offset).to(x.dtype)
    y = function(x, x.shape[-1:], weight, eps=eps)
    return y if bias is None else y + bias.to(x.dtype)


def rms_norm(x, weight=None, bias=None, *, eps=1e-6, weight_offset=0.0):
    return _normalise(functional.rms_norm, x, weight, bias, eps, weight_offset)


def layer_norm(x, weight=None, bias=None, *, eps=1e-5, weight_offset=0.0):
    return _normalise(functional.layer_norm, x, weight, bias, eps, weight_offset)


def add_rms_norm(x, residual, *columns, **options):
    total = x + residual
    return rms_norm(total, *columns, **options).to(x.dtype), total


def add_layer_norm(x, residual, *columns, **options):
    total = x + residual
    return layer_norm(total, *columns, **options).to(x.dtype), total


def gated_rms_norm(x, gate, weight=None, *, eps=1e-6, norm_first=False, group_size=None):
    gate = functional.silu(gate)
    groups = (x if norm_first else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    y = rms_norm(groups, eps=eps).flatten(-2)
    y = y if weight is None else y * weight.to(x.dtype)
    return y * gate if norm_first else y


def gated_activation(gate, up, *, activation="silu"):
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def rope(q, k, cos, sin, *, positions=None, interleaved=False, q_weight=None, k_weight=None, **norm):
    cos, sin = (
        (table if positions is None else table[positions])[..., None, :].to(q.dtype) for table in (cos, sin)
    )
    pairs = cos.shape[-1]

    def turned(x, weight):
        x = x if weight is None else rms_norm(x, weight, **norm)
        axis = -1 if interleaved else -2
        a, b = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
        return torch.cat(
            [torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2), x[..., 2 * pairs :]], -1
        )

    return turned(q, q_weight), turned(k, k_weight)


def _listed(values, default):
    return list(default) if values is None else torch.as_tensor(values).tolist()


def _stacked(rows, if_none):
    return torch.stack(rows) if rows else if_none


def causal_conv1d(
    x,
    weight,
    bias=None,
    *,
    activation=None,
    cu_seqlens=None,
    state=None,
    has_state=None,
    slots=None,
    rewind=None,
    slots_out=None,
    return_state=False,
):
    channels, width = len(weight), weight.shape[-1]
    weight, bias = weight.reshape(channels, 1, width).to(x.dtype), None if bias is None else bias.to(x.dtype)
    offsets = _listed(cu_seqlens, [])
    sequences = [x[begin:end].T for begin, end in pairwise(offsets)] if offsets else list(x)
    count = len(sequences)
    state = x.new_zeros(count, channels, width - 1) if state is None else state
    entries, rows = state.shape[2], _listed(slots, range(count))
    new_state, outputs = list(state), []
    settings = _listed(slots_out, rows), _listed(has_state, [True] * count), _listed(rewind, [0] * count)
    for inputs, row, row_out, reads, forgotten in zip(sequences, rows, *settings, strict=True):
        if min(row, row_out) < 0:
            outputs.append(torch.zeros_like(inputs))
            continue
        kept = state[row, :, : entries - forgotten if reads else 0]
        joined = torch.cat([x.new_zeros(channels, entries - kept.shape[1]), kept, inputs], 1)
        new_state[row_out] = joined[:, inputs.shape[1] :]
        padded = functional.pad(joined[:, entries - (width - 1) :], (0, 1))  # conv1d refuses an empty result
        sums = functional.conv1d(padded, weight, bias, groups=channels)[:, :-1]
        outputs.append(functional.silu(sums) if activation else sums)
    y = (
        torch.cat([*(y.T for y in outputs), torch.zeros_like(x[offsets[-1] :])])
        if offsets
        else _stacked(outputs, x)
    )
    return (y, _stacked(new_state, state)) if return_state else y


def _scan(step, values, state_shape, cu_seqlens=None, state=None, return_state=False, **rows):
    """`step(S, token)` gives the new states and the outputs. A state is float32 at least."""
    offsets = _listed(cu_seqlens, [])
    sequences = [range(*bounds) for bounds in pairwise(offsets)]
    if not offsets:
        sequences = [[(row, t) for t in range(values.shape[1])] for row in range(len(values))]
    count, wide = len(sequences), torch.promote_types(values.dtype, torch.float32)
    state = values.new_zeros(count, *state_shape, dtype=wide) if state is None else state.to(wide)
    new_state, outputs, slots = list(state), [], _listed(rows.get("slots"), range(count))
    settings = _listed(rows.get("slots_out"), slots), _listed(rows.get("has_state"), [True] * count)
    blank = values.new_zeros(values.shape[-2:])
    for tokens, row, row_out, reads in zip(sequences, slots, *settings, strict=True):
        if min(row, row_out) < 0:
            outputs += [blank] * len(tokens)
            continue
        S = state[row] if reads else torch.zeros_like(state[row])
        for token in tokens:
            S, y = step(S, token)
            outputs.append(y.to(values.dtype))
        new_state[row_out] = S
    outputs += [blank] * (len(values) - offsets[-1] if offsets else 0)
    y = torch.stack(outputs).view(values.shape) if outputs else values.clone()
    return (y, _stacked(new_state, state)) if return_state else y


def _by_token(like, *arrays):
    """For each, a function of a token's index. Indexing would make the backward pass quadratic in length."""
    wide, axes = torch.promote_types(like.dtype, torch.float32), like.ndim - 2

    def lookup(array):
        rows = array.to(wide).flatten(0, axes - 1).unbind()
        return lambda token: rows[token if axes == 1 else token[0] * like.shape[1] + token[1]]

    return map(lookup, arrays)


def _for_each_head(grouped, heads):
    return grouped.repeat_interleave(heads // grouped.shape[-2], -2)


def selective_scan(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    *,
    gate=None,
    dt_bias=None,
    dt_softplus=False,
    dt_limit=None,
    resets=None,
    token_axes=0,
    **rest,
):
    """`A`, `D` and `dt_bias` begin with so many `token_axes`."""
    heads, wide = x.shape[-2], torch.promote_types(x.dtype, torch.float32)
    d = dt.to(wide) + (0 if dt_bias is None else dt_bias)
    d = torch.logaddexp(d, torch.zeros_like(d)) if dt_softplus else d
    d = (d if dt_limit is None else d.clamp(*dt_limit))[..., None]

    def by_head(array):
        return array[..., None] if array.ndim == token_axes + 1 else array

    skips = torch.zeros_like(x) if D is None else by_head(D) * x.to(wide)
    gates = torch.ones_like(x) if gate is None else functional.silu(gate.to(wide))
    keys = _for_each_head(B, heads), _for_each_head(C, heads)
    decays = (d * by_head(A)).exp()
    decays = decays if resets is None else decays * ~resets.to(x.device)[..., None, None]
    decays, added, Bs, Cs, skips, gates = _by_token(x, decays, d * x, *keys, skips, gates)

    def step(S, t):
        S = decays(t)[:, None] * S + added(t)[..., None] * Bs(t)[:, None]
        return S, ((S @ Cs(t)[..., None])[..., 0] + skips(t)) * gates(t)

    return _scan(step, x, (heads, x.shape[-1], B.shape[-1]), **rest)


def gated_delta_rule(q, k, v, g, beta, *, scale=None, l2_norm=False, **sequences):
    heads = v.shape[-2]
    q, k = (_for_each_head(each.to(torch.promote_types(v.dtype, torch.float32)), heads) for each in (q, k))
    if l2_norm:
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    qs, ks, vs, gs, betas = _by_token(v, q, k, v, torch.zeros_like(beta) if g is None else g, beta)

    def step(S, t):
        S = gs(t).exp()[:, None, None] * S
        S = S + ks(t)[..., None] * betas(t)[:, None, None] * (vs(t)[:, None] - ks(t)[:, None] @ S)
        return S, (qs(t)[:, None] @ S)[:, 0]

    return _scan(step, v, (heads, k.shape[-1], v.shape[-1]), **sequences)


def _per_sequence(values, default, device):
    return torch.as_tensor(default if values is None else values, device=device).reshape(-1, 1, 1, 1)


def attention(
    q,
    k,
    v,
    *,
    q_lens=None,
    kv_lens=None,
    kv_starts=None,
    q_offset=None,
    mask=None,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout=0.0,
    seed=None,
    step=0,
    return_lse=False,
):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = (
        torch.arange(q.shape[1], device=q.device)[:, None],
        torch.arange(k.shape[1], device=q.device),
    )
    q_lens, kv_lens = (
        _per_sequence(q_lens, len(queries), q.device),
        _per_sequence(kv_lens, len(keys), q.device),
    )
    positions, starts = (
        queries + _per_sequence(q_offset, kv_lens - q_lens, q.device),
        _per_sequence(kv_starts, 0, q.device),
    )
    ahead = keys - positions
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[:, None, None] * ahead.abs()).to(q.dtype)
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
        )
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    hidden = hidden | (keys < starts) | (keys >= kv_lens)
    scores = scores.masked_fill(hidden, -torch.inf)
    sinks = q.new_full((1,), -torch.inf) if sinks is None else sinks.to(q.dtype)
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights, lse = _softmax(scores.masked_fill(queries >= q_lens, -torch.inf))
    weights = weights[..., :-1]
    if dropout and weights.numel():
        weights = _dropped(weights, streams(dropout, seed, step, len(q)), positions - starts, keys - starts)
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    return (out, lse.mT) if return_lse else out


def _dropped(weights, of_sequences, queries, keys):
    rows = (each.cpu().flatten(1).expand(len(weights), -1).numpy() for each in (queries, keys))
    factors = [
        [stream.factors(head, *positions) for head in range(weights.shape[1])]
        for stream, *positions in zip(of_sequences, *rows, strict=True)
    ]
    return (weights * torch.from_numpy(np.array(factors)).to(weights.device)).to(weights.dtype)


def _softmax(scores):
    """With the lse, in float32 at least. A row that is all -inf gives zeros, and passes no gradient."""
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    lse = scores.to(torch.promote_types(scores.dtype, torch.float32)).logsumexp(-1)
    return scores.softmax(-1).masked_fill(is_empty, 0), lse.masked_fill(is_empty[..., 0], -torch.inf)


def varlen_attention(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k=None,
    *,
    max_seqlen_q=None,
    dropout=0.0,
    seed=None,
    step=0,
    return_lse=False,
    **options,
):
    queries = _listed(cu_seqlens_q, [])
    ranges = zip(pairwise(queries), pairwise(_listed(cu_seqlens_k, queries)), strict=True)
    options |= {"dropout": dropout, "return_lse": True}
    parts = [
        attention(q[None, slice(*rows)], k[None, slice(*keys)], v[None, slice(*keys)], seed=stream, **options)
        for (rows, keys), stream in zip(ranges, streams(dropout, seed, step, len(queries) - 1), strict=True)
    ]
    parts.append(attention(q[None, queries[-1] :], k[None, :0], v[None, :0], return_lse=True))
    out, lse = (torch.cat(results, 1)[0] for results in zip(*parts, strict=True))
    return (out, lse) if return_lse else out


def merge_attention(out_a, lse_a, out_b, lse_b):
    shares, lse = _softmax(torch.stack([lse_a, lse_b], -1))
    return (out_a * shares[..., :1] + out_b * shares[..., 1:]).to(out_a.dtype), lse
