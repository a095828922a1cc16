"""Finding a call's gradients, and comparing them with those of plain PyTorch."""

from unittest import mock

import numpy as np
import torch

import surekern as sk
from helpers import checks, scan_gradients, torch_definitions
from helpers.arrays import Poisoned, as_tuple, map_arguments, randn
from helpers.checks import assert_same_bits, reference
from surekern._frameworks import run

CONSTANTS = {"alibi_slopes", "cos", "sin"}


def leaves_of(args, kwargs):
    """The arguments that have a gradient, by position or name."""
    named = [*enumerate(args), *kwargs.items()]
    return {
        key: value
        for key, value in named
        if isinstance(value, torch.Tensor) and value.is_floating_point() and key not in CONSTANTS
    }


def requiring_gradients(args, kwargs):
    leaves = {key: value.detach().requires_grad_() for key, value in leaves_of(args, kwargs).items()}
    args = [leaves.get(position, value) for position, value in enumerate(args)]
    return args, {name: leaves.get(name, value) for name, value in kwargs.items()}


def random_like(results):
    return [randn(*result.shape, device=result.device, dtype=result.dtype) for result in as_tuple(results)]


def gradients(function, args, kwargs, of_results):
    """One for each of the leaves. A result whose gradient is None is not used."""
    args, kwargs = requiring_gradients(args, kwargs)
    pairs = zip(as_tuple(function(*args, **kwargs)), of_results, strict=True)
    used = [
        (result, given.to(result.dtype))
        for result, given in pairs
        if given is not None and result.requires_grad
    ]
    leaves = list(leaves_of(args, kwargs).values())
    if not used:
        return tuple(map(torch.zeros_like, leaves))
    results, given = zip(*used, strict=True)
    return torch.autograd.grad(results, leaves, given, materialize_grads=True)


def with_backward(wrapper):
    """Within this, `wrapper(operation, arguments)` stands in for the call of a backward pass."""
    return mock.patch("surekern._frameworks.gradients.run", wrapper)


def written_by(operation, arguments):
    """The results that a call makes, by name."""
    results = run(operation, dict(arguments))
    return {name: results[name] for name in operation.written if results[name] is not None}


def _run_twice(operation, arguments):
    """The second time into poisoned outputs, which must get the same bits and nothing beside."""
    results = written_by(operation, arguments)
    if not checks.repeats_calls:
        return arguments | results
    poisoned = {name: Poisoned(result) for name, result in results.items()}
    run(operation, arguments | {name: out.array for name, out in poisoned.items()})
    for name, out in poisoned.items():
        assert_same_bits(out.array, results[name])
        assert out.margins_are_intact()
    return arguments | results


def our_gradients(name, args, kwargs, of_results):
    with with_backward(_run_twice):
        return gradients(getattr(sk, name), args, kwargs, of_results)


def in_float64(args, kwargs):
    return map_arguments(
        lambda v: v.double() if torch.is_tensor(v) and v.is_floating_point() else v, args, kwargs
    )


def assert_accurate(found, name, args, kwargs, of_results, any_size=False):
    """At most twice the error of plain PyTorch in the same types, plus one unit in the last place of the
    largest value. With `any_size` there is room for arrays so small that plain PyTorch is right by luck: 4
    epsilons of that gradient's own largest value, and float32's rounding of what may have cancelled.
    The scans have a measure of their own."""
    if name in scan_gradients.SCANS:
        return scan_gradients.assert_accurate(found, name, args, kwargs, of_results, any_size)
    function = getattr(torch_definitions, name)
    doubles = in_float64(args, kwargs)
    exact, yardsticks = (
        gradients(function, *doubles, of_results),
        gradients(function, args, kwargs, of_results),
    )
    scale = max(
        (float(value.abs().max()) for value in (*exact, *of_results) if value is not None and value.numel()),
        default=0,
    )
    for key, ours, yardstick, expected in zip(leaves_of(args, kwargs), found, yardsticks, exact, strict=True):
        assert (ours.shape, ours.dtype) == (yardstick.shape, yardstick.dtype)
        if expected.numel() == 0:
            continue
        error, plain_error = (float((value.double() - expected).abs().max()) for value in (ours, yardstick))
        largest, limits = float(expected.abs().max()), torch.finfo(ours.dtype)
        last_place = limits.eps * 2.0 ** np.floor(np.log2(max(largest, limits.tiny)))
        allowed = 2 * plain_error + last_place
        if name.endswith("attention") and largest < 1e-12 * scale:
            # A query with one key has a gradient of 0, which on tensor cores is a difference of two sums.
            allowed += 2.0**-18 * scale
        if any_size:
            allowed += 4 * max(limits.eps, torch.finfo(args[0].dtype).eps) * largest + 2.0**-15 * scale
        assert error <= allowed, f"the gradient of argument {key}"
    return None


def check_gradients(name, *args, used=None, **kwargs):
    """Through the results whose numbers are `used`, by default all. Returns the gradients."""
    of_results = random_like(getattr(sk, name)(*args, **kwargs))
    of_results = [
        value if used is None or number in used else None for number, value in enumerate(of_results)
    ]
    found = our_gradients(name, args, kwargs, of_results)
    assert_accurate(found, name, args, kwargs, of_results)
    return found


def assert_plain_is_the_reference(name, args, kwargs):
    doubles = in_float64(args, kwargs)
    results = as_tuple(getattr(torch_definitions, name)(*doubles[0], **doubles[1]))
    for result, expected in zip(results, as_tuple(reference(name, *doubles[0], **doubles[1])), strict=True):
        np.testing.assert_allclose(result.cpu().numpy(), expected, rtol=1e-9, atol=1e-9)
