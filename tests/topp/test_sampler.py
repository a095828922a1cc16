import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import Poisoned, randn
from helpers.checks import assert_same_bits

DEFAULTS = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "step": 0}
DEFAULTS |= {"top_p_decay": 1, "top_p_min": np.float32(1e-6), "top_p_reset_id": -1}


def as_lists(settings):
    return {name: values.tolist() for name, values in settings.items()}


def running_sampler(slots, device):
    sampler = sk.Sampler(slots, device)
    sampler.setup(range(slots), top_p=0.9, top_p_decay=0.99, seed=range(100, 100 + slots))
    return sampler


@pytest.mark.sanitize
@pytest.mark.parametrize("vocabulary", [6, 40000])
def test_equals_a_loop_over_sample(vocabulary, device):
    slots = [5, 0, 9, 2]
    filters = {"temperature": [1.0, 0.7, 0.0, 2.0], "top_k": [0, 5, 0, 300], "min_p": [0.0, 0.0, 0.0, 0.01]}
    seeds, steps = [1, 2, 3, 2**64 - 1], np.array([0, 10, 20, 2**40])
    initial, decay, least = np.float32([[0.95, 0.8, 1, 0.3], [0.9, 0.5, 1, 0.7], [0.5, 0.1, 0, 0.6]])
    resets = [3, -1, 0, 1]
    sampler = sk.Sampler(10, device)
    decays = {"top_p_decay": decay, "top_p_min": least, "top_p_reset_id": resets}
    sampler.setup(slots, **filters, **decays, top_p=initial, seed=seeds, step=steps)

    top_p, was_reset = initial, False
    for count in range(12):
        logits = randn(4, vocabulary, device=device, scale=2)
        logits[:, 3] += 12 * (count == 7)
        counters = {"seed": seeds, "step": (steps + count).tolist()}
        expected = sk.sample(logits, **filters, **counters, top_p=top_p.tolist(), logprobs="filtered")
        assert_same_bits(sampler.sample(logits, slots, logprobs="filtered"), expected)
        is_reset = expected[0].cpu().numpy() == resets
        top_p = np.where(is_reset, initial, np.maximum(top_p * decay, np.minimum(least, initial)))
        was_reset |= is_reset[0]
        now = sampler.inspect(slots)
        assert (now["top_p"].tolist(), now["step"].tolist()) == (top_p.tolist(), (steps + count + 1).tolist())
    assert was_reset


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "slots", [[255], [7, 200, 31], [0, 3, 64, 65, 128, 190, 254, 100], range(250, 0, -2)], ids=len
)
def test_setup_changes_only_its_slots(slots, device):
    sampler = running_sampler(256, device)
    sampler.sample(randn(256, 20, device=device))
    expected = sampler.inspect(range(256))
    rising = np.arange(1, len(slots) + 1)
    given = {
        "top_p_decay": np.float32(1 / rising),
        "top_p_min": np.float32(0.1 / rising),
        "top_p_reset_id": rising,
    }
    sampler.setup(slots, **as_lists(given), seed=77)
    for name, values in {**DEFAULTS, **given, "seed": 77}.items():
        expected[name][list(slots)] = values
    assert as_lists(sampler.inspect(range(256))) == as_lists(expected)


