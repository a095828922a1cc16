"""Packed sequences, slots and rewinding."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import LAYOUTS, Poisoned, either_order, is_poison, randn
from helpers.checks import assert_close, assert_same_bits, check, reference, run


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


@given(
    lengths=st.lists(st.one_of(st.integers(0, 9), st.integers(0, 300)), max_size=6),
    spare_tokens=st.sampled_from([0, 1, 40]),
    channels=st.sampled_from([1, 8, 37, 136]),
    width=st.integers(1, 8),
    extra_state=st.integers(0, 4),
    data=st.data(),
)
def test_a_packed_sequence_has_the_bits_that_it_has_alone(
    lengths, spare_tokens, channels, width, extra_state, data, device, dtype
):
    where, count = {"device": device, "dtype": dtype}, len(lengths)
    offsets = [0, *accumulate(lengths)]

    def each(values):
        return data.draw(st.lists(values, min_size=count, max_size=count))

    def moved(tensor):
        return data.draw(st.sampled_from(LAYOUTS))(tensor)

    rows = data.draw(st.permutations(range(count + 2)))
    slots = [-1 if pads else row for pads, row in zip(each(st.sampled_from([0, 0, 1])), rows, strict=False)]
    has_state, rewind = each(st.booleans()), each(st.integers(0, extra_state))
    x, state = (
        randn(offsets[-1] + spare_tokens, channels, **where),
        randn(count + 2, channels, width - 1 + extra_state, **where),
    )
    filters = randn(channels, width, **where), randn(channels, **where)

    expected_y, expected_state = torch.zeros_like(x), state.clone()
    x[offsets[-1] :] = torch.nan
    for (start, end), slot, reads, forgotten in zip(pairwise(offsets), slots, has_state, rewind, strict=True):
        if slot < 0:
            x[start:end] = torch.nan
            continue
        past = torch.nn.functional.pad(state[slot, None], (forgotten, 0))[..., : state.shape[2]]
        if not reads:
            past, state[slot] = torch.zeros_like(past), torch.nan
        y, new = sk.causal_conv1d(
            x[start:end].T[None], *filters, activation="silu", state=past, return_state=True
        )
        expected_y[start:end], expected_state[slot] = y[0].T, new[0]

    options = {
        "activation": "silu",
        "cu_seqlens": integers(offsets, device),
        "has_state": integers(has_state, device, torch.bool),
        "slots": integers(slots, device, torch.int64),
        "rewind": integers(rewind, device),
    }
    results = sk.causal_conv1d(moved(x), *filters, **options, state=moved(state), return_state=True)
    assert_same_bits(results, (expected_y, expected_state))
    for actual, wanted in zip(
        results,
        reference("causal_conv1d", x, *filters, **options, state=state, return_state=True),
        strict=True,
    ):
        assert_close(actual, wanted)
    state, out = moved(state), moved(Poisoned(x).array)
    sk.causal_conv1d(moved(x), *filters, **options, state=state, state_out=state, out=out)
    assert_same_bits((out, state), results)


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize("length", [1, 5, 300])
def test_a_shared_prefix_is_read_by_many_and_written_elsewhere(order, length, device):
    where = {"device": device, "dtype": torch.bfloat16}
    x, weight, state = (
        order(randn(4, 40, length, **where)),
        randn(40, 4, **where),
        order(randn(6, 40, 3, **where)),
    )
    x[2] = torch.nan
    options = {"state": state, "slots": [5, 5, -1, 0], "slots_out": [1, 3, 2, 0]}
    expected_y, expected_state = reference("causal_conv1d", x, weight, **options, return_state=True)
    y = sk.causal_conv1d(x, weight, **options, state_out=state, out=Poisoned(x).array)
    assert_close(y, expected_y)
    assert_close(state, expected_state, rtol=0, atol=0)


def test_state_out_may_have_other_rows_and_keeps_those_not_named(device):
    x, weight, state = (
        randn(2, 8, 20, device=device),
        randn(8, 4, device=device),
        randn(2, 8, 3, device=device),
    )
    pool = Poisoned(randn(7, 8, 3, device=device)).array
    for given_state in (None, state):
        sk.causal_conv1d(x, weight, state=given_state, state_out=pool, slots_out=[6, 2])
        assert_same_bits(pool[[6, 2]], x[..., -3:])
        assert is_poison(pool[[0, 1, 3, 4, 5]])
    assert not sk.causal_conv1d(x, weight, state_out=pool, slots_out=[-1, 2])[0].any()


@either_order
@given(width=st.integers(1, 8), drafts=st.integers(1, 5), data=st.data())
def test_rewinding_forgets_rejected_drafts(order, width, drafts, data, device, dtype):
    """Speculative decoding: each round proposes `drafts` steps, of which the first few are kept."""
    where = {"device": device, "dtype": dtype}
    weight, state = randn(16, width, **where), order(torch.zeros(3, 16, width - 1 + drafts - 1, **where))
    kept_inputs, kept_outputs, rewind = [[], []], [[], []], [0, 0]
    for _ in range(4):
        x = order(randn(2, 16, drafts, **where))
        y = sk.causal_conv1d_update(x, state, weight, activation="silu", slots=[2, 0], rewind=rewind)
        rewind = data.draw(st.lists(st.integers(0, drafts - 1), min_size=2, max_size=2))
        for sequence, rejected in enumerate(rewind):
            kept_inputs[sequence].append(x[sequence, :, : drafts - rejected])
            kept_outputs[sequence].append(y[sequence, :, : drafts - rejected])
    for inputs, outputs in zip(kept_inputs, kept_outputs, strict=True):
        assert_same_bits(
            torch.cat(outputs, -1),
            sk.causal_conv1d(torch.cat(inputs, -1)[None], weight, activation="silu")[0],
        )


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_rewind_longer_than_the_call_moves_the_state_back(order, steps, device):
    x, weight = order(randn(2, 8, steps, device=device)), randn(8, 2, device=device)
    state = order(randn(2, 8, 12, device=device))
    expected = reference("causal_conv1d_update", x, state, weight, rewind=[11, 4], return_state=True)
    assert_close(sk.causal_conv1d_update(x, state, weight, rewind=[11, 4]), expected[0])
    assert_close(state, expected[1], rtol=0, atol=0)


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize("steps", [1, 2])
def test_an_update_through_slots_leaves_other_rows_alone(order, steps, device, dtype):
    where = {"device": device, "dtype": dtype}
    x, weight, state = (
        order(randn(4, 136, steps, **where)),
        randn(136, 4, **where),
        order(randn(9, 136, 3, **where)),
    )
    x[1] = torch.nan
    slots = integers([7, -1, 0, -5], device)
    expected = reference("causal_conv1d_update", x, state, weight, slots=slots, return_state=True)
    assert_close(sk.causal_conv1d_update(x, state, weight, slots=slots, out=x), expected[0])
    assert_close(state, expected[1], rtol=0, atol=0)


@either_order
def test_many_sequences_of_which_some_are_long_padding(order, device):
    lengths = [i % 3 if i % 9000 else 500 for i in range(66000)]
    x, weight = order(randn(sum(lengths), 4, device=device)), randn(4, 4, device=device)
    offsets, slots = [0, *accumulate(lengths)], [i if i % 2000 else -1 for i in range(66000)]
    state = randn(66000, 4, 3, device=device)
    check("causal_conv1d", x, weight, cu_seqlens=offsets, state=state, slots=slots)


def test_no_sequences_at_all(device):
    x, weight = randn(30, 8, device=device), randn(8, 4, device=device)
    y, state = run("causal_conv1d", x, weight, cu_seqlens=[0], return_state=True)
    assert not y.any()
    assert state.shape == (0, 8, 3)
    pool = randn(5, 8, 3, device=device)
    before = pool.clone()
    assert sk.causal_conv1d_update(x[:0], pool, weight, slots=integers([], device)).shape == (0, 8)
    assert_same_bits(pool, before)


BAD_VALUES = [
    ("slots", 4, r"slots\[1\] is 4, but must be under state's number of rows, 4"),
    ("slots", 2**40, r"slots\[1\] is 1099511627776"),
    ("rewind", -1, r"rewind\[1\] is -1, but must be from 0 to S - \(W - 1\) = 1"),
    ("rewind", 2, r"rewind\[1\] is 2"),
]


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "value", "message"), BAD_VALUES)
@pytest.mark.parametrize("length", [1, 2, 200])
def test_a_bad_value_raises_or_spoils_only_its_own_sequence(name, value, message, length, device):
    x, weight, state = (
        randn(3, 8, length, device=device),
        randn(8, 4, device=device),
        randn(4, 8, 4, device=device),
    )
    good = {"slots": [3, 1, 0]} | ({"rewind": [1, 0, 0]} if name == "rewind" else {})
    expected_y, expected_state = sk.causal_conv1d(x, weight, state=state, **good, return_state=True)
    expected_state[1], before = state[1], state.clone()
    bad = {**good, name: [good[name][0], value, good[name][2]]}

    def call(**options):
        if length < 200:
            return sk.causal_conv1d_update(x, state, weight, **options)
        return sk.causal_conv1d(x, weight, state=state, state_out=state, **options)

    arrays = {key: integers(values, device, torch.int64) for key, values in bad.items()}
    for options in [bad] + [arrays] * (device == "cpu"):
        with pytest.raises(ValueError, match=message):
            call(**options)
    assert_same_bits(state, before)
    if device == "cuda":
        y = call(**arrays)
        assert is_poison(y[1])
        assert_same_bits((y[::2], state), (expected_y[::2], expected_state))


@pytest.mark.sanitize
@pytest.mark.parametrize("offsets", [[0, 90, 20, 50], [5, -7, 2**31 - 1, 3], [0, 10, 20, 51]], ids=str)
def test_bad_offsets_raise_or_stay_in_bounds(offsets, device):
    x, weight = randn(50, 8, device=device), randn(8, 4, device=device)
    out, state = Poisoned(x), Poisoned(randn(3, 8, 3, device=device))
    with pytest.raises(ValueError, match=r"cu_seqlens\[\d\] is "):
        sk.causal_conv1d(x, weight, cu_seqlens=offsets if device == "cuda" else integers(offsets, device))
    if device == "cuda":
        sk.causal_conv1d(
            x, weight, cu_seqlens=integers(offsets, device), state_out=state.array, out=out.array
        )
        assert out.margins_are_intact()
        assert state.margins_are_intact()


def test_refusals_name_the_cause(device):
    x, weight, state = (
        randn(3, 8, 20, device=device),
        randn(8, 4, device=device),
        randn(5, 8, 3, device=device),
    )
    before, in_place = state.clone(), {"state": state, "state_out": state}
    with pytest.raises(ValueError, match=r"slots\[0\] and slots\[2\] are both 4, but a row that is written"):
        sk.causal_conv1d_update(x, state, weight, slots=[4, 1, 4])
    with pytest.raises(ValueError, match=r"slots_out\[2\] is 1, but sequence 0 reads that row"):
        sk.causal_conv1d(x, weight, **in_place, slots=[1, 1, 1], slots_out=[2, 3, 1])
    with pytest.raises(
        ValueError, match=r"slots_out\[0\] is 5, but must be under state_out's number of rows, 5"
    ):
        sk.causal_conv1d(x, weight, **in_place, slots=[1, 1, 1], slots_out=[5, 3, 2])
    with pytest.raises(ValueError, match="without slots it needs a row for each of the 3 sequences"):
        sk.causal_conv1d(x, weight, state=state)
    with pytest.raises(TypeError, match=r"return_state is of type .*Tensor, but must be True or False"):
        sk.causal_conv1d(x, weight, return_state=weight)
    with pytest.raises(ValueError, match="slots_out is given, but there is no state_out"):
        sk.causal_conv1d(x, weight, slots_out=[0, 1, 2])
    with pytest.raises(ValueError, match=r"x has shape \(3, 8, 20\), but must be \(tokens, channels\)"):
        sk.causal_conv1d(x, weight, cu_seqlens=[0, 3])
    with pytest.raises(ValueError, match=r"has_state has shape \(2,\), but the batch has 3 sequences"):
        sk.causal_conv1d(x, weight, has_state=[True, False])
    assert_same_bits(state, before)
