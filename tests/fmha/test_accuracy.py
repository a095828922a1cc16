"""The error against float64, beside that of attention written in plain PyTorch in the same type."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from heads import SIZES, draw_mask, draw_options, inputs
from support import reference


def plain_attention(
    q, k, v, mask=None, causal=False, window=None, softcap=None, alibi_slopes=None, sinks=None
):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
    ahead = keys - (queries[:, None] + len(keys) - len(queries))
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes[:, None, None] * ahead.abs()).to(q.dtype)
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
        )
    left, right = (torch.inf if side is None else side for side in window or (None, None))
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num()[..., : len(keys)], v)


@given(
    q_length=st.integers(16, 300),
    k_length=st.integers(1, 600),
    sizes=st.sampled_from([*SIZES, (512, 512)]),
    spread=st.sampled_from([0.1, 1, 4]),
    data=st.data(),
)
def test_at_most_twice_the_error_of_plain_pytorch(q_length, k_length, sizes, spread, data, device, dtype):
    torch.manual_seed(q_length * k_length)  # so that a failing example fails again
    q, k, v = inputs(1, q_length, k_length, 4, 2, *sizes, device=device, dtype=dtype)
    q *= spread
    options = draw_options(data, 4, device) if data.draw(st.booleans()) else {}
    if data.draw(st.booleans()):
        options["mask"] = draw_mask(data, 1, 4, q_length, k_length, device)
    expected = reference("attention", q, k, v, **options)
    ours, plain = (
        np.abs(attend(q, k, v, **options).double().cpu().numpy() - expected).max()
        for attend in (sk.attention, plain_attention)
    )
    largest = np.abs(expected).max()
    assert plain <= 0.2 * max(largest, 1)  # the yardstick computes the same function
    last_place = torch.finfo(dtype).eps * 2.0 ** np.floor(np.log2(largest)) if largest else 0
    assert ours <= 2 * plain + last_place