def test_a_request_draws_the_same_in_any_slot_and_batch(device, dtype):
    logits = randn(6, 50000, device=device, dtype=dtype)
    alone, busy = sk.Sampler(1, device), running_sampler(200, device)
    alone.setup([0], top_p=0.8, top_p_decay=0.9, seed=42)
    busy.setup([150], top_p=0.8, top_p_decay=0.9, seed=42)
    for row, size in zip(logits, (1, 2, 20, 70, 140, 5), strict=True):
        batch, slots = randn(size, 50000, device=device, dtype=dtype), list(range(size))
        batch[size // 2], slots[size // 2] = row, 150
        assert busy.sample(batch, slots)[size // 2] == alone.sample(row)


def test_padding_and_rows_without_a_token_leave_their_slots(device):
    sampler, logits = running_sampler(4, device), randn(4, 100, device=device)
    logits[2] = torch.nan
    outs = [Poisoned(torch.empty(4, device=device, dtype=kind)) for kind in (torch.int32, torch.float32)]
    slots = torch.tensor([-1, 0, 3, -7], device=device)
    tokens, logprobs = sampler.sample(logits, slots, logprobs="raw", out=[out.array for out in outs])
    assert (tokens == -1).tolist() == logprobs.isnan().tolist() == [True, False, True, True]
    assert all(out.margins_are_intact() for out in outs)
    assert sampler.inspect(range(4))["step"].tolist() == [1, 0, 0, 0]


def test_calls_keep_no_reference_to_the_state(device):
    sampler = running_sampler(2, device)
    sampler.sample(randn(2, 9, device=device), [1, 0])
    sampler.inspect([0])
    memory, alone = sampler._memory, object()
    del sampler
    assert sys.getrefcount(memory) == sys.getrefcount(alone)


def test_a_step_without_requests(device):
    sampler = running_sampler(2, device)
    sampler.setup([], top_p=[], seed=[])
    sampler.setup([])
    assert sampler.sample(torch.empty(0, 9, device=device), []).shape == (0,)
    assert sampler.inspect([])["top_p"].shape == (0,)
    assert sampler.inspect([0, 1])["step"].tolist() == [0, 0]


@pytest.mark.parametrize("seed", [7, [7], [7] * 70], ids=["number", "list of one", "list"])
def test_one_seed_gives_each_slot_a_stream_as_in_sample(seed, device):
    logits, slots = torch.zeros(70, 100000, device=device), list(range(79, 9, -1))
    sampler = sk.Sampler(80, device)
    sampler.setup(slots, seed=seed)
    for step in range(2):
        tokens = sampler.sample(logits, slots)
        assert_same_bits(tokens, sk.sample(logits, seed=seed, step=step))
        assert (len(tokens.unique()) == 1) == (seed == [7] * 70)


def test_no_seed_draws_one_a_slot(device):
    sampler, seeds = sk.Sampler(3, torch.device(device)), []
    for _ in range(2):
        torch.manual_seed(5)
        sampler.setup([0, 1, 2])
        seeds += sampler.inspect([0, 1, 2])["seed"].tolist()
    assert seeds[:3] == seeds[3:]
    assert len(set(seeds)) == 3


@pytest.mark.parametrize(
    ("slots", "settings", "error", "message"),
    [
        ([0, 1, 2], {"top_p": [0.5, 0.5]}, ValueError, r"top_p has shape \(2,\), but .* one a slot, \(3,\)"),
        ([0, 1], {"top_p_reset_id": range(8)}, ValueError, r"top_p_reset_id has shape \(8,\)"),
        ([0, 1], {"seed": []}, ValueError, r"seed has shape \(0,\)"),
        ([0, 1], {"top_p": [0.5, 1.5]}, ValueError, r"top_p\[1\] is 1.5, but must be from 0 to 1"),
        ([0], {"top_p_decay": 0}, ValueError, "top_p_decay is 0, but must be above 0 and at most 1"),
        ([0], {"top_p_min": -1}, ValueError, "top_p_min is -1, but must be from 0 to 1"),
        ([0], {"temperature": np.inf}, ValueError, "temperature is inf, but must be finite"),
        ([0], {"step": 2**64}, ValueError, "step holds a value that does not fit in 64 bits"),
        ([0], {"top_k": 2.5}, TypeError, "top_k holds a value of type float, but must hold integers"),
        ([0, 8], {}, ValueError, r"slots\[1\] is 8, but must be from 0 to 7"),
        ([0, -1], {}, ValueError, r"slots\[1\] is -1, but must be from 0 to 7"),
        ([3, 0, 3], {}, ValueError, "slots holds 3 twice"),
        (3, {}, ValueError, r"slots has shape \(\), but must be a list"),
    ],
)
def test_a_refused_setup_changes_nothing(slots, settings, error, message, device):
    sampler = running_sampler(8, device)
    before = as_lists(sampler.inspect(range(8)))
    with pytest.raises(error, match="^Sampler.setup: " + message):
        sampler.setup(slots, **settings)
    assert as_lists(sampler.inspect(range(8))) == before


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("slot", "message"), [(4, "at most 3"), (2**40, "at most 3"), (2, "a slot that has been set up")]
)
def test_a_slot_out_of_range(slot, message, device):
    sampler, logits = sk.Sampler(4, device), randn(2, 50, device=device)
    sampler.setup([0, 1], seed=[1, 1])
    in_array = torch.tensor([1, slot], device=device)
    for slots in ([1, slot], in_array) if device == "cpu" else ([1, slot],):
        with pytest.raises(
            ValueError, match=rf"^Sampler.sample: slots\[1\] is {slot}, but must be {message}"
        ):
            sampler.sample(logits, slots)
    assert sampler.inspect([1])["step"] == 0
    if device == "cuda":
        assert sampler.sample(logits, in_array).tolist() == [sk.sample(logits[0], seed=1), -1]


def test_refusals_name_the_cause(device):
    sampler, logits = sk.Sampler(4, device), randn(2, 50, device=device)
    sampler.setup([0], seed=1)
    refusals = [
        (lambda: sampler.sample(logits, [0, 0]), "slots holds 0 twice"),
        (lambda: sampler.sample(logits, [0]), r"slots has shape \(1,\), but the shape of the rows is \(2,\)"),
        (
            lambda: sampler.sample(logits.repeat(3, 1)),
            r"logits has shape \(6, 50\), but there are only 4 slots",
        ),
        (lambda: sampler.inspect([0, 1]), r"slots\[1\] is 1, but must be a slot that has been set up"),
        (lambda: sk.Sampler(0), "max_slots is 0, but must be from 1 to"),
        (lambda: sk.Sampler(4, "gpu"), "device is 'gpu', but must be"),
    ]
    if device == "cpu":
        refusals.append((lambda: sampler.sample(logits), "row 1 has slot 1, but that has not been set up"))
    else:
        refusals.append(
            (lambda: sampler.sample(logits.cpu()), "logits is on cpu, but the sampler is on cuda:0")
        )
        refusals.append((lambda: sampler.setup([0], top_p=logits[0, 0]), "top_p is on a GPU"))
    for call, message in refusals:
        with pytest.raises(ValueError, match=message):
            call()
    assert sampler.inspect([0])["step"] == 0


def test_threads_share_a_sampler_on_different_slots(device):
    logits = randn(2, 3000, device=device)

    def serve(sampler, thread):
        slots, tokens = [thread, thread + 8], []
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            for request in range(5):
                sampler.setup(slots, top_p=0.9, top_p_decay=0.9, seed=[thread, request])
                tokens += [sampler.sample(logits, slots) for _ in range(10)]
            return torch.stack(tokens).tolist()

    expected = [serve(sk.Sampler(16, device), thread) for thread in range(8)]
    shared = sk.Sampler(16, device)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda thread: serve(shared, thread), range(8))) == expected


