"""The gradient of an additive mask, such as a learned bias."""

from itertools import product

import pytest
import torch

import surekern as sk
from helpers.arrays import LAYOUTS, randn
from helpers.attention_inputs import inputs
from helpers.gradients import check_gradients, our_gradients, random_like, with_backward
from surekern._frameworks import run

FULL = (2, 4, 70, 150)
SHAPES = [*(shape for shape in product(*[(1, size) for size in FULL[:3]], [FULL[3]])), FULL[2:], FULL[3:]]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_is_summed_over_the_axes_that_broadcast(shape, device, dtype):
    args = inputs(2, 70, 150, 4, 2, 64, device=device, dtype=dtype)
    check_gradients("attention", *args, mask=randn(*shape, device=device, dtype=dtype), return_lse=True)


for_all_keys = pytest.mark.parametrize("shape", [(2, 4, 70, 1), (4, 1, 1), ()], ids=str)


@for_all_keys
def test_a_term_for_all_keys_has_no_gradient_through_the_output(shape, device, dtype):
    args = inputs(2, 70, 150, 4, 2, 64, device=device, dtype=dtype)
    options = {"mask": randn(*shape, device=device, dtype=dtype), "softcap": 4.0, "dropout": 0.3, "seed": 1}
    assert not our_gradients("attention", args, options, random_like(args[0]))[-1].any()


@pytest.mark.sanitize
@for_all_keys
def test_a_term_for_all_keys_moves_them_against_the_sink(shape, device, dtype):
    args = inputs(2, 70, 20, 4, 2, 32, device=device, dtype=dtype)
    options = {"causal": True, "q_lens": [70, 17], "kv_lens": [20, 9], "return_lse": True}
    options |= {"sinks": randn(4, device=device) + 2, "mask": torch.randn(shape).to(device)}
    check_gradients("attention", *args, **options)


@for_all_keys
def test_a_term_for_all_keys_has_the_gradient_of_the_lse(shape, device):
    args = inputs(2, 70, 150, 4, 2, 64, device=device)
    options = {"mask": torch.randn(shape).to(device), "return_lse": True}
    changes = random_like(sk.attention(*args, **options))
    expected = changes[1].mT[..., None].sum_to_size(shape)
    torch.testing.assert_close(
        our_gradients("attention", args, options, changes)[-1], expected, rtol=0, atol=1e-3
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("shape", [(3, 2, 40, 90), (1, 1, 1, 90), (2, 40, 90)], ids=str)
@pytest.mark.parametrize("size", [24, 136])
def test_hidden_scores_add_nothing(shape, size, device, dtype):
    args = inputs(3, 40, 90, 2, 1, size, device=device, dtype=dtype)
    options = {"causal": True, "q_lens": [40, 17, 0], "kv_lens": [80, 50, 9], "softcap": 4.0}
    options |= {"dropout": 0.3, "seed": 1, "mask": randn(*shape, device=device)}
    assert not check_gradients("attention", *args, **options)[-1][..., 80:].any()


@pytest.mark.parametrize("layout", [*LAYOUTS, lambda mask: mask[:1].expand_as(mask)])
def test_any_layout(layout, device):
    args = inputs(2, 70, 150, 2, 2, 32, device=device, dtype=torch.float16)
    check_gradients("attention", *args, mask=layout(randn(2, 2, 70, 150, device=device, dtype=torch.float16)))


def test_a_small_bias_over_many_sequences(device):
    args = inputs(150, 49, 49, 3, 3, 32, device=device, dtype=torch.bfloat16)
    check_gradients("attention", *args, mask=randn(3, 49, 49, device=device))


@pytest.mark.parametrize("shape", [(0, 9, 9, 2, 1), (2, 0, 9, 2, 1), (2, 9, 9, 0, 0)])
@pytest.mark.parametrize("keys", [9, 1])
def test_without_scores_it_is_zero(shape, keys, device):
    args = inputs(*shape, 64, device=device, dtype=torch.bfloat16)
    found = our_gradients("attention", args, {"mask": randn(keys, device=device)}, random_like(args[0]))
    assert found[-1].tolist() == [0] * keys


def test_it_is_found_only_if_it_is_needed():
    q, k, v = inputs(1, 8, 8, 2, 2, 16, device="cpu")
    out, found = sk.attention(q.requires_grad_(), k, v, mask=torch.randn(8, 8), sinks=torch.randn(2)), {}
    with with_backward(lambda *call: found.update(run(*call)) or found):
        out.sum().backward()
    assert [name for name in ("q", "mask", "sinks") if found[f"grad_{name}"] is not None] == ["q"]
