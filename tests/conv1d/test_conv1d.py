from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, either_order, offset, randn, transposed
from helpers.checks import assert_close, assert_same_bits, assert_within_one_unit, check, reference, run


def inputs(batch, channels, length, width, **where):
    return randn(batch, channels, length, **where), randn(channels, width, **where), randn(channels, **where)


@either_order
@pytest.mark.parametrize("width", range(1, 9))
@pytest.mark.parametrize("length", [1, 2, 9, 64, 131, 2100])
def test_matches_the_reference(order, width, length, device, dtype):
    x, weight, bias = inputs(2, 20, length, width, device=device, dtype=dtype)
    state = randn(2, 20, width - 1, device=device, dtype=dtype)
    y, _ = check("causal_conv1d", order(x), weight, bias, activation="silu", state=state, return_state=True)
    assert length == 1 or y.stride() == order(x).stride()
    check("causal_conv1d", order(x), weight)


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [9, 31, 127, 129, 500])
def test_many_short_rows_at_any_alignment(length, device, dtype):
    x, weight, bias = inputs(3, 88, length, 4, device=device, dtype=dtype)
    expected = check("causal_conv1d", x, weight, bias, activation="silu")
    assert_same_bits(sk.causal_conv1d(offset(x), weight, bias, activation="silu", out=offset(x)), expected)


def test_agrees_with_a_pytorch_conv1d_layer(device):
    layer = torch.nn.Conv1d(12, 12, 4, groups=12, padding=3).requires_grad_(False)
    x = torch.randn(2, 12, 50)
    y = sk.causal_conv1d(x.to(device), layer.weight.to(device), layer.bias.to(device), activation="swish")
    assert_close(y, torch.nn.functional.silu(layer(x)[..., :50]))


def check_every_use_of_state(x, weight, bias):
    state = randn(*x.shape[:2], 3, device=x.device, dtype=x.dtype)
    for given_state in (None, state):
        results = check(
            "causal_conv1d", x, weight, bias, activation="silu", state=given_state, return_state=True
        )
        assert_same_bits(
            run("causal_conv1d", x, weight, bias, activation="silu", state=given_state), results[0]
        )
    y = sk.causal_conv1d(x, weight, bias, activation="silu", state=state, state_out=state)
    assert_same_bits((y, state), results)


def check_packed_beside_dense(x, weight, bias):
    """The same sequence twice, around a short one."""
    state = randn(3, x.shape[1], 3, device=x.device, dtype=x.dtype)
    length = x.shape[2]
    tokens = torch.cat([x[0].T, x[0, :, :1].T, x[0].T])
    tokens = transposed(tokens) if x.stride(2) == 1 else tokens.contiguous()
    options = {"activation": "silu", "cu_seqlens": [0, length, length + 1, 2 * length + 1]}
    for given_state in (None, state):
        y, new_state = run(
            "causal_conv1d", tokens, weight, bias, **options, state=given_state, return_state=True
        )
        assert_same_bits(run("causal_conv1d", tokens, weight, bias, **options, state=given_state), y)
        for number, outputs in ((0, y[:length]), (2, y[-length:])):
            own = None if given_state is None else state[number, None]
            expected = sk.causal_conv1d(x, weight, bias, activation="silu", state=own, return_state=True)
            assert_same_bits((outputs.T[None], new_state[number, None]), expected)


@either_order
@pytest.mark.parametrize("length", [*range(1017, 1033), 2048])
@pytest.mark.parametrize(
    ("channels", "kind"), [(64, torch.float16), (4096, torch.bfloat16)], ids=["64", "4096"]
)
def test_state_survives_every_chunk_boundary(order, length, channels, kind, device):
    channels = min(channels, 4096 if device == "cuda" else 96)
    x, weight, bias = inputs(1, channels, length, 4, device=device, dtype=kind)
    check_every_use_of_state(order(x), weight, bias)
    check_packed_beside_dense(order(x), weight, bias)


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize("length", [2, 1019, 1024, 1025, 1026])
def test_short_and_odd_lengths_stay_in_bounds(order, length, device):
    x, weight, bias = inputs(1, 64, length, 4, device=device, dtype=torch.bfloat16)
    check_every_use_of_state(order(x), weight, bias)
    check_packed_beside_dense(order(x), weight, bias)


