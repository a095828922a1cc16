import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import FLOATS, LAYOUTS, Poisoned, is_poison, randn
from helpers.checks import assert_close, assert_same_bits, assert_within_one_unit, check, reference
from helpers.gradients import check_gradients, gradients, random_like

either_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
# Head sizes and turned pairs, which reach every access and every number of lanes.
SIZES = [
    (128, 64),
    (64, 16),
    (80, 16),
    (72, 36),
    (96, 12),
    (100, 50),
    (7, 2),
    (255, 127),
    (576, 32),
    (1024, 512),
    (1021, 3),
    (6, 0),
]


def tables(*shape, device, dtype=torch.float32):
    angles = 3 * randn(*shape, device=device)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def weights(size, device, dtype, names=("q_weight", "k_weight")):
    return {name: randn(size, device=device, dtype=dtype) for name in names}


@pytest.mark.sanitize
@either_pairing
@pytest.mark.parametrize("normed", [(), ("k_weight",), ("q_weight", "k_weight")], ids=len)
@pytest.mark.parametrize(("size", "pairs"), SIZES)
def test_results_and_gradients(size, pairs, normed, interleaved, device, dtype):
    q, k = (randn(2, 5, heads, size, device=device, dtype=dtype) for heads in (9, 2))
    options = (
        tables(5, pairs, device=device) | weights(size, device, dtype, normed) | {"interleaved": interleaved}
    )
    check("rope", q, k, **options)
    check_gradients("rope", q, k, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("normed", [(), ("q_weight", "k_weight")], ids=len)
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (72, 36), (1024, 32), (63, 30)])
def test_threads_that_take_many_heads_give_the_same_bits(size, pairs, normed, device):
    tokens = 2**18 // size + 1
    q, k = (randn(tokens, heads, size, device=device, dtype=torch.bfloat16) for heads in (15, 5))
    angles, options = tables(tokens, pairs, device=device), weights(size, device, torch.float32, normed)
    changes = random_like((q, k))

    def both_passes(some):
        arrays, named = [q[some], k[some]], {name: table[some] for name, table in angles.items()} | options
        found = gradients(sk.rope, arrays, named, [each[some] for each in changes])
        return *sk.rope(*arrays, **named), *found[:2]

    together = both_passes(slice(None))
    for some in (slice(3), slice(-3, None)):
        assert_same_bits(tuple(each[some] for each in together), both_passes(some))


@either_pairing
@pytest.mark.parametrize(("size", "pairs"), SIZES[:6])
def test_a_head_has_the_same_bits_in_any_layout_and_batch(size, pairs, interleaved, device, dtype):
    q, k = (randn(6, heads, size, device=device, dtype=dtype) for heads in (5, 2))
    for normed in ({}, weights(size, device, dtype)):
        arrays, options = tables(6, pairs, device=device) | normed, {"interleaved": interleaved}
        expected = sk.rope(q, k, **arrays, **options)
        for layout in LAYOUTS:
            moved = {name: layout(array) for name, array in arrays.items()}
            assert_same_bits(sk.rope(layout(q), layout(k), **moved, **options), expected)
        last = arrays | {name: arrays[name][5:] for name in ("cos", "sin")}
        assert_same_bits(sk.rope(q[5:, 3:4], k[5:], **last, **options)[0], expected[0][5:, 3:4])


def test_a_far_position_gets_the_tables_angle_rounded_once_and_the_other_columns_keep_their_bits(device):
    angles = torch.arange(16000.0, dtype=torch.float64)[:, None] * 1e4 ** -torch.linspace(0, 1, 32)
    cos, sin = (table.float().to(device) for table in (angles.cos(), angles.sin()))
    q = randn(1, 8, 128, device=device, dtype=torch.bfloat16)
    q[0, :, 64:67] = torch.tensor([-0.0, torch.inf, 1e-40])
    q.view(torch.int16)[0, :, 67] = 0x7FC5  # a NaN with a payload
    turned, nothing = sk.rope(q, None, cos, sin, positions=[15962])
    assert nothing is None
    assert_same_bits(turned[..., 64:], q[..., 64:])
    exact = reference("rope", q[..., :64], None, cos, sin, positions=[15962])[0]
    assert_same_bits(turned[..., :64].cpu(), torch.from_numpy(exact).bfloat16())


@either_pairing
def test_the_norm_is_rounded_with_the_turn(interleaved, device, dtype):
    q = randn(50, 4, 128, device=device, dtype=dtype)
    options = tables(50, 64, device=device) | weights(128, device, dtype, ["q_weight"])
    options |= {"weight_offset": 1.0, "interleaved": interleaved}
    assert_within_one_unit(sk.rope(q, None, **options)[0], reference("rope", q, None, **options)[0], 16)


@pytest.mark.parametrize("size", [64, 333])
@pytest.mark.parametrize(("scale", "eps"), [(1e30, 1e-6), (1e-30, 0.0)])
def test_heads_whose_squares_leave_float32(size, scale, eps, device):
    q = randn(3, 5, size, device=device, dtype=torch.bfloat16)
    q[1, 2] *= scale
    options = tables(3, 8, device=device) | weights(size, device, torch.float32, ["q_weight"])
    check("rope", q, q[:, :0], **options, eps=eps)


