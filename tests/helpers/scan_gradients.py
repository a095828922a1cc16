"""The scans' measure of accuracy for gradients, against float64 autograd of the recurrence."""

import inspect
from functools import partial

import torch

from helpers import torch_definitions

SCANS = ("selective_scan", "gated_delta_rule")
# Each is one sum over all tokens.
SUMS = ("A", "D", "dt_bias")


def in_segments(name, segments, **arguments):
    """The recurrence over a long sequence, in few steps: its segments run side by side, as further heads."""
    function, is_delta = getattr(torch_definitions, name), name == "gated_delta_rule"
    beside = {
        key: value[0].unflatten(0, (segments, -1)).transpose(0, 1).flatten(1, 2)[None]
        if torch.is_tensor(value)
        else value
        for key, value in arguments.items()
    }
    _, (added,) = function(**beside, return_state=True)
    # What a segment without values does to the state that it is given.
    if is_delta:
        identity = torch.eye(added.shape[1], dtype=added.dtype).expand(1, len(added), -1, -1)
        probe = {"v": added.new_zeros(*beside["v"].shape[:-1], added.shape[1]), "state": identity}
    else:
        probe = {"x": torch.zeros_like(beside["x"]), "state": torch.ones_like(added)[None]}
    _, (transitions,) = function(**(beside | probe), return_state=True)
    state, starts = torch.zeros_like(added.chunk(segments)[0]), []
    for transition, more in zip(transitions.chunk(segments), added.chunk(segments), strict=True):
        starts.append(state)
        state = (transition @ state if is_delta else transition * state) + more
    y = function(**beside, state=torch.cat(starts)[None])
    return y[0].unflatten(1, (segments, -1)).transpose(0, 1).flatten(0, 1)[None]


def exact_gradients(name, arguments, of_results, segments=None):
    """By name. Those of the `SUMS` have a first axis for their terms: each token has its own copy."""
    leaves = {
        key: value.detach().cpu().double().requires_grad_()
        for key, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    given = dict(leaves)
    for key in leaves.keys() & SUMS:
        tokens = leaves["x"].shape[:-2]
        leaves[key] = leaves[key].detach().expand(tokens.numel(), *leaves[key].shape).requires_grad_()
        given[key] = leaves[key].unflatten(0, tokens)
        given["token_axes"] = len(tokens)
    function = partial(in_segments, name, segments) if segments else getattr(torch_definitions, name)
    results = function(**(arguments | given))
    pairs = zip(results if isinstance(results, tuple) else [results], of_results, strict=True)
    terms = [(result * change.cpu()).sum() for result, change in pairs if change is not None]
    loss = sum(terms) + sum(leaf[:0].sum() for leaf in leaves.values())
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))


def bound_for(*dtypes):
    return max(1e-4 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps for dtype in dtypes)


def root_mean_square(values):
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def assert_close_to(found, exact, dtype, least_size=0.0):
    """Both by name. A sum is measured against the magnitudes of its terms. A long one could then be far off,
    so they count for at most four times what terms of random signs would give, or the sum itself."""
    assert found.keys() == exact.keys()
    for key, ours in found.items():
        expected = exact[key].sum(0) if key in SUMS else exact[key]
        size = max(root_mean_square(expected), least_size)
        if key in SUMS:
            random_signs = root_mean_square(exact[key].square().sum(0).sqrt())
            size = max(min(root_mean_square(exact[key].abs().sum(0)), 4 * max(size, random_signs)), size)
        assert ours.shape == expected.shape
        limits = torch.finfo(ours.dtype)
        allowed = bound_for(dtype, ours.dtype) * size + limits.tiny * limits.eps
        assert root_mean_square(ours.cpu().double() - expected) <= allowed, f"the gradient of argument {key}"


def assert_accurate(found, name, args, kwargs, of_results, any_size=False):
    """With `any_size` there is room for a gradient that is all that is left of larger terms."""
    arguments = dict(zip(inspect.signature(getattr(torch_definitions, name)).parameters, args, strict=False))
    arguments |= kwargs
    exact = exact_gradients(name, arguments, of_results)
    found = dict(zip(exact, found, strict=True))
    assert all(ours.dtype == arguments[key].dtype for key, ours in found.items())
    dtype = arguments["v" if "v" in arguments else "x"].dtype
    least_size = 2.0**-8 * max(map(root_mean_square, exact.values())) if any_size else 0.0
    assert_close_to(found, exact, dtype, least_size)
