"""The same inputs give the same bits, whatever else the machine is doing and whatever the memory held."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import surekern as sk
from helpers.arrays import bits_of, randn
from helpers.both_passes import Call, every_function
from helpers.cases import WITH_GRADIENTS, every_case
from helpers.checks import assert_same_bits
from helpers.gradients import gradients, random_like
from helpers.relocation import beside_unmapped_page, moved_to
from helpers.scans import Scan


@contextmanager
def rival(device):
    """A function that starts that many matrix products on another stream or thread."""
    if device == "cpu":
        matrix = randn(256, 256, device=device)
        with ThreadPoolExecutor(1) as pool:
            yield lambda count: [pool.submit(torch.mm, matrix, matrix) for _ in range(count)]
        return
    stream, matrix = torch.cuda.Stream(), randn(2048, 2048, device=device, dtype=torch.bfloat16)

    def start(count):
        with torch.cuda.stream(stream):
            for _ in range(count):
                matrix @ matrix

    yield start
    stream.synchronize()


def count_differences(function, runs, device):
    first, differences = function(), 0
    with rival(device) as start:
        for number in range(runs):
            start(number % 8)
            pairs = zip(function(), first, strict=True)
            differences += sum((bits_of(now) != bits_of(then)).sum() for now, then in pairs)
    return differences


@every_function
def test_the_same_bits_beside_a_rival(name, device):
    stretch, runs = (8, 30) if device == "cuda" else (1, 5)
    for seed in range(8):
        call = Call.varied(name, seed, device, stretch=stretch)
        assert count_differences(call.run, runs, device) == 0, call


@every_function
def test_the_number_of_cpu_threads_changes_no_bit(name, restore_threads):
    for seed in range(4):
        sk.set_num_threads(1)
        call = Call.varied(name, seed, "cpu", stretch=2)
        expected = call.run()
        sk.set_num_threads(5)
        assert_same_bits(call.run(), expected)


@every_case
@pytest.mark.parametrize("poison", [0x00, 0x01, 0x7B, 0xFF])
def test_what_outputs_and_scratch_held_changes_no_bit(case, poison, device):
    call = Call.of(case, device)
    with moved_to(beside_unmapped_page(at_end=False), poison):
        found = call.run()
    assert_same_bits(found, call.run())


def large_calls(device):
    def values(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    offsets = torch.tensor([0, 1000, 1001, 2500, 4000], device=device)
    for name in ("rms_norm", "layer_norm"):
        yield name, (values(8192, 768), values(768), values(768)), {}
    for name in ("add_rms_norm", "add_layer_norm"):
        yield name, (values(600, 16384), values(600, 16384), values(16384), values(16384)), {}
    yield "gated_rms_norm", (values(3000, 4099), values(3000, 4099), values(4099)), {}
    yield "gated_activation", (values(3000, 4099), values(3000, 4099)), {}
    tables = {
        "cos": values(1000, 64),
        "sin": values(1000, 64),
        "q_weight": values(128),
        "k_weight": values(128),
    }
    yield "rope", (values(4, 1000, 16, 128), values(4, 1000, 4, 128)), tables
    for x in (values(4, 512, 2047), values(4, 2047, 512).mT):
        yield "causal_conv1d", (x, values(512, 4), values(512)), {"activation": "silu"}
    for size in (64, 128):
        heads = [values(4, 1000, count, size) for count in (16, 4, 4)]
        yield "attention", heads, {"causal": True, "sinks": values(16), "return_lse": True}
        yield "varlen_attention", [*(x.flatten(0, 1) for x in heads), offsets], {"softcap": 20.0}
        yield "varlen_attention", [*(x.flatten(0, 1) for x in heads), offsets], {"dropout": 0.1, "seed": 1}
        yield "attention", heads, {"mask": values(16, 1000, 1000)}
    for size in (128, 256):
        yield "attention", [values(1, 3000, count, size) for count in (8, 1, 1)], {"causal": True}
    for kind, heads, groups in (("mamba2", 48, 2), ("mamba2", 4, 1), ("mamba1", 1000, 1), ("delta", 8, 4)):
        for dtype, length in ((torch.bfloat16, 4000), (torch.float32, 200)):
            scan = Scan.random(
                kind, (length,), device, dtype, heads, groups, 128 if kind == "delta" else None
            )
            packing = {"cu_seqlens": offsets * length // 4000, "state": scan.states(4), "return_state": True}
            yield scan.name, (), scan.arguments | packing
    yield (
        "merge_attention",
        (values(9000, 128), values(9000).float(), values(9000, 128), values(9000).float()),
        {},
    )


def test_gradients_have_the_same_bits_in_100_runs_on_a_full_gpu(cuda):
    tried = set()
    for name, args, kwargs in large_calls(cuda):
        function = getattr(sk, name)
        changes = random_like(function(*args, **kwargs))
        assert count_differences(partial(gradients, function, args, kwargs, changes), 100, cuda) == 0, name
        tried.add(name)
    assert tried == {case.name for case in WITH_GRADIENTS}
