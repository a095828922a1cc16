"""What the packages that `surekern.compat` stands in for say that they compute, a sequence at a time.

They take float64 tensors on the CPU, in the originals' layouts, and use nothing of surekern's.
"""

from itertools import groupby, pairwise

import torch
from torch.nn import functional


def _attend(q, k, v, scale, causal, window, softcap, slopes):
    """One sequence: its output, and its lse as (heads, length)."""
    k, v = (array.repeat_interleave(q.shape[1] // k.shape[1], 1) for array in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap > 0 else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if slopes is not None:
        scores = scores - slopes.detach()[:, None, None] * ahead.abs()
    left, right = (torch.inf if side < 0 else side for side in window)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    has_keys = seen.any(-1, keepdim=True)
    weights = scores.masked_fill(~seen & has_keys, -torch.inf).softmax(-1) * has_keys
    lse = scores.detach().masked_fill(~seen, -torch.inf).logsumexp(-1)
    return torch.einsum("hij,jhd->ihd", weights, v), lse


def _each(
    sequences,
    join,
    returns_lse,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    **_,
):
    results = []
    for number, (q, k, v) in enumerate(sequences):
        slopes = alibi_slopes[number] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        results.append(_attend(q, k, v, softmax_scale, causal, window_size, softcap, slopes))
    outs, lses = zip(*results, strict=True)
    out, lse = (
        (torch.stack(outs), torch.stack(lses)) if join == "stack" else (torch.cat(outs), torch.cat(lses, 1))
    )
    return (out, lse) if returns_lse else out


def _with_probabilities(results):
    return (*results, torch.empty(0)) if isinstance(results, tuple) else results


def flash_attn_func(q, k, v, return_attn_probs=False, **options):
    return _with_probabilities(_each(zip(q, k, v, strict=True), "stack", return_attn_probs, **options))


def flash_attn_qkvpacked_func(qkv, **options):
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], **options)


def flash_attn_kvpacked_func(q, kv, **options):
    return flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], **options)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, *_, return_attn_probs=False, block_table=None, **options
):
    def keys(array, number, begin, end):
        return (
            array[begin:end]
            if block_table is None
            else array[block_table[number]].flatten(0, 1)[: end - begin]
        )

    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    sequences = [
        (q[slice(*rows)], keys(k, number, *span), keys(v, number, *span))
        for number, (rows, span) in enumerate(bounds)
    ]
    return _with_probabilities(_each(sequences, "cat", return_attn_probs, **options))


def flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **options):
    return flash_attn_varlen_func(qkv[:, 0], qkv[:, 1], qkv[:, 2], cu_seqlens, cu_seqlens, **options)


def flash_attn_varlen_kvpacked_func(q, kv, *sequences, **options):
    return flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *sequences, **options)


def _turn(x, cos, sin, positions, interleaved):
    """One sequence, as products of complex numbers."""
    half = cos.shape[1]
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin).detach()[positions, None]
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def apply_rotary_emb(x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, cu_seqlens=None, **_):
    sequences = list(x.clone()) if cu_seqlens is None else x.clone().split(cu_seqlens.diff().tolist())
    offsets = torch.as_tensor(seqlen_offsets).expand(len(sequences))
    turned = [
        _turn(tokens, cos, sin, offset + torch.arange(len(tokens)), interleaved)
        for tokens, offset in zip(sequences, offsets, strict=True)
    ]
    out = torch.stack(turned) if cu_seqlens is None else torch.cat(turned)
    return x.copy_(out) if inplace else out


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    rotary_interleaved=True,
    return_softmax_lse=False,
    stored_as=torch.float64,
    **options,
):
    """Turned queries and keys are rounded to `stored_as`, as they are in a cache."""
    size, sequences = k_cache.shape[1], []
    for number, queries in enumerate(q):
        row = number if cache_batch_idx is None else int(cache_batch_idx[number])
        pages = [row] if block_table is None else block_table[number].tolist()
        places = torch.tensor([(page, slot) for page in pages for slot in range(size)])
        end = (
            len(places)
            if cache_seqlens is None
            else int(torch.as_tensor(cache_seqlens).expand(len(q))[number])
        )
        if k is not None:
            keys = k[number]
            if rotary_cos is not None:
                advances = options.get("causal", False) or options.get("window_size", (-1, -1)) != (-1, -1)
                queries, keys = (
                    _turn(x, rotary_cos, rotary_sin, end + step * torch.arange(len(x)), rotary_interleaved)
                    .to(stored_as)
                    .double()
                    for x, step in ((queries, advances), (keys, 1))
                )
            new = places[end : end + len(keys)].unbind(1)
            k_cache[new], v_cache[new], end = keys, v[number], end + len(keys)
        held = places[0 if cache_leftpad is None else cache_leftpad[number] : end].unbind(1)
        sequences.append((queries, k_cache[held], v_cache[held]))
    return _each(sequences, "stack", return_softmax_lse, **options)


