"""The error against float64, beside that of attention written in plain PyTorch in the same type."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers import torch_definitions
from helpers.attention_inputs import SIZES, draw_mask, draw_options, inputs
from helpers.checks import reference


@given(
    q_length=st.integers(16, 300),
    k_length=st.integers(1, 600) | st.integers(600, 3000),
    sizes=st.sampled_from([*SIZES, (512, 512), (576, 576)]),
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
    ours, yardstick = (
        np.abs(attend(q, k, v, **options).double().cpu().numpy() - expected).max()
        for attend in (sk.attention, torch_definitions.attention)
    )
    largest = np.abs(expected).max()
    assert yardstick <= 0.2 * max(largest, 1)  # the yardstick computes the same function
    last_place = torch.finfo(dtype).eps * 2.0 ** np.floor(np.log2(largest)) if largest else 0
    assert ours <= 2 * yardstick + last_place
