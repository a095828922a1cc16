from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, either_order, randn
from helpers.checks import assert_same_bits
from helpers.gradients import assert_accurate, check_gradients, gradients, our_gradients, random_like
from helpers.programs import run_python

CONV = "causal_conv1d"


def arguments(*shape, width=4, **where):
    return [randn(*shape, **where), randn(shape[1], width, **where), randn(shape[1], **where)]


def check_in_order(order, x, *filters, **options):
    """The output's gradient has the memory order of x, as it does in a model."""
    args = order(x), *filters
    first, *rest = random_like(sk.causal_conv1d(*args, **options))
    changes = [order(first), *rest]
    assert_accurate(our_gradients(CONV, args, options, changes), CONV, args, options, changes)


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize("length", [1, 3, 8, 31, 248, 256, 257, 1025, 5000])
@pytest.mark.parametrize("with_state", [False, True])
def test_lengths_around_each_boundary(order, length, with_state, device):
    where = {"device": device, "dtype": torch.bfloat16}
    options = {"state": randn(3, 24, 3, **where), "return_state": True} if with_state else {}
    check_in_order(order, *arguments(3, 24, length, **where), activation="silu", **options)


@either_order
@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("activation", [None, "silu"])
def test_each_width(order, width, activation, device, dtype):
    check_in_order(
        order, *arguments(2, 136, 300, width=width, device=device, dtype=dtype), activation=activation
    )


@either_order
def test_a_large_batch(order, device, dtype):
    shape = (8, 1024, 2047) if device == "cuda" else (40, 8, 2047)
    check_in_order(order, *arguments(*shape, device=device, dtype=dtype), activation="silu")