def _runs(seq_idx, row, length):
    """Each one's number, and its tokens."""
    numbers = [0] * length if seq_idx is None else seq_idx[row].tolist()
    return [(number, list(tokens)) for number, tokens in groupby(range(length), numbers.__getitem__)]


def _filtered(inputs, weight, bias, activation):
    """`inputs` begin with the width - 1 before the first output."""
    sums = (inputs.unfold(1, weight.shape[1], 1) * weight[:, None]).sum(-1)
    sums = sums if bias is None else sums + bias[:, None]
    return functional.silu(sums) if activation else sums


def causal_conv1d_fn(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    final_states_out=None,
    activation=None,
):
    zeros, rows, finals = x.new_zeros(len(weight), weight.shape[1] - 1), [], []
    for row in range(len(x)):
        parts = []
        for number, tokens in _runs(seq_idx, row, x.shape[2]):
            before = initial_states[row] if initial_states is not None and tokens[0] == 0 else zeros
            inputs = torch.cat([before, x[row][:, tokens]], 1)
            parts.append(_filtered(inputs, weight, bias, activation) * (number >= 0))
        rows.append(torch.cat(parts, 1))
        finals.append(inputs[:, len(tokens) :])
    if not return_final_states:
        return torch.stack(rows)
    finals = torch.stack(finals)
    return torch.stack(rows), finals if final_states_out is None else final_states_out.copy_(finals)


def causal_conv1d_update(
    x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None
):
    steps, entries, earlier = x.view(*x.shape[:2], -1), conv_state.shape[2], weight.shape[1] - 1
    out = torch.zeros_like(steps)
    for number in range(len(x)):
        row = number if conv_state_indices is None else int(conv_state_indices[number])
        for step in range(steps.shape[2] if row >= 0 else 0):
            state, new = conv_state[row], steps[number, :, step, None]
            t = entries if cache_seqlens is None else int(cache_seqlens[number]) + step
            inputs = torch.cat([state[:, torch.arange(t - earlier, t) % entries], new], 1)
            out[number, :, step] = _filtered(inputs, weight, bias, activation)[:, 0]
            if cache_seqlens is None:
                state.copy_(torch.cat([state[:, 1:], new], 1))
            else:
                state[:, t % entries] = new[:, 0]
    return out.view(x.shape)


