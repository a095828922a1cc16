"""The norm modules, against PyTorch's in float64."""

import copy
import inspect
import pickle

import pytest
import torch

from helpers.arrays import randn, transposed
from helpers.checks import assert_same_bits
from surekern import nn

both_norms = pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
SETTINGS = [
    ("RMSNorm", {}),
    ("RMSNorm", {"eps": 1e-3}),
    ("RMSNorm", {"elementwise_affine": False}),
    ("LayerNorm", {}),
    ("LayerNorm", {"eps": 1e-3, "bias": False}),
    ("LayerNorm", {"elementwise_affine": False}),
]


def trained(name, shape, **settings):
    """Ours and PyTorch's, with the same random parameters."""
    ours, theirs = (getattr(package, name)(shape, **settings) for package in (nn, torch.nn))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def results(module, x, given):
    x = x.detach().requires_grad_()
    y = module(x)
    return y, *torch.autograd.grad(y, (x, *module.parameters()), given.to(y.dtype))


@pytest.mark.parametrize(("name", "settings"), SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("leading", "shape"), [((), 33), ((2, 3), [64]), ((4,), (3, 5, 8)), ((0,), (2, 8))], ids=str
)
def test_results_and_gradients(name, settings, leading, shape, device, dtype):
    ours, theirs = trained(name, shape, **settings, device=device, dtype=dtype)
    assert repr(ours) == repr(theirs)
    theirs.eps = theirs.eps or torch.finfo(torch.float32).eps
    x, given = (randn(*leading, *ours.normalized_shape, device=device, dtype=dtype) for _ in range(2))
    found = results(ours, transposed(x), given)
    for actual, expected in zip(found, results(theirs.double(), x.double(), given), strict=True):
        tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
        assert actual.dtype == dtype
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


def test_the_default_eps_is_pytorchs(device, dtype):
    ours, theirs = trained("RMSNorm", 64, device=device, dtype=dtype)
    x = randn(4, 64, device=device, dtype=dtype, scale=3e-4)  # whose squares are near float32's epsilon
    torch.testing.assert_close(ours(x), theirs(x), rtol=2e-2, atol=1e-3)


@both_norms
def test_signatures_are_pytorchs(name):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    assert inspect.signature(ours) == inspect.signature(theirs)
    assert list(inspect.signature(ours.forward).parameters) == list(
        inspect.signature(theirs.forward).parameters
    )


@both_norms
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("input_type", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_gives_pytorchs_type(name, input_type, device):
    ours, theirs = trained(name, 64, device=device)
    x = randn(4, 64, device=device, dtype=input_type)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(x), theirs(x), rtol=2e-2, atol=2e-2)


@both_norms
def test_compiles_for_any_batch(name, device):
    torch.compiler.reset()
    module, _ = trained(name, (4, 16), device=device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, rows in (("default", 3), ("fail_on_recompile", 7)):
        x, given = (randn(rows, 4, 16, device=device) for _ in range(2))
        with torch.compiler.set_stance(stance):
            assert_same_bits(results(compiled, x, given), results(module, x, given))


@both_norms
def test_copies_pickles_and_late_initialisation(name, device):
    module, _ = trained(name, (4, 16), device=device)
    late = getattr(nn, name)((4, 16), device="meta").to_empty(device=device)
    late.load_state_dict(module.state_dict())
    x = randn(3, 4, 16, device=device)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), late):
        assert type(other) is getattr(nn, name)
        assert_same_bits(other(x), module(x))


@both_norms
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_errors(name):
    module = getattr(nn, name)((4, 16), elementwise_affine=False)
    for shape in ((16, 4), (64,), (2, 8, 8)):
        with pytest.raises(ValueError, match=rf"^{name}: the input has shape .* end in the axes \(4, 16\)"):
            module(torch.ones(shape))
    with pytest.raises(TypeError, match="the input is a nested tensor"):
        module(torch.nested.nested_tensor([torch.ones(1, 4, 16), torch.ones(2, 4, 16)]))
    with pytest.raises(TypeError, match="float64"):
        module(torch.ones(4, 16, dtype=torch.float64))
