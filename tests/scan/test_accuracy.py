"""Long sequences, extreme decays and steps, and keys that repeat."""

import pytest
import torch

from helpers.checks import reference
from helpers.scans import NO_EXTRAS, Scan, assert_accurate, every_kind, with_log_decays, with_one_key


def assert_each_head_is_accurate(scan, results, expected):
    for head in range(scan.values.shape[-2]):
        ours, wanted = ((y[..., head, :], state[:, head]) for y, state in (results, expected))
        assert_accurate(ours, wanted, scan.values.dtype)


@every_kind
def test_no_drift_over_a_hundred_thousand_tokens(kind, device):
    """With no decay, weak ones and a usual one. All three types hold these inputs exactly."""
    sizes = {"size": 1, "entries": 16} if kind == "mamba1" else {"size": 8, "entries": 16}
    scan = Scan.random(kind, (1, 100_000), device, torch.float32, groups=1, **sizes)
    scan = scan.map_tokens(lambda array: (array * 32).round() / 32)
    scan = with_log_decays(scan, [0.0, -1e-5, -1e-3, -0.05])
    expected = reference(scan.name, **scan.arguments, return_state=True)
    shared = scan.arguments.keys() & {"x", "B", "C", "q", "k", "v"}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        typed = scan | {name: scan[name].to(dtype) for name in shared}
        for is_invariant in (False, True):
            assert_each_head_is_accurate(
                typed, typed(batch_invariant=is_invariant, return_state=True), expected
            )


@every_kind
def test_strong_decays_do_not_overflow(kind, device, dtype):
    scan = with_log_decays(Scan.random(kind, (1, 200), device, dtype), [-80.0, -20.0, -1e4, -torch.inf])
    state = scan.states(1)
    expected = reference(scan.name, **scan.arguments, state=state, return_state=True)
    assert_each_head_is_accurate(scan, scan(state=state, return_state=True), expected)


def test_a_g_of_minus_infinity_forgets_everything_and_only_there(device, dtype):
    scan = Scan.random("delta", (1, 100), device, dtype)
    scan["g"][:, [3, 40, 41, 64]] = -torch.inf
    y, _ = scan.check(state=scan.states(1) * 100)
    later = scan.at(slice(None), slice(3, None))
    assert_accurate(y[:, 3:], reference(later.name, **later.arguments), dtype)


@pytest.mark.parametrize("kind", ["mamba2", "mamba1"])
def test_a_tiny_step_has_no_floor(kind, device, dtype):
    scan = Scan.random(kind, (2, 50), device, dtype) | NO_EXTRAS
    scan |= {"dt": torch.full_like(scan["dt"], -11.5), "x": scan["x"] * 1000}
    scan.check()
    scan.at(slice(None), 0).check_update(scan.states(2).zero_())


@every_kind
def test_a_state_may_be_far_outside_the_range_of_float16(kind, device):
    scan = Scan.random(kind, (1, 70), device, torch.float16)
    query = "q" if kind == "delta" else "C"
    (scan | {query: scan[query] * 1e-3} | ({"scale": 1e-4} if kind == "delta" else {})).check(
        state=scan.states(1) * 1e6
    )


@pytest.mark.parametrize("beta", [1.0, 2.0])
@pytest.mark.parametrize("length", [64, 1000])
def test_one_key_again_and_again(beta, length, device, dtype):
    scan = Scan.random("delta", (1, length), device, dtype, heads=2, size=16, entries=128)
    with_one_key(scan, beta).check()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_reflections_which_never_forget_do_not_gather_errors(device, dtype):
    scan = Scan.random("delta", (1, 3000), device, dtype, heads=1, groups=1, size=16, entries=16)
    (scan | {"beta": torch.full_like(scan["beta"], 2.0), "g": None}).check()


def test_a_key_or_a_query_of_zeros_is_normalised_to_zeros(device, dtype):
    scan = Scan.random("delta", (1, 40), device, dtype)
    scan["k"][:, 7] = scan["q"][:, 9] = 0
    y, _ = scan.check()
    assert not y[:, 9].any()


@every_kind
def test_nan_in_a_decay_reaches_that_head_alone(kind, device, dtype):
    scan = Scan.random(kind, (1, 70), device, dtype)
    scan["g" if kind == "delta" else "dt"][0, 33, 1] = torch.nan
    y, state = scan(return_state=True)
    assert y[0, 33:, 1].isnan().all()
    assert state[0, 1].isnan().all()
    assert y[0, :32].isfinite().all()
    assert y[0, :, [0, 2, 3]].isfinite().all()
