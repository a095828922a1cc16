import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, randn
from helpers.checks import assert_same_bits
from helpers.gradients import check_gradients, our_gradients, random_like

NORMS = ["rms_norm", "layer_norm", "add_rms_norm", "add_layer_norm", "gated_rms_norm"]
every_norm = pytest.mark.parametrize("name", NORMS)


def arguments(name, *shape, **where):
    rows = [randn(*shape, **where) for _ in range(1 if name in NORMS[:2] else 2)]
    return [*rows, *(randn(shape[-1], **where) for _ in range(1 if name == "gated_rms_norm" else 2))]


@pytest.mark.sanitize
@every_norm
@pytest.mark.parametrize(
    ("rows", "width"), [(70, 40), (19, 111), (30, 768), (9, 4099), (5, 16384), (3, 70001)]
)
def test_each_way_to_share_a_row(name, rows, width, device):
    check_gradients(name, *arguments(name, rows, width, device=device, dtype=torch.bfloat16))


@every_norm
@pytest.mark.parametrize(
    ("rows", "width"),
    [
        *[(3001, 8), (700, 500), (600, 1024), (300, 3584), (280, 5120), (140, 8193), (200, 12288)],
        *[(50, 20001), (40, 40000), (20, 49152), (2, 2**18)],
    ],
)
def test_many_rows_to_a_block(name, rows, width, device, dtype):
    rows = rows if device == "cuda" else rows // 8 + 1
    check_gradients(name, *arguments(name, rows, width, device=device, dtype=dtype))


@given(name=st.sampled_from(NORMS), rows=st.integers(1, 40), width=st.integers(8, 3000), data=st.data())
def test_any_options_and_types(name, rows, width, data, device, dtype):
    torch.manual_seed(rows * width)
    groups = data.draw(st.integers(1, 3)) if name == "gated_rms_norm" else 1
    args = arguments(name, 2, rows, groups * width, device=device, dtype=dtype)
    options = {"eps": data.draw(st.sampled_from([1e-6, 0.1]))}
    if name == "gated_rms_norm":
        options |= {"group_size": width, "norm_first": data.draw(st.booleans())}
    else:
        options["weight_offset"] = data.draw(st.sampled_from([0.0, 1.0]))
    if name.startswith("add") and data.draw(st.booleans()):
        args[1] = args[1].float()
    for position, value in enumerate(args):
        if value.ndim == 1:
            column_type = data.draw(st.sampled_from([None, dtype, *FLOATS]))
            args[position] = column_type and value.to(column_type)
    used = data.draw(st.sampled_from([None, [0], [1]])) if name.startswith("add") else None
    check_gradients(name, *args, used=used, **options)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_100000_narrow_rows(name, device, dtype):
    check_gradients(name, *arguments(name, 100000, 16, device=device, dtype=dtype))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_a_bias_without_a_weight(name, device, dtype):
    x, _, bias = arguments(name, 50, 300, device=device, dtype=dtype)
    check_gradients(name, x, None, bias)


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [100, 2048, 16384, 30000, 70001])
def test_rows_far_from_zero_mean_among_others(width, device):
    x, weight, bias = arguments("layer_norm", 7, width, device=device)
    x[::2] += 1000
    check_gradients("layer_norm", x, weight, bias)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "width"), [(600, 4000), (200, 10000), (50, 40000)])
def test_a_block_takes_several_rows_that_need_one_sum_or_three(rows, width, device, dtype):
    args = arguments("add_layer_norm", rows if device == "cuda" else 8, width, device=device, dtype=dtype)
    args[0][::7] += 16
    check_gradients("add_layer_norm", *args)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("power", [-60, 62])
def test_squares_may_leave_the_range_of_float32(name, power, device):
    x, weight, _ = arguments(name, 5, 1000, device=device)
    changes = random_like(x)
    usual = our_gradients(name, (x, weight), {"eps": 0.0}, changes)
    grad_x, grad_weight = our_gradients(name, (x * 2.0**power, weight), {"eps": 0.0}, changes)
    torch.testing.assert_close((grad_x * 2.0**power, grad_weight), usual)


def test_the_gradient_of_a_float32_residual_is_not_rounded(device):
    x, residual, weight, _ = arguments("add_rms_norm", 9, 512, device=device, dtype=torch.bfloat16)
    grad_x, grad_residual, _ = check_gradients("add_rms_norm", x, residual.float(), weight)
    assert_same_bits(grad_x, grad_residual.bfloat16())
    assert not torch.equal(grad_x.float(), grad_residual)


@given(
    name=st.sampled_from(NORMS), width=st.integers(1, 9000) | st.sampled_from([64, 768, 4096]), data=st.data()
)
def test_a_row_has_the_same_bits_in_any_batch_and_layout(name, width, data, device, dtype):
    args = arguments(name, 13, width, device=device, dtype=dtype)
    changes = random_like(getattr(sk, name)(*args))
    whole = our_gradients(name, args, {}, changes)
    rows = slice(*sorted(data.draw(st.sets(st.integers(0, 13), min_size=2, max_size=2))))

    def moved(tensors):
        return [data.draw(st.sampled_from(LAYOUTS))(t[rows] if t.ndim == 2 else t) for t in tensors]

    for part, of_all in zip(our_gradients(name, moved(args), {}, moved(changes)), whole, strict=True):
        if part.ndim == 2:
            assert_same_bits(part.contiguous(), of_all[rows])


@every_norm
@pytest.mark.parametrize("shape", [(0, 64), (5, 0)])
def test_nothing_to_normalise_gives_zeros(name, shape, device):
    args = arguments(name, *shape, device=device)
    found = our_gradients(name, args, {}, random_like(getattr(sk, name)(*args)))
    assert_same_bits(found, tuple(map(torch.zeros_like, args)))