@given(
    lengths=st.lists(st.integers(0, 9) | st.integers(0, 150), min_size=1, max_size=5),
    channels=st.sampled_from([5, 16, 133]),
    width=st.integers(1, 8),
    data=st.data(),
)
def test_any_sequences_states_and_slots(lengths, channels, width, data, device, dtype):
    torch.manual_seed(sum(lengths) + width)
    count, where = len(lengths), {"device": device, "dtype": dtype}
    options = {
        "activation": data.draw(st.sampled_from([None, "silu"])),
        "return_state": data.draw(st.booleans()),
    }
    if data.draw(st.booleans()):
        options["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], device=device)
        shape = sum(lengths) + data.draw(st.integers(0, 20)), channels
    else:
        shape = count, channels, lengths[0]
    x, weight, bias = arguments(*shape, width=width, **where)
    weight = weight.to(data.draw(st.sampled_from([dtype, *FLOATS])))

    def each(values):
        return data.draw(st.lists(values, min_size=count, max_size=count))

    if data.draw(st.booleans()):
        spare, rows = data.draw(st.integers(0, 3)), count + data.draw(st.integers(0, 2))
        options["state"] = randn(rows, channels, width - 1 + spare, **where)
        if rows > count or data.draw(st.booleans()):
            written = data.draw(st.permutations([-1, *range(rows)]))[:count]
            options["slots"] = written
            if options["return_state"] and data.draw(st.booleans()):
                options |= {"slots": each(st.integers(-1, rows - 1)), "slots_out": written}
        options["has_state"] = each(st.booleans()) if data.draw(st.booleans()) else None
        options["rewind"] = each(st.integers(0, spare)) if data.draw(st.booleans()) else None
    layout = data.draw(st.sampled_from(LAYOUTS))
    weight = weight[:, None] if data.draw(st.booleans()) else weight
    used = data.draw(st.sampled_from([None, [0], [1]])) if options["return_state"] else None
    check_gradients(CONV, layout(x), weight, bias if data.draw(st.booleans()) else None, used=used, **options)


@pytest.mark.sanitize
def test_a_batch_of_none_passes_the_states_gradient_through(device):
    x, weight, _ = arguments(0, 16, 9, device=device)
    state, slots = randn(2, 16, 3, device=device), torch.zeros(0, dtype=torch.int32, device=device)
    changes = random_like((x, state))
    options = {"state": state, "slots": slots, "return_state": True}
    _, of_weight, of_state = our_gradients(CONV, (x, weight), options, changes)
    assert not of_weight.any()
    assert_same_bits(of_state, changes[1])


@pytest.mark.sanitize
def test_what_lies_outside_the_sequences_may_be_nan(device, dtype):
    x, weight, bias = arguments(100, 16, width=3, device=device, dtype=dtype)
    state = randn(3, 16, 5, device=device, dtype=dtype)
    options = {
        "activation": "silu",
        "cu_seqlens": [0, 30, 70, 90],
        "slots": [2, -1, 0],
        "has_state": [1, 1, 0],
    }
    (change,) = random_like(x)
    expected = our_gradients(CONV, (x, weight, bias), {"state": state, **options}, [change])
    for unused in (x[30:70], x[90:], change[30:70], change[90:], state[:2], state[2, :, :3]):
        unused.fill_(torch.nan)
    found = our_gradients(CONV, (x, weight, bias), {"state": state, **options}, [change])
    assert_same_bits(found, expected)
    assert not found[0][30:70].any()
    assert not found[0][90:].any()


@given(length=st.integers(1, 600), width=st.integers(1, 8), data=st.data())
def test_a_sequence_has_the_same_gradient_in_any_batch_and_layout(length, width, data, device, dtype):
    x, *filters = arguments(3, 8, length, width=width, device=device, dtype=dtype)
    (change,), options = random_like(x), {"activation": "silu"}
    whole = our_gradients(CONV, (x, *filters), options, [change])[0]
    x, change = (data.draw(st.sampled_from(LAYOUTS))(tensor[1:2]) for tensor in (x, change))
    assert torch.equal(our_gradients(CONV, (x, *filters), options, [change])[0], whole[1:2])


def test_a_sequence_trains_in_pieces_as_it_does_whole(device):
    leaves = x, weight, bias = [value.requires_grad_() for value in arguments(2, 16, 50, device=device)]
    (change,), pieces, state = random_like(x), [], None
    for piece in x.split([20, 1, 2, 27], 2):
        y, state = sk.causal_conv1d(piece, weight, bias, activation="silu", state=state, return_state=True)
        pieces.append(y)
    whole = torch.autograd.grad(sk.causal_conv1d(x, weight, bias, activation="silu"), leaves, change)
    torch.testing.assert_close(torch.autograd.grad(torch.cat(pieces, 2), leaves, change), whole)


@pytest.mark.parametrize("shape", [(0, 8, 20), (2, 0, 20), (2, 8, 0)])
def test_nothing_to_convolve_gives_zeros(shape, device):
    args = arguments(*shape, device=device)
    assert_same_bits(our_gradients(CONV, args, {}, random_like(args[0])), tuple(map(torch.zeros_like, args)))


@either_order
def test_on_a_gpu_a_bad_slot_spoils_only_its_own_sequence(order, cuda):
    x, *filters = arguments(3, 16, 40, device=cuda)
    state, changes = randn(3, 16, 3, device=cuda), random_like(x)
    bad, padded = (
        our_gradients(
            CONV,
            (order(x), *filters),
            {"state": state, "slots": torch.tensor([2, slot, 0], device=cuda)},
            changes,
        )
        for slot in (2**40, -1)
    )
    assert bad[0][1].isnan().all()
    assert_same_bits((bad[0][::2], *bad[1:]), (padded[0][::2], *padded[1:]))


def test_many_readers_of_one_row_are_summed_before_rounding(device, dtype):
    sequences = 3000
    x, state = randn(sequences, 8, 2, device=device, dtype=dtype), randn(5, 8, 3, device=device, dtype=dtype)
    slots = torch.randint(-1, 4, (sequences,), device=device)
    weight = torch.full((8, 4), 0.5, device=device)
    found = gradients(sk.causal_conv1d, [x, weight], {"state": state, "slots": slots}, [torch.ones_like(x)])[
        2
    ]
    readers = torch.bincount(slots + 1, minlength=6)[1:, None, None]
    assert_same_bits(found, (readers * torch.tensor([0.5, 1, 1], device=device)).expand_as(state).to(dtype))


def test_the_backward_pass_with_a_million_slots_finishes(device):
    """A search for each row's readers would take over an hour."""
    code = f"""
        import torch, surekern as sk
        x, state, change = torch.randn(3, 10**6, 8, 3, device="{device}")
        slots, weight = torch.randperm(10**6, device=x.device), torch.randn(8, 4, device=x.device)
        gathered = sk.causal_conv1d(x, weight, state=state.requires_grad_()[slots])
        indexed = sk.causal_conv1d(x, weight, state=state, slots=slots)
        print(torch.equal(*(torch.autograd.grad(y, state, change)[0] for y in (gathered, indexed))))
    """
    assert run_python(code) == "True"
