"""Every call is right within the limits of the smallest GPUs: 99 KB of shared memory, and no clusters."""

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOAT8, randn
from helpers.both_passes import Call, every_function
from helpers.checks import check_attention
from helpers.paged_caches import paged

pytestmark = pytest.mark.usefixtures("smallest_gpu")


@every_function
@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True))
def test_any_call_is_right(name, random):
    torch.manual_seed(0)
    call = Call.varied(name, random, "cuda")
    note(call)
    call.assert_right(call.run())


def kernels_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 5, 16])
@pytest.mark.parametrize("stored", [torch.bfloat16, FLOAT8], ids=str)
def test_decoding_is_right(stored, queries, size):
    keys = [randn(length, 2, size, device="cuda", dtype=stored) for length in (1500, 40)]
    q = randn(2, queries, 8, size, device="cuda", dtype=torch.bfloat16)
    check_attention(q, *paged(keys, keys, 16), name="paged_attention")


@pytest.mark.parametrize("size", [64, 96, 128, 256])
@pytest.mark.parametrize("stored", [torch.float16, FLOAT8], ids=str)
def test_decoding_splits_its_keys(stored, size):
    keys = [randn(4000, 2, size, device="cuda", dtype=stored)]
    arguments = randn(1, 1, 8, size, device="cuda", dtype=torch.float16), *paged(keys, keys, 16)
    kernels = kernels_of(lambda: sk.paged_attention(*arguments))
    assert "attention_decoding_kernel" in kernels
    assert "merge_parts_kernel" in kernels


def test_prefill_takes_the_portable_kernel():
    q = randn(1, 500, 2, 128, device="cuda", dtype=torch.float16)
    assert "attention_portable_kernel" in kernels_of(lambda: sk.attention(q, q, q))
