"""Bad offsets in a GPU array make every result NaN, and leave every state and cache as it was."""

from random import Random

import pytest
import torch

import surekern as sk
from helpers.arrays import randn
from helpers.both_passes import Call
from helpers.cases import CASES
from helpers.checks import assert_same_bits
from helpers.relocation import moved_to, scattered

PACKED = [
    pytest.param(case, name, id=f"{case.name}-{name}")
    for case in CASES
    for name in case.arguments("cpu")[1]
    if name.startswith("cu_seqlens")
]
SPOILERS = {
    "late start": lambda good: [1, *good[1:]],
    "early start": lambda good: [-1, *good[1:]],
    "falling": lambda good: [0, good[-1], 1, good[-1]][: len(good)],
    "reversed": lambda good: good[::-1],
    "past the end": lambda good: [*good[:-1], 10**6],
}


@pytest.mark.sanitize
@pytest.mark.parametrize(("case", "name"), PACKED)
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_every_result_is_nan_and_nothing_is_lost(case, name, spoiler, cuda, dtype):
    call = Call.of(case, cuda, dtype)
    call.kwargs[name] = torch.tensor(SPOILERS[spoiler](call.kwargs[name].tolist()), device=cuda)
    with moved_to(scattered(Random(0)), poison=1):
        found = list(call.run())
    if case.updates:
        assert_same_bits(tuple(found), tuple(call.args[position] for position in case.updates))
        return
    if "state" in call.kwargs:
        new_state = found.pop(1)  # a scan's is float32
        assert_same_bits(new_state, call.kwargs["state"].to(new_state.dtype))
    assert all(result.isnan().all() for result in found)


@pytest.mark.parametrize("offsets", [[200, 400, 600], [300, 100, 200]], ids=str)
def test_no_row_keeps_what_its_memory_held(offsets, cuda, dtype):
    x, offsets = randn(600, 2, 64, device=cuda, dtype=dtype), torch.tensor(offsets, device=cuda)
    assert sk.varlen_attention(x, x, x, offsets, out=torch.ones_like(x)).isnan().all()

    x, weight, state = x.flatten(1), randn(128, 4, device=cuda), x.new_ones(2, 128, 3)
    outs = {"out": torch.ones_like(x), "state_out": state.clone(), "return_state": True}
    assert all(each.isnan().all() for each in sk.causal_conv1d(x, weight, cu_seqlens=offsets, **outs))
    assert sk.causal_conv1d(x, weight, cu_seqlens=offsets, state=state, state_out=state).isnan().all()
    assert (state == 1).all()


def test_one_bad_offset_is_found_among_many(cuda):
    count = 300_000
    x, offsets = randn(count, 1, 8, device=cuda), torch.arange(count + 1, device=cuda)
    table, lengths = offsets[:-1, None].clone(), torch.ones_like(offsets[1:])
    caches = [torch.zeros(count, 1, 1, 8, device=cuda) for _ in range(2)]

    def results():
        sk.append_kv(x, x, *(cache.zero_() for cache in caches), table, lengths, cu_seqlens=offsets)
        convolved = sk.causal_conv1d(x[:, 0], x.new_ones(8, 4), cu_seqlens=offsets)
        return sk.varlen_attention(x, x, x, offsets), convolved[:, None], caches[1][:, 0]

    assert_same_bits(results(), (x, x, x))
    offsets[-2] = 5
    attended, convolved, cached = results()
    assert attended.isnan().all()
    assert convolved.isnan().all()
    assert not cached.any()
