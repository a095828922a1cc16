"""The stand-in for PyTorch's attention function, against that function in float64."""

import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from helpers.arrays import FLOATS, randn
from helpers.checks import assert_same_bits
from surekern.nn import functional
from surekern.nn.functional import scaled_dot_product_attention as ours

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")
# Of query, key and value.
HEADS = [(4, 4, 4), (4, 1, 1), (1, 3, 3), (3, 1, 3), (1, 1, 2), (1, 1, 1)]
GROUPED_HEADS = [(4, 2, 2), (6, 2, 3), (4, 2, 1), (4, 4, 2), (2, 2, 2)]
MASKS = [None, "boolean", "additive", "upper_left", "lower_right"]


def random_call(seed, device):
    """The tensors, and the other keywords."""
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def shrunk(shape, least):
        """A shape that broadcasts to this one."""
        sizes = [size if draw.random() < 0.75 else 1 for size in shape]
        return sizes[draw.choice([0, 0, draw.randint(0, len(sizes) - least)]) :]

    dtype, kind, is_grouped = draw.choice(FLOATS), MASKS[seed % len(MASKS)], draw.random() < 0.4
    batch, heads = (
        draw.choice([(), (2,), (3,), (2, 3), (2, 1, 2)]),
        draw.choice(GROUPED_HEADS if is_grouped else HEADS),
    )
    length, keys = draw.choice([(1, 9), (5, 5), (4, 11), (11, 4), (70, 130)])
    size, value_size = draw.choice([(16, 16), (64, 64), (7, 12)])
    is_flat = not is_grouped and draw.random() < 0.1
    tensors = []
    for count, last in zip(heads, [(length, size), (keys, size), (keys, value_size)], strict=True):
        leading = () if is_flat else (*shrunk(batch, 0), count)
        tensors.append(randn(*leading, *last, device=device, dtype=dtype))
    of_keys = (*tensors[1].shape[:-3], 1) if is_grouped else tensors[1].shape[:-2]
    scores = (*torch.broadcast_shapes(tensors[0].shape[:-2], of_keys), length, keys)
    options = {"scale": draw.choice([None, 0.3]), "enable_gqa": is_grouped}
    if kind in ("upper_left", "lower_right"):
        options["attn_mask"] = (causal_upper_left if kind == "upper_left" else causal_lower_right)(
            length, keys
        )
    else:
        options["is_causal"] = draw.random() < 0.4
    if kind == "boolean":
        options["attn_mask"] = randn(*shrunk(scores, 2), device=device) > -0.5
    if kind == "additive":
        tensors.append(randn(*shrunk(scores, 2), device=device, dtype=draw.choice([dtype, torch.float32])))
    return tensors, options


def in_float64(q, k, v, attn_mask=None, is_causal=False, **options):
    """PyTorch's plain formula, with every kind of mask as one additive mask."""
    length, keys = q.shape[-2], k.shape[-2]
    seen = torch.ones(length, keys, dtype=torch.bool, device=q.device)
    if hasattr(attn_mask, "variant"):
        seen, attn_mask = seen.tril(keys - length if attn_mask.variant.name == "LOWER_RIGHT" else 0), None
    if is_causal:
        seen = seen.tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen, attn_mask = seen & attn_mask, None
    mask = torch.where(seen, q.new_zeros(()) if attn_mask is None else attn_mask, -torch.inf)
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)