@pytest.mark.sanitize
@either_order
@pytest.mark.parametrize(("width", "state_length"), [(4, 3), (4, 4), (3, 2), (2, 3), (4, 8), (5, 4), (1, 0)])
@pytest.mark.parametrize(("channels", "steps"), [(37, None), (556, None), (556, 1), (40, 2), (37, 19)])
def test_update_uses_the_old_state_and_advances_it(order, width, state_length, channels, steps, device):
    where = {"device": device, "dtype": torch.float16}
    x, weight, bias = inputs(3, channels, steps or 1, width, **where)
    x, state = order(x) if steps else x[..., 0], order(randn(3, channels, state_length, **where))
    expected = reference("causal_conv1d_update", x, state, weight, bias, activation="silu", return_state=True)
    y, new_state = sk.causal_conv1d_update(
        x, state, weight, bias, activation="silu", return_state=True, out=x
    )
    assert y is x
    assert new_state is state
    assert_close(y, expected[0])
    assert_close(state, expected[1], rtol=0, atol=0)


@given(
    channels=st.sampled_from([1, 3, 8, 20, 33, 136]),
    width=st.integers(1, 8),
    extra_state=st.integers(0, 3),
    cuts=st.lists(
        st.one_of(st.integers(0, 6), st.integers(0, 150), st.integers(0, 1200)), min_size=1, max_size=5
    ),
    data=st.data(),
)
def test_any_cut_and_layout_has_the_bits_of_one_call(channels, width, extra_state, cuts, data, device, dtype):
    x, weight, bias = inputs(2, channels, max(cuts), width, device=device, dtype=dtype)
    state = randn(2, channels, width - 1 + extra_state, device=device, dtype=dtype)
    expected = check("causal_conv1d", x, weight, bias, activation="silu", state=state, return_state=True)
    first_state = state.clone()

    def moved(tensor):
        return data.draw(st.sampled_from([*LAYOUTS, lambda t: offset(transposed(t), 4)]))(tensor)

    pieces = []
    for start, end in pairwise([0, *sorted(cuts)]):
        piece, state, filters = moved(x[..., start:end]), moved(state), (moved(weight), moved(bias))
        if data.draw(st.booleans()):
            pieces.append(sk.causal_conv1d_update(piece, state, *filters, activation="silu"))
        else:
            options = {"activation": "silu", "state": state, "state_out": state, "out": moved(piece)}
            pieces.append(sk.causal_conv1d(piece, *filters, **options))
    assert_same_bits((torch.cat(pieces, -1), state), expected)
    alone = sk.causal_conv1d(x[1:], weight, bias, activation="silu", state=first_state[1:])
    assert_same_bits(alone, expected[0][1:])


@either_order
@pytest.mark.parametrize("state_length", [2, 3, 4])
def test_single_steps_have_the_bits_of_one_call(order, state_length, device, dtype):
    x, weight, bias = inputs(3, 264, 12, min(state_length + 1, 4), device=device, dtype=dtype)
    state = order(randn(3, 264, state_length, device=device, dtype=dtype))
    expected = sk.causal_conv1d(x, weight, bias, activation="silu", state=state, return_state=True)
    steps = [
        sk.causal_conv1d_update(step.contiguous(), state, weight, bias, activation="silu")
        for step in x.unbind(-1)
    ]
    assert_same_bits((torch.stack(steps, -1), state), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [8, 17, 63, 65, 129, 1030, 2055])
@pytest.mark.parametrize("width", [3, 8])
def test_rows_may_be_slices_at_any_alignment(length, width, device, dtype):
    x, weight, bias = inputs(2, 8, length + 9, width, device=device, dtype=dtype)
    for start in (0, 1, 4, 9):
        piece = x[..., start : start + length]
        expected = check("causal_conv1d", piece.contiguous(), weight, bias)
        guarded = torch.full_like(x, torch.nan)
        guarded[..., start : start + length] = piece
        assert_same_bits(run("causal_conv1d", guarded[..., start : start + length], weight, bias), expected)


