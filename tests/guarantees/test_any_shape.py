"""Every function is right at any size, strides, address and type, and past 2^32 elements."""

import mmap

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import randn
from helpers.both_passes import Call, every_function
from helpers.cases import every_case
from helpers.checks import assert_close, assert_same_bits
from helpers.relocation import VAST_BYTES, beside_unmapped_page, moved_to, past_32_bits, scattered


@pytest.mark.sanitize
@every_function
@given(random=st.randoms(use_true_random=True))
def test_any_sizes_strides_addresses_and_types(name, device, random):
    torch.manual_seed(0)
    call = Call.varied(name, random, device)
    note(call)
    with moved_to(scattered(random)):
        found = call.run()
    call.assert_right(found)


@given(random=st.randoms(use_true_random=True))
def test_a_sampler_draws_as_sample_does_at_any_size_and_layout(device, random):
    torch.manual_seed(0)
    slots = random.sample(range(40), random.randint(1, 20))
    dtype = random.choice([torch.float16, torch.bfloat16, torch.float32])
    logits = randn(len(slots), random.randint(1, random.choice([9, 300, 20000])), device=device, dtype=dtype)
    filters = {"top_p": 0.9, "top_k": random.choice([0, 5]), "seed": slots}
    sampler = sk.Sampler(40, device)
    sampler.setup(slots, **filters)
    in_array = torch.tensor(slots, device=device, dtype=random.choice([torch.int32, torch.int64]))
    for step, placement in enumerate(
        [scattered(random), beside_unmapped_page(False), beside_unmapped_page(True)]
    ):
        with moved_to(placement):
            found = sampler.sample(logits, in_array, logprobs="filtered")
        assert_same_bits(found, sk.sample(logits, **filters, step=step, logprobs="filtered"))


@pytest.fixture
def vast_memory(device, request):
    """On the CPU only the pages that are touched exist."""
    if device == "cuda":
        memory = torch.empty(VAST_BYTES, dtype=torch.uint8, device=request.getfixturevalue("large_gpu"))
        yield memory
        memory.untyped_storage().resize_(0)  # pytest holds the tensor for longer
        return
    no_reserve = 0x4000
    try:
        memory = mmap.mmap(-1, VAST_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError:
        pytest.skip("the system does not overcommit 21 GiB")
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    yield torch.frombuffer(memory, dtype=torch.uint8)


@every_case
def test_each_axis_may_reach_past_32_bits(case, device, vast_memory):
    for dtype in (torch.bfloat16, torch.float32):
        call = Call.of(case, device, dtype)
        for axis in range(4):
            with moved_to(past_32_bits(vast_memory, axis)):
                found = call.run()
            call.assert_right(found)


def test_sampling_from_more_than_2_to_the_32_logits(large_gpu):
    logits = torch.empty(33000, 131072, device=large_gpu, dtype=torch.bfloat16).normal_()
    seeds = torch.arange(len(logits), device=large_gpu)
    tokens = sk.sample(logits, top_p=0.9, seed=seeds)
    for rows in (slice(8), slice(-8, None)):
        assert_same_bits(tokens[rows], sk.sample(logits[rows].clone(), top_p=0.9, seed=seeds[rows]))


@pytest.mark.parametrize(("name", "weight_shape"), [("layer_norm", (4096,)), ("causal_conv1d", (64, 4))])
def test_gradients_of_more_than_2_to_the_32_elements(name, weight_shape, large_gpu):
    """One sequence, broadcast, stands for all, to save memory."""
    copies, function = 16400, getattr(sk, name)
    x, change = (randn(1, 64, 4096, device=large_gpu, dtype=torch.bfloat16) for _ in range(2))
    weight = randn(*weight_shape, device=large_gpu).requires_grad_()

    def gradients(count):
        inputs = x.expand(count, -1, -1).requires_grad_()
        return torch.autograd.grad(function(inputs, weight), (inputs, weight), change.expand_as(inputs))

    (of_x, of_weight), (of_one_x, of_one_weight) = gradients(copies), gradients(1)
    assert of_x.numel() > 2**32
    for number in (0, copies // 2 + 1, copies - 1):
        assert_close(of_x[number], of_one_x[0].double().cpu().numpy(), atol=1e-3)
    largest = float(of_one_weight.abs().max())
    assert_close(of_weight / copies, of_one_weight.cpu().numpy(), atol=1e-3 * largest)
