"""Packed sequences, slots, sequences that are split or cut, and invariance."""

from itertools import accumulate, pairwise

import pytest
import torch

from helpers.arrays import is_poison
from helpers.checks import assert_same_bits, reference
from helpers.scans import Scan, assert_accurate, every_kind, offsets_of


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(
    "lengths", [[5, 12], [0, 40, 0, 1], [4096, 1, 1, 1], [3, 2100, 70, 2500], [2] * 300], ids=len
)
def test_each_packed_sequence_is_as_if_alone(kind, lengths, device):
    scan = Scan.random(
        kind,
        (sum(lengths) + 3,),
        device,
        torch.bfloat16,
        heads=2,
        groups=1,
        size=None if kind == "mamba1" else 16,
    )
    state, offsets = scan.states(len(lengths)), offsets_of(lengths, device)
    y, new_state = scan.check(cu_seqlens=offsets, state=state)
    expected = reference(scan.name, **scan.arguments, cu_seqlens=offsets, state=state)
    for number, (start, end) in enumerate(pairwise(offsets.tolist()[:5])):
        assert_accurate(y[start:end], expected[start:end], y.dtype, least_size=0.5 * (end - start < 3))
        if start == end:
            assert_same_bits(new_state[number], state[number])
    assert not y[-3:].any()


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(("size", "entries"), [(None, None), (20, 13)])
def test_a_long_sequence_with_few_heads_continues_its_state_in_place(kind, size, entries, device, dtype):
    """A GPU splits it."""
    scan = Scan.random(kind, (2, 2350), device, dtype, heads=2, groups=1, size=size, entries=entries)
    scan |= {"g": scan["g"] / 100, "beta": scan["beta"] / 30} if kind == "delta" else {"A": scan["A"] / 30}
    pool = scan.states(3)
    y, state = scan.check(state=pool, slots=[2, -1])
    assert_same_bits(scan(state=pool, slots=[2, -1], state_out=pool, return_state=True), (y, state))


def test_a_long_sequence_with_one_large_delta_state(device):
    """Its parts are the shortest that keep the scratch memory small."""
    scan = Scan.random("delta", (1, 6500), device, torch.bfloat16, heads=1, groups=1, size=32, entries=128)
    (scan | {"g": scan["g"] / 100, "beta": scan["beta"] / 30}).check(state=scan.states(1))


@pytest.mark.sanitize
@every_kind
def test_padding_gives_zeros_and_other_slots_stay(kind, device, dtype):
    scan = Scan.random(kind, (2, 37), device, dtype)
    pool = scan.states(4)
    y, new_pool = scan.check(state=pool, slots=[3, -1])
    assert not y[1].any()
    assert_same_bits(new_pool[:3], pool[:3])
    y, new_pool = scan.check(state=pool, slots=[0, 1], slots_out=[-1, 2])
    assert not y[0].any()
    assert_same_bits(new_pool[[0, 1, 3]], pool[[0, 1, 3]])


@every_kind
def test_a_state_that_is_not_continued_is_never_read(kind, device):
    scan = Scan.random(kind, (3, 37), device, torch.bfloat16)
    pool = scan.states(3)
    pool[1] = torch.nan
    y, state = scan(state=pool, has_state=[True, False, True], return_state=True)
    assert_same_bits((y[1], state[1]), tuple(result[1] for result in scan(return_state=True)))


@every_kind
def test_sequences_may_share_a_prefix(kind, device):
    scan = Scan.random(kind, (3, 37), device, torch.bfloat16)
    pool = scan.states(4)
    expected = scan.check(state=pool, slots=[0, 0, 0], slots_out=[3, 1, 2])
    assert_same_bits(
        scan(state=pool, slots=[0, 0, 0], slots_out=[3, 1, 2], state_out=pool, return_state=True), expected
    )


@every_kind
def test_an_invariant_sequence_has_the_same_bits_packed_and_cut(kind, device, dtype):
    lengths = [2, 2400, 33]
    scan = Scan.random(
        kind, (sum(lengths),), device, dtype, heads=2, groups=1, size=None if kind == "mamba1" else 16
    )
    states, options = scan.states(3), {"batch_invariant": True, "return_state": True}
    y, new_states = scan(cu_seqlens=offsets_of(lengths, device), state=states, **options)
    for number, (start, end) in enumerate(pairwise([0, *accumulate(lengths)])):
        state, pieces = states[number : number + 1], []
        cuts = [cut for cut in (start, start + 32, start + 128) if cut < end]
        for first, last in pairwise([*cuts, end]):
            piece, state = scan.at(None, slice(first, last))(state=state, **options)
            pieces.append(piece[0])
        assert_same_bits((torch.cat(pieces), state[0]), (y[start:end], new_states[number]))


@pytest.mark.sanitize
@every_kind
def test_on_a_gpu_a_slot_out_of_range_gives_nan_and_changes_no_state(kind, cuda):
    scan = Scan.random(kind, (3, 37), cuda, torch.bfloat16, heads=8)
    pool, slots = scan.states(4), torch.tensor([4, 1, 2**40], device=cuda)
    before = pool.clone()
    for y in (
        scan(state=pool, slots=slots, state_out=pool),
        scan.at(slice(None), 0).update(pool, slots=slots),
    ):
        assert is_poison(y[[0, 2]])
        assert y[1].isfinite().all()
    assert_same_bits(pool[[0, 2, 3]], before[[0, 2, 3]])


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("offsets", [[200, 400, 3000], [0, 2900, 200], [0, 10, 3001]], ids=str)
def test_on_a_gpu_bad_offsets_give_nan_and_change_no_state(kind, offsets, cuda):
    scan = Scan.random(kind, (3000,), cuda, torch.bfloat16, heads=2)
    offsets, pool = torch.tensor(offsets, device=cuda), scan.states(2)
    before, out = pool.clone(), torch.zeros_like(scan.values)
    assert is_poison(scan(cu_seqlens=offsets, state=pool, state_out=pool, out=out))
    assert_same_bits(pool, before)
    assert is_poison(scan(cu_seqlens=offsets, state=pool, return_state=True)[1])


@every_kind
def test_rows_past_two_to_the_32_elements_equal_those_rows_alone(kind, large_gpu):
    """Of the outputs, and of a pool."""
    alone = Scan.random(
        kind,
        (1, 4096),
        large_gpu,
        torch.bfloat16,
        heads=2048 if kind == "mamba1" else 32,
        size=None if kind == "mamba1" else 64,
    )
    batch, state = 2**32 // alone.values.numel() + 1, alone.states(1, torch.bfloat16)
    pool = state.new_empty(2**32 // state.numel() + 1, *state.shape[1:])
    pool[-1] = state[0]
    many = alone.map_tokens(lambda array: array.expand(batch, *array.shape[1:]))
    slots = [-1] * (batch - 1) + [len(pool) - 1]
    y = many(state=pool, state_out=pool, slots=slots, batch_invariant=True)
    assert_same_bits((y[-1:], pool[-1:]), (alone(state=state, state_out=state, batch_invariant=True), state))
    step = alone.at(slice(None), 0)
    assert_same_bits((step.update(pool, slots=slots[-1:]), pool[-1:]), (step.update(state), state))
