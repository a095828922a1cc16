"""Inputs for the attention tests."""

import pytest
import torch
from hypothesis import strategies as st

from helpers.arrays import randn

every_alignment = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
# One for each compiled pair of sizes, and some that round up to them.
SIZES = [(5, 5), (32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (72, 200)]


def inputs(batch, q_length, k_length, heads, kv_heads, size, value_size=None, **where):
    return (
        randn(batch, q_length, heads, size, **where),
        randn(batch, k_length, kv_heads, size, **where),
        randn(batch, k_length, kv_heads, value_size or size, **where),
    )


def with_nan_past(tensor, lengths):
    for sequence, length in enumerate(lengths):
        tensor[sequence, length:] = torch.nan
    return tensor


def with_nan_before(tensor, starts):
    for sequence, start in enumerate(starts):
        tensor[sequence, :start] = torch.nan
    return tensor


def draw_options(data, heads, device):
    """Any mix of the options that padded and packed batches share."""
    side = st.none() | st.integers(0, 200)
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.none() | st.tuples(side, side)),
        "softcap": data.draw(st.sampled_from([None, None, 2.0, 30.0])),
    }
    if data.draw(st.booleans()):
        options["alibi_slopes"] = torch.rand(heads).to(device) / 16
    if data.draw(st.booleans()):
        options["sinks"] = randn(heads, device=device, scale=3)
    return options


def draw_mask(data, batch, heads, q_length, k_length, device):
    """Scattered, or with one run of keys a row, which the tensor core kernels do not have to read."""
    shape = [data.draw(st.sampled_from([1, size])) for size in (batch, heads, q_length)]
    if data.draw(st.booleans()):
        attends = torch.rand(*shape, k_length) < 0.7
    else:
        keys, reach = torch.arange(k_length), k_length // 3 + 1
        attends = (keys >= torch.randint(reach, (*shape, 1))) & (
            keys < k_length - torch.randint(reach, (*shape, 1))
        )
    dtype = data.draw(st.sampled_from([torch.bool, torch.float16, torch.bfloat16, torch.float32]))
    if dtype == torch.bool:
        return attends.to(device)
    terms = torch.randn(attends.shape) * data.draw(st.sampled_from([0, 1]))
    return terms.masked_fill(~attends, -torch.inf).to(device, dtype)