def results(function, tensors, options, given_type=None):
    """The result, and each tensor's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves, **options)
    given = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(given_type or out.dtype)
    return out, *torch.autograd.grad(out, leaves, given.to(out))


@pytest.mark.parametrize("seed", range(200))
def test_results_and_gradients(seed, device):
    tensors, options = random_call(seed, device)
    dtype = tensors[0].dtype
    found = results(ours, tensors, options)
    assert [each.dtype for each in found] == [dtype, *(tensor.dtype for tensor in tensors)]
    expected = results(in_float64, [tensor.double() for tensor in tensors], options, dtype)
    for actual, wanted in zip(found, expected, strict=True):
        # Where a gradient's terms cancel, its error is still of their size.
        largest = max(float(each.detach().abs().max()) for each in (wanted, expected[-1], torch.ones(())))
        tolerance = max(4 * torch.finfo(dtype).eps, 2e-5) * largest
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=tolerance)


def test_a_term_that_all_keys_share_has_a_gradient_of_zero(device):
    tensors = [
        randn(*shape, device=device, dtype=torch.float16) for shape in [(2, 4, 70, 64)] * 3 + [(4, 1, 1)]
    ]
    assert not results(ours, tensors, {})[-1].any()


@pytest.mark.parametrize("seed", range(10))
def test_compiles_whole(seed, device):
    torch.compiler.reset()
    tensors, options = random_call(seed, device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, tensors, options), results(ours, tensors, options))


def test_compiles_once_for_any_length(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, (batch, length, keys) in (("default", (3, 5, 7)), ("fail_on_recompile", (6, 10, 19))):
        q, k, v = (randn(batch, h, n, 16, device=device) for h, n in ((4, length), (2, keys), (2, keys)))
        options = {"attn_mask": randn(length, keys, device=device), "is_causal": True, "enable_gqa": True}
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(q, k, v, **options), ours(q, k, v, **options))


def test_dropout_zeroes_weights_and_follows_the_seed(device):
    q, k = (randn(2, 3, 4, 32, 32, device=device) for _ in range(2))
    v = torch.eye(32, device=device).requires_grad_()  # so the result is the weights
    weights, dropped = ours(q, k, v), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        dropped.append(ours(q, k, v, None, 0.25))
    assert torch.equal(dropped[0], dropped[1])
    assert not torch.equal(dropped[0], dropped[2])
    is_kept = dropped[0] != 0
    assert float(is_kept.float().mean()) == pytest.approx(0.75, abs=0.015)
    assert all(is_kept.diff(dim=axis).any() for axis in range(5))
    torch.testing.assert_close(dropped[0], weights * is_kept / 0.75, rtol=1e-4, atol=1e-6)
    (gradient,) = torch.autograd.grad(dropped[0].sum(), v)
    torch.testing.assert_close(gradient[:, 0], dropped[0].sum((0, 1, 2, 3)), rtol=1e-4, atol=1e-4)


def test_views_are_not_copied(device, monkeypatch):
    calls, attention = [], functional._attention
    monkeypatch.setattr(
        functional, "_attention", lambda *a, **k: calls.append((*a, k["mask"])) or attention(*a, **k)
    )
    packed, shared = randn(2, 3, 5, 3, 4, 16, device=device), randn(1, 5, 16, device=device)
    q, k, v = packed.permute(3, 0, 1, 4, 2, 5)
    mask = randn(1, 1, 4, 1, 5, device=device)
    for given in [(q, k, v, mask), (q, shared, v, mask[0]), (q[0], k[0, :1, :2], shared, mask[0, 0])]:
        out = ours(*given, enable_gqa=True)
        assert [each.data_ptr() for each in calls.pop()] == [each.data_ptr() for each in given]
        assert out.transpose(-3, -2).is_contiguous()


def test_autocast(device):
    tensors = [randn(2, 4, 9, 16, device=device) for _ in range(3)]
    with torch.autocast(device, torch.bfloat16):
        found = ours(*tensors, is_causal=True)
    assert_same_bits(found, ours(*(tensor.bfloat16() for tensor in tensors), is_causal=True))


@pytest.mark.parametrize("axis", range(4))
def test_empty_axes(axis, device):
    batch, heads, length, keys = (0 if axis == place else 2 for place in range(4))
    q, k = randn(3, batch, heads, length, 8, device=device), randn(batch, heads, keys, 8, device=device)
    assert torch.equal(ours(q, k, k), torch.zeros_like(q))


def test_replays_in_a_graph(cuda):
    q, k = (randn(2, 1, heads, n, 64, device=cuda, dtype=torch.float16) for heads, n in ((4, 5), (2, 9)))
    options = {"attn_mask": randn(5, 9, device=cuda) > -1, "is_causal": True, "enable_gqa": True}
    ours(q, k, k, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(q, k, k, **options)
    q.normal_()
    graph.replay()
    assert_same_bits(out, ours(q, k, k, **options))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_errors():
    q, k = torch.ones(2, 4, 3, 8), torch.ones(2, 4, 5, 8)
    for arguments, options, message in [
        ((q[0, 0, 0], k, k), {}, r"query has shape \(8,\)"),
        ((q, k[:, :2], k[:, :2]), {}, "key has 2 heads, but that must be 1 or, without enable_gqa=True, 4"),
        ((q, k, k[:, :3]), {"enable_gqa": True}, "value has 3 heads, but that must divide the query's 4"),
        ((q, k, torch.ones(3, 4, 5, 8)), {}, r"batch axes \(2,\), \(2,\), \(3,\), which do not broadcast"),
        (
            (q, k, k, torch.ones(5, 3)),
            {},
            r"attn_mask has shape \(5, 3\), but must broadcast to \(2, 4, 3, 5\)",
        ),
        ((q[0], k[0], k[0], torch.ones(1, 4, 3, 5)), {}, r"must broadcast to \(4, 3, 5\)"),
        ((q, k, k, causal_upper_left(3, 5)), {"is_causal": True}, "is_causal must be False"),
        ((q, k, k, causal_lower_right(3, 4)), {}, r"for the lengths \(3, 4\), but they are \(3, 5\)"),
        ((q, k, k), {"dropout_p": 1.5}, "dropout is 1.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours(*arguments, **options)
    for layout in (torch.strided, torch.jagged):
        with pytest.raises(TypeError, match="key is a nested tensor"):
            ours(q, torch.nested.nested_tensor([k[0, :3], k[0]], layout=layout), k)
    with pytest.raises(TypeError, match="value is of type ndarray"):
        ours(q, k, k.numpy())