def test_a_graph_draws_anew_and_follows_later_setups(cuda):
    logits, slots = torch.zeros(3, 50000, device=cuda), torch.tensor([2, -1, 0], device=cuda)
    sampler, eager, doomed = sk.Sampler(4, cuda), sk.Sampler(4, cuda), [sk.Sampler(4, cuda)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = sampler.sample(logits, slots)
        doomed.clear()  # freeing a sampler must not end the capture
        with pytest.raises(ValueError, match="a CUDA graph would freeze these settings"):
            sampler.setup([0])
    seen = set()
    for seed in (1, 2):
        for each in (sampler, eager):
            each.setup([0, 2], top_p=0.9, top_p_decay=0.8, seed=[seed, 10 * seed])
        for _ in range(3):
            graph.replay()
            assert_same_bits(tokens, eager.sample(logits, slots))
            seen.add(tokens[0].item())
    assert len(seen) == 6


def test_setup_is_ordered_with_draws_on_other_streams_and_does_not_wait(cuda):
    logits, sampler = torch.zeros(1, 50000, device=cuda), running_sampler(1, cuda)
    expected = [sk.sample(logits, seed=seed).item() for seed in (1, 2)]
    sampler.sample(logits)
    sampler.setup([0], seed=1)
    first, between, last = (torch.cuda.Stream() for _ in range(3))
    tokens = torch.zeros(2, 1, device=cuda, dtype=torch.int64)
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(1_000_000_000)
        sampler.sample(logits, out=tokens[0])
    with torch.cuda.stream(between):
        sampler.setup([0], seed=2)
    with sk.stream(last):
        sampler.sample(logits, out=tokens[1])
    assert not first.query()
    torch.cuda.synchronize()
    assert tokens.flatten().tolist() == expected


def test_setup_takes_pinned_arrays(cuda):
    sampler, slots = sk.Sampler(2, cuda), torch.tensor([1]).pin_memory()
    sampler.setup(slots, top_k=slots, seed=0)
    assert sampler.inspect(slots)["top_k"] == 1


def test_a_slot_named_twice_on_a_gpu_does_not_hang(cuda):
    sampler, logits = running_sampler(1, cuda), randn(14, 128256, device=cuda)
    slots = torch.zeros(14, device=cuda, dtype=torch.int32)
    assert all((sampler.sample(logits, slots) >= 0).all() for _ in range(50))
