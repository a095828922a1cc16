"""The profiler's events, and the counts of FlopCounterMode."""

import pytest
import torch
from torch.nn import functional
from torch.utils import flop_counter

import surekern as sk
from helpers.arrays import randn
from helpers.cases import CASES, WITH_GRADIENTS, convert_tensors
from helpers.checks import assert_same_bits
from helpers.gradients import gradients, random_like
from helpers.programs import run_python


def profiled(call):
    """Its result, and surekern's events."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        result = call()
    return result, [event for event in profile.events() if event.name.startswith("surekern::")]


def test_each_call_and_each_backward_pass_is_one_event(device):
    calls = [(case, *case.arguments(device)) for case in CASES]
    results, events = profiled(lambda: [case.call(args, kwargs) for case, args, kwargs in calls])
    assert [event.name for event in events] == [f"surekern::{case.name}" for case in CASES]
    for (case, args, kwargs), found, event in zip(calls, results, events, strict=True):
        assert_same_bits(found, case.call(args, kwargs))
        assert event.input_shapes[0] == list(args[0].shape)

    calls = [(c, a, k, random_like(c.call(a, k))) for c, a, k in calls if c in WITH_GRADIENTS]
    _, events = profiled(lambda: [gradients(case.function, *rest) for case, *rest in calls])
    expected = [f"surekern::{case.name}{end}" for case in WITH_GRADIENTS for end in ("", "_backward")]
    assert [event.name for event in events] == expected


def test_so_is_a_call_with_a_list_a_fresh_seed_a_sampler_or_meta_tensors(device):
    q, sampler = randn(1, 4, 2, 8, device=device), sk.Sampler(1, device)
    sampler.setup([0])

    def calls():
        sk.attention(q.clone().requires_grad_(), q, q, kv_lens=[3], dropout=0.5)
        sampler.sample(q[0, :1, 0])
        sk.rms_norm(q.to("meta"))

    names = [event.name.removeprefix("surekern::") for event in profiled(calls)[1]]
    assert names == ["attention", "Sampler.sample", "rms_norm"]


def test_an_event_owns_its_kernels(cuda):
    x = randn(64, 4096, device=cuda)
    sk.rms_norm(x)
    with torch.profiler.profile() as profile:
        sk.rms_norm(x)
        torch.cuda.synchronize()
    if not any(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()):
        pytest.skip("the profiler cannot trace this GPU")
    (event,) = [event for event in profile.events() if event.name == "surekern::rms_norm"]
    assert event.device_time_total > 0


def test_the_first_calls_of_a_process_are_seen():
    code = """
        import torch, surekern as sk
        from torch.utils.flop_counter import FlopCounterMode
        x, weight = torch.ones(1, 3, 5), torch.ones(3, 2)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            sk.causal_conv1d(x, weight)
        with FlopCounterMode(display=False) as counter:
            sk.causal_conv1d(x, weight)
        print(profile.events()[0].name, counter.get_total_flops())
    """
    assert run_python(code) == "surekern::causal_conv1d 60"


def flops(function, *args, **kwargs):
    with flop_counter.FlopCounterMode(display=False) as counter:
        function(*args, **kwargs)
    return counter.get_total_flops()


def flops_of_each_pass(function, *arrays, **options):
    leaves = [array.clone().requires_grad_() for array in arrays]
    forward = flops(function, *leaves, **options)
    return forward, flops(lambda: function(*leaves, **options).sum().backward()) - forward


def sdpa_flops(sequences, heads=4, size=16, value_size=24):
    """By PyTorch's own formulas, for each pass over sequences of these numbers of queries and keys."""
    forward = backward = 0
    for queries, keys in sequences:
        shapes = (1, heads, queries, size), (1, heads, keys, size), (1, heads, keys, value_size)
        forward += flop_counter.sdpa_flop_count(*shapes)
        backward += flop_counter.sdpa_backward_flop_count((1, heads, queries, value_size), *shapes)
    return forward, backward


def test_attention_counts_as_sdpa(device):
    q, k, v = (randn(2, *shape, device=device) for shape in ((5, 4, 16), (9, 2, 16), (9, 2, 24)))
    expected = sdpa_flops([(5, 9)] * 2)
    assert flops_of_each_pass(sk.attention, q, k, v, causal=True) == expected
    assert flops_of_each_pass(sk.attention, *(x.to("meta") for x in (q, k, v))) == expected
    with torch.inference_mode():
        assert flops(sk.attention, q, k, v, out=q.new_empty(2, 5, 4, 24)) == expected[0]

    packed, offsets = [x.flatten(0, 1) for x in (q, k, v)], {"cu_seqlens_q": [0, 3, 10]}
    offsets["cu_seqlens_k"] = [0, 12, 17]
    assert flops_of_each_pass(sk.varlen_attention, *packed, **offsets) == sdpa_flops([(3, 12), (7, 5)])
    assert flops_of_each_pass(sk.varlen_attention, *(x.to("meta") for x in packed), **offsets) == expected


def test_paged_attention_counts_the_keys_that_are_there(device):
    q, k, v = (randn(*shape, device=device) for shape in ((2, 3, 4, 16), (6, 8, 2, 16), (6, 8, 2, 24)))
    pages = [[0, 1, 2], [3, 4, 5]], [20, 7]
    assert flops(sk.paged_attention, q, k, v, *pages) == sdpa_flops([(3, 20), (3, 7)])[0]
    mixed = flops(sk.paged_attention, q.flatten(0, 1), k, v, *pages, cu_seqlens_q=[0, 1, 6])
    assert mixed == sdpa_flops([(1, 20), (5, 7)])[0]
    assert (
        flops(sk.paged_attention, *(x.to("meta") for x in (q, k, v)), *pages) == sdpa_flops([(3, 24)] * 2)[0]
    )


def test_the_convolution_counts_as_pytorchs(device):
    x, weight = randn(2, 6, 11, device=device), randn(6, 1, 4, device=device)
    forward = flops(functional.conv1d, functional.pad(x, (3, 0)), weight, groups=6)
    assert flops_of_each_pass(sk.causal_conv1d, x, weight) == (forward, 2 * forward)
    assert flops(sk.causal_conv1d_update, x, x.new_zeros(2, 6, 3), weight) == forward


def test_the_scans_count_the_products_of_their_recurrences(device):
    wide, deep, each = (randn(2, 7, *shape, device=device) for shape in ((4, 8), (2, 16), (4,)))
    # Each head multiplies its state by a vector, or adds an outer product of the same size, at every token.
    product = flops(torch.matmul, torch.ones(2, 7, 4, 8, 16), torch.ones(2, 7, 4, 16, 1))
    selective, delta = (each, -each[0, 0].abs(), deep, deep), (deep, deep, wide, -each.abs(), each)
    assert flops_of_each_pass(sk.selective_scan, wide, *selective) == (2 * product, 4 * product)
    assert flops_of_each_pass(sk.gated_delta_rule, *delta) == (3 * product, 6 * product)
    assert flops(sk.selective_state_update, wide, wide.new_zeros(2, 4, 8, 16), *selective) == 2 * product
    assert flops(sk.gated_delta_update, *delta, wide.new_zeros(2, 4, 16, 8)) == 3 * product


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_only_functions_with_products_count(case):
    has_products = case.name.endswith(("attention", "conv1d", "update", "scan", "rule"))
    counted = flops(case.call, *convert_tensors(lambda x: x.to("meta"), *case.arguments("cpu")))
    assert (counted > 0) == (has_products and case.name != "merge_attention")