def _selective_step(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, limit=(-torch.inf, torch.inf)):
    """Every array broadcasts to (..., channels), or for the state, A, B and C to (..., channels, N)."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt, threshold=99) if dt_softplus else dt).clamp(*limit)
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    y = (state * C).sum(-1) + (0 if D is None else D * x)
    return state, y if z is None else y * functional.silu(z)


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    def at(array, t):
        if array.ndim == 2:
            return array
        groups = array[..., t].view(len(u), -1, A.shape[1])
        return groups.repeat_interleave(len(A) // groups.shape[1], 1)

    state, outputs = u.new_zeros(len(u), *A.shape), []
    for t in range(u.shape[2]):
        gate = None if z is None else z[..., t]
        step = u[..., t], delta[..., t], A, at(B, t), at(C, t), D, gate, delta_bias, delta_softplus
        state, y = _selective_step(state, *step)
        outputs.append(y)
    return (torch.stack(outputs, 2), state) if return_last_state else torch.stack(outputs, 2)


def _by_head(groups, heads):
    return groups.repeat_interleave(heads // len(groups), 0)[:, None]


def selective_state_update(
    state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, state_batch_indices=None
):
    out = torch.zeros_like(x)
    for number in range(len(x)):
        row = number if state_batch_indices is None else int(state_batch_indices[number])
        if row < 0:
            continue
        keys = [array[number] if array.ndim == 2 else _by_head(array[number], len(A)) for array in (B, C)]
        gate = None if z is None else z[number]
        step = x[number], dt[number], A, *keys, D, gate, dt_bias, dt_softplus
        state[row], out[number] = _selective_step(state[row], *step)
    return out


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, torch.inf),
    return_final_states=False,
    return_varlen_states=False,
):
    heads, outputs, finals, of_sequences = len(A), [], [], []
    D, dt_bias = (None if array is None else array.view(heads, -1) for array in (D, dt_bias))
    for row in range(len(x)):
        for _, tokens in _runs(seq_idx, row, x.shape[1]):
            continues = initial_states is not None and tokens[0] == 0
            state = initial_states[row] if continues else x.new_zeros(*x.shape[2:], B.shape[3])
            for t in tokens:
                keys, gate = (
                    (_by_head(array[row, t], heads) for array in (B, C)),
                    None if z is None else z[row, t],
                )
                step = x[row, t], dt[row, t, :, None], A[:, None, None], *keys, D, gate, dt_bias
                state, y = _selective_step(state, *step, dt_softplus, dt_limit)
                outputs.append(y)
            of_sequences.append(state)
        finals.append(state)
    results = [torch.stack(outputs).view(x.shape)]
    results += [torch.stack(finals)] * return_final_states + [
        torch.stack(of_sequences)
    ] * return_varlen_states
    return tuple(results) if len(results) > 1 else results[0]


def rmsnorm_fn(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate = 1 if z is None else functional.silu(z)
    groups = (x if norm_before_gate else x * gate).split(group_size or x.shape[-1], -1)
    y = torch.cat([group / (group.square().mean(-1, keepdim=True) + eps).sqrt() for group in groups], -1)
    y = y * weight + (0 if bias is None else bias)
    return y * gate if norm_before_gate else y


def chunk_gated_delta_rule(
    q, k, v, g=None, beta=None, scale=None, initial_state=None, cu_seqlens=None, **flags
):
    g, beta = (
        torch.zeros_like(v[..., 0]) if g is None else g,
        torch.ones_like(v[..., 0]) if beta is None else beta,
    )
    if flags.get("use_gate_in_kernel"):
        bias = flags.get("dt_bias")
        g = -flags["A_log"].exp() * functional.softplus(g if bias is None else g + bias)
    if flags.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if flags.get("allow_neg_eigval") else 1)
    q, k = (array.repeat_interleave(v.shape[2] // array.shape[2], 2) for array in (q, k))
    if flags.get("use_qk_l2norm_in_kernel"):
        q, k = (array / (array.square().sum(-1, keepdim=True) + 1e-6).sqrt() for array in (q, k))
    stored = torch.Tensor.mT.__get__ if flags.get("state_v_first") else torch.clone
    tokens = list(zip(*(array.flatten(0, 1) for array in (q, k, v, g, beta)), strict=True))
    offsets = range(0, len(tokens) + 1, q.shape[1]) if cu_seqlens is None else cu_seqlens.tolist()
    outputs, finals = [], []
    for number, (begin, end) in enumerate(pairwise(offsets)):
        state = v.new_zeros(v.shape[2], k.shape[3], v.shape[3])
        state = state if initial_state is None else stored(initial_state[number])
        for query, key, value, decay, strength in tokens[begin:end]:
            state = state * decay.exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", strength, key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state) * (scale or k.shape[3] ** -0.5))
        finals.append(stored(state))
    return torch.stack(outputs).view(v.shape), torch.stack(finals) if flags.get(
        "output_final_state"
    ) else None


fused_recurrent_gated_delta_rule = chunk_gated_delta_rule
