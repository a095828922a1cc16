import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.attention_inputs import inputs
from helpers.checks import assert_close, assert_same_bits, check, reference
from helpers.gradients import assert_accurate, our_gradients, random_like

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)


def parts(*shape, device, dtype):
    return [
        part
        for _ in range(2)
        for part in (randn(*shape, device=device, dtype=dtype), randn(*shape[:-1], device=device, scale=4))
    ]


@pytest.mark.parametrize(
    "shape", [(5,), (0, 8), (3, 0), (7, 1), (2, 33, 3, 128), (70000, 8), (9, 1000)], ids=str
)
def test_matches_the_reference(shape, device, dtype):
    check("merge_attention", *parts(*shape, device=device, dtype=dtype))


@pytest.mark.parametrize("cut", [0, 1, 2000, 3700, 4096])
def test_split_and_unsplit_keys_agree(cut, device, dtype):
    q, k, v = inputs(1, 300, 4096, 2, 1, 64, device=device, dtype=dtype)
    options = {"window": (333, None), "return_lse": True}
    early = sk.attention(q, k[:, :cut], v[:, :cut], q_offset=3796, sinks=[0.5, 2.0], **options)
    late = sk.attention(q, k[:, cut:], v[:, cut:], **options)
    out, lse = sk.merge_attention(*early, *late)
    expected_out, expected_lse = reference("attention", q, k, v, sinks=[0.5, 2.0], **options)
    assert_close(out, expected_out, atol=max(torch.finfo(dtype).eps, 4e-6))
    assert_close(lse, expected_lse, atol=1e-4)


def test_a_part_without_keys_adds_nothing(device, dtype):
    out_a, lse_a, out_b, lse_b = parts(3, 64, device=device, dtype=dtype)
    lse_a[[0, 2]], out_a[[0, 2]] = -torch.inf, torch.nan
    lse_b[[1, 2]], out_b[[1, 2]] = -torch.inf, torch.nan
    out, lse = check("merge_attention", out_a, lse_a, out_b, lse_b)
    assert_same_bits((out[0], lse[0], out[1], lse[1]), (out_b[0], lse_b[0], out_a[1], lse_a[1]))
    assert not out[2].any()
    assert lse[2].isneginf()


def test_a_bad_sequence_stays_nan(device):
    out_a, lse_a, out_b, lse_b = parts(3, 8, device=device, dtype=torch.float32)
    lse_a[:], lse_b[:] = torch.tensor([torch.nan, 0, -torch.inf]), torch.tensor([0, torch.nan, torch.nan])
    assert all(result.isnan().all() for result in sk.merge_attention(out_a, lse_a, out_b, lse_b))


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [24, 129])
def test_in_place(size, device, dtype):
    out_a, lse_a, out_b, lse_b = parts(100, 3, size, device=device, dtype=dtype)
    expected = sk.merge_attention(out_a, lse_a, out_b, lse_b)
    assert_same_bits(sk.merge_attention(out_a, lse_a, out_b, lse_b, out=(out_a, lse_a)), expected)


def test_refusals_name_the_cause(device):
    out_a, lse_a, out_b, lse_b = parts(4, 8, device=device, dtype=torch.float16)
    with pytest.raises(TypeError, match="lse_b is float16, but must be float32"):
        sk.merge_attention(out_a, lse_a, out_b, lse_b.half())
    with pytest.raises(TypeError, match=r"out is not a pair, but it must be \(out, lse\)"):
        sk.merge_attention(out_a, lse_a, out_b, lse_b, out=out_a)
    with pytest.raises(ValueError, match="out shares memory with out_b"):
        sk.merge_attention(out_a, lse_a, out_b, lse_b, out=(out_b, lse_b))


@pytest.mark.parametrize("size", [1, 20, 128, 512])
def test_gradients(size, device, dtype):
    out_a, out_b = (randn(7, 30, size, device=device, dtype=dtype) for _ in range(2))
    lse_a, lse_b = (randn(7, 30, device=device, scale=3) for _ in range(2))
    lse_a[:2] = lse_b[1:3] = -torch.inf
    parts = out_a, lse_a, out_b, lse_b
    changes = random_like(sk.merge_attention(*parts))
    found = our_gradients("merge_attention", parts, {}, changes)
    assert_accurate(found, "merge_attention", parts, {}, changes)
    out_a[:2] = out_b[1:3] = torch.nan
    assert_same_bits(our_gradients("merge_attention", parts, {}, changes), found)
