"""torch.func's transforms give autograd's gradients, which other tests compare with the definitions."""

import pytest
import torch
from torch import func

import surekern as sk
from helpers import torch_definitions
from helpers.arrays import as_tuple, randn
from helpers.cases import every_case_with_gradients
from helpers.checks import assert_same_bits
from helpers.gradients import gradients, leaves_of, random_like

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def of_leaves(case, args, kwargs):
    """The case as a function of the arrays that have a gradient, and those."""
    leaves = leaves_of(args, kwargs)

    def function(*arrays):
        given = dict(zip(leaves, arrays, strict=True))
        positional = [given.get(position, value) for position, value in enumerate(args)]
        return as_tuple(case.function(*positional, **{n: given.get(n, v) for n, v in kwargs.items()}))

    return function, tuple(leaves.values())


@every_case_with_gradients
def test_grad_and_vjp_have_autograds_bits(case, device):
    args, kwargs = case.arguments(device)
    results = case.call(args, kwargs)
    changes = tuple(random_like(results))
    expected = gradients(case.function, args, kwargs, changes)
    function, leaves = of_leaves(case, args, kwargs)

    primal, pull_back = func.vjp(function, *leaves)
    assert_same_bits(primal, results)
    assert_same_bits(pull_back(changes), expected)

    def loss(arrays):
        return sum((y * change).sum() for y, change in zip(function(*arrays), changes, strict=True))

    found, value = func.grad_and_value(loss)(leaves)
    assert_same_bits(found, expected)
    torch.testing.assert_close(value, loss(leaves), equal_nan=True)


@every_case_with_gradients
def test_vmap_of_grad_gives_each_examples_gradients(case, device):
    function, (first, *shared) = of_leaves(case, *case.arguments(device, torch.float32))
    examples = torch.stack([first, first.flip(-1)])
    of_one = func.grad(lambda arrays: function(*arrays)[0].sin().sum())
    mapped = torch.vmap(lambda example: of_one([example, *shared]))(examples)
    for number, example in enumerate(examples):
        torch.testing.assert_close([each[number] for each in mapped], of_one([example, *shared]))


def block(kernels, x, weight):
    heads = kernels.rms_norm(x, weight)[None, :, None]
    return kernels.attention(heads, heads, heads, causal=True).flatten()


@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        lambda f: func.grad(lambda x: torch.vmap(f)(torch.stack([x, 2 * x])).sin().sum()),
        lambda f: torch.compile(func.grad(lambda x: f(x).sin().sum()), fullgraph=True, backend="aot_eager"),
        # Only the outer level needs our gradient, which the inner one must let it record.
        lambda f: func.grad(lambda x: func.grad(lambda s: (s * f(x)).sin().sum())(x[0, 0].detach())),
    ],
    ids=["jacrev", "grad of vmap", "compiled", "within another grad"],
)
def test_transforms_compose(transform, device):
    x, weight = randn(3, 8, device=device), randn(8, device=device)
    ours, expected = (transform(lambda x, k=k: block(k, x, weight))(x) for k in (sk, torch_definitions))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_autograd_outside_sees_a_call_inside(device):
    x, weight = randn(3, 8, device=device), randn(8, device=device).requires_grad_()
    _, value = func.grad_and_value(lambda x: sk.rms_norm(x, weight).sum())(x)
    torch.testing.assert_close(torch.autograd.grad(value, weight)[0], sk.rms_norm(x).sum(0))


def test_what_has_no_gradient_raises(device):
    x = randn(8, device=device)
    inner = func.grad(lambda x: sk.rms_norm(x).sin().sum())
    for transformed, reason in [
        (func.grad(lambda x: inner(x).sum()), "no second derivative"),
        (func.hessian(lambda x: sk.rms_norm(x).sin().sum()), "no forward mode"),
        (func.grad(lambda x: sk.filtered_probs(x)[0]), "no backward pass"),
        (func.grad(lambda x: sk.rms_norm(x, out=torch.empty_like(x))[0]), "writes in place"),
    ]:
        with pytest.raises(NotImplementedError, match=reason):
            transformed(x)