@either_order
@pytest.mark.parametrize("filter_dtype", FLOATS, ids=str)
def test_the_filter_may_have_any_type(order, filter_dtype, device, dtype):
    _, weight, bias = inputs(1, 16, 1, 4, device=device, dtype=filter_dtype)
    check("causal_conv1d", order(randn(2, 16, 40, device=device, dtype=dtype)), weight, bias)


@either_order
@pytest.mark.parametrize("width", [2, 5])
def test_a_nan_reaches_only_as_far_as_the_filter(order, width, device, dtype):
    x, weight, bias = inputs(1, 8, 64, width, device=device, dtype=dtype)
    x[0, 3, 30] = torch.nan
    assert check("causal_conv1d", order(x), weight, bias).isnan().sum() == width


@either_order
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("magnitude", [1e-15, 1e-4, 1.0, 30.0, 1e15])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_16_bit_results_are_within_one_unit(order, kind, magnitude, activation, device):
    magnitude = min(max(magnitude, 1e-6), 1e3) if kind == torch.float16 else magnitude
    x, weight = randn(2, 64, 999, device=device, dtype=kind, scale=magnitude), randn(64, 4, device=device)
    bias = randn(64, device=device, scale=magnitude)
    y = sk.causal_conv1d(order(x), weight, bias, activation=activation)
    terms = [pad(x.double(), (3 - i, 0))[..., :999] * weight[:, i, None] for i in range(4)]
    largest = torch.stack([*terms, bias[:, None].expand(x.shape)]).abs().amax(0).cpu().numpy()
    assert_within_one_unit(y, reference("causal_conv1d", x, weight, bias, activation=activation), largest)


def test_silu_over_its_whole_range(device, dtype):
    x = torch.cat([torch.linspace(-30, 30, 4000), torch.tensor([-6e4, -200, 200, 6e4])]).to(device, dtype)
    check("causal_conv1d", x.view(1, 1, -1), x.new_ones(1, 1), activation="silu", atol=6e-8)


@either_order
@pytest.mark.parametrize("shape", [(0, 4, 9), (2, 0, 9), (2, 4, 0), (66000, 1, 9), (1, 66000, 9)], ids=str)
def test_empty_axes_and_long_ones(order, shape, device):
    x, weight, bias = inputs(*shape, 3, device=device)
    check(
        "causal_conv1d", order(x), weight, bias, state=randn(*shape[:2], 2, device=device), return_state=True
    )


@pytest.mark.parametrize("channels_last", [False, True])
def test_offsets_past_32_bits(channels_last, large_gpu):
    where = {"device": large_gpu, "dtype": torch.bfloat16}
    x = torch.empty(1, 524296, 8192, **where).mT if channels_last else torch.empty(1, 8192, 524296, **where)
    weight = randn(8192, 4, **where)
    y = sk.causal_conv1d(x.normal_(), weight)
    for channels in (slice(0, 4), slice(-4, None)):
        assert_same_bits(y[:, channels], sk.causal_conv1d(x[:, channels].contiguous(), weight[channels]))


def test_refusals_name_the_cause(device):
    x, weight, _ = inputs(2, 6, 10, 4, device=device)
    state = randn(2, 6, 3, device=device)
    before = state.clone()
    with pytest.raises(ValueError, match=r"weight has shape \(6, 9\), but its width must be from 1 to 8"):
        sk.causal_conv1d(x, randn(6, 9, device=device), return_state=True)
    with pytest.raises(ValueError, match=r"weight has shape \(6, 4\), but x has 10 channels"):
        sk.causal_conv1d(x.mT, weight)
    with pytest.raises(ValueError, match=r"state has shape \(2, 6, 2\), .* S at least 3"):
        sk.causal_conv1d_update(x, state[..., :2], weight)
    with pytest.raises(TypeError, match="state is float16, but x is float32"):
        sk.causal_conv1d(x, weight, state=state.half())
    with pytest.raises(ValueError, match="activation is 'relu', but must be None, 'silu' or 'swish'"):
        sk.causal_conv1d_update(x, state, weight, activation="relu")
    with pytest.raises(ValueError, match="out shares memory with x"):
        sk.causal_conv1d(x, weight, state=state, state_out=state, out=x)
    assert_same_bits(state, before)