@pytest.mark.sanitize
@either_pairing
@pytest.mark.parametrize("pairs", [16, 32])
@pytest.mark.parametrize("normed", [(), ("q_weight", "k_weight")], ids=len)
def test_in_place_on_views_of_a_packed_projection(pairs, normed, interleaved, device, dtype):
    packed = randn(37, 13, 64, device=device, dtype=dtype)
    (q, k, v), before = packed.split([7, 3, 3], 1), packed.clone()
    options = tables(90, pairs, device=device) | weights(64, device, dtype, normed)
    options |= {"positions": torch.randint(90, (37,)).to(device), "interleaved": interleaved}
    expected = sk.rope(q, k, **options)
    results = sk.rope(q, k, **options, out=(q, k))
    assert results[0] is q
    assert_same_bits((*results, v), (*expected, before[:, 10:]))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 5), (3, 1), (3, 5)], ids=str)
@pytest.mark.parametrize("table_type", FLOATS, ids=str)
def test_tables_and_positions_broadcast_to_the_tokens(shape, table_type, device):
    q, k = (randn(3, 5, heads, 32, device=device, dtype=torch.float16) for heads in (4, 2))
    check("rope", q, k, **tables(*shape, 16, device=device, dtype=table_type))
    positions = torch.randint(9, shape).to(device)
    check("rope", q, k, **tables(9, 16, device=device, dtype=table_type), positions=positions)


@pytest.mark.parametrize("position", [-1, 9, 2**40])
def test_a_position_out_of_range(position, device):
    q, options = randn(3, 2, 32, device=device), tables(9, 8, device=device)
    out, positions = Poisoned(q).array, [1, position, 8]
    for given in [positions] + [torch.tensor(positions)] * (device == "cpu"):
        with pytest.raises(ValueError, match=rf"^rope: positions\[1\] is {position}, but .* rows, 9"):
            sk.rope(q, None, **options, positions=given, out=(out, None))
    assert is_poison(out)
    if device == "cuda":
        found = sk.rope(q, None, **options, positions=torch.tensor(positions, device=device))[0]
        assert is_poison(found[1, :, :16])
        assert_same_bits(found[::2], sk.rope(q[::2], None, **options, positions=[1, 8])[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"cos": (4, 32), "sin": (4, 32)},
            r"cos has shape \(4, 32\), but has a column for each pair, and a head of 32 has 16",
        ),
        ({"cos": (9, 16), "sin": (9, 16)}, r"without positions its leading axes must broadcast to \(4,\)"),
        ({"sin": (4, 8)}, r"sin has shape \(4, 8\), but cos's shape is \(4, 16\)"),
        ({"k": (4, 1, 16)}, "only in its heads"),
        ({"q": (4, 2, 1026)}, "the largest head size is 1024"),
        ({"k": None, "k_weight": (32,)}, "k_weight is given, but there is no k"),
    ],
)
def test_refusals(changes, message, device):
    shapes = {"q": (4, 2, 32), "k": (4, 1, 32), "cos": (4, 16), "sin": (4, 16)} | changes
    with pytest.raises(ValueError, match=f"^rope: .*{message}"):
        sk.rope(**{name: shape and randn(*shape, device=device) for name, shape in shapes.items()})


@pytest.mark.parametrize("used", [[0], [1]])
def test_gradients_through_one_result(used, device):
    q, k = (randn(300, heads, 64, device=device) for heads in (4, 2))
    check_gradients("rope", q, k, used=used, **tables(300, 32, device=device))
    check_gradients(
        "rope", q, k, used=used, **tables(300, 32, device=device), **weights(64, device, torch.float32)
    )


def test_gradients_without_keys(device):
    q, options = (
        randn(7, 3, 64, device=device),
        tables(7, 32, device=device) | weights(64, device, torch.float32, ["q_weight"]),
    )
    changes = random_like(q)
    alone = gradients(lambda *args, **kwargs: sk.rope(*args, **kwargs)[0], [q, None], options, changes)
    with_keys = gradients(sk.rope, [q, q], options, [*changes, None])
    assert_same_bits(alone[0], with_keys[0])
    assert_close(alone[1], with_keys[2].cpu().numpy())


def test_the_gradient_of_a_weight_over_many_tokens(device):
    q, k = (randn(3, 3001, heads, 64, device=device, dtype=torch.bfloat16) for heads in (7, 1))
    check_gradients("rope", q, k, **tables(3001, 32, device=device), **weights(64, device, torch.float32))


def test_heads_are_kept_for_the_backward_pass_only_with_their_weight(device):
    q, k = (randn(4, heads, 32, device=device).requires_grad_() for heads in (3, 2))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        sk.rope(q, k, **tables(4, 16, device=device), **weights(32, device, torch.float32, ["k_weight"]))
    assert k.shape in kept
    assert q.shape not in kept


def test_the_tables_have_no_gradient(device):
    q, options = randn(4, 3, 32, device=device), tables(4, 16, device=device)
    options["sin"].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"^rope: a gradient is needed, but sin has none"):
        sk.rope(q, None, **options)[0].sum().backward()


def test_the_reference_is_a_rotation_of_complex_numbers():
    x, angles = np.random.default_rng(0).normal(size=(5, 2, 8)), np.arange(20.0).reshape(5, 4)
    expected = (x.view(complex) * np.exp(1j * angles)[:, None]).view(float)
    np.testing.assert_allclose(
        sk.reference.rope(x, None, np.cos(angles), np.sin(angles), interleaved=True)[0], expected
    )
