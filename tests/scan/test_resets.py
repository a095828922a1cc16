"""The selective scan's `resets`, in both passes. Memories are long, so that a missed reset shows."""

import pytest
import torch

from helpers.checks import assert_same_bits, reference
from helpers.gradients import random_like
from helpers.scan_checks import check, check_last_of_copies, copies_of, found_for, with_state
from helpers.scans import Scan, assert_accurate, offsets_of, with_log_decays, with_long_memory, with_resets


def mamba2(tokens, resets, device, dtype, **sizes):
    return with_resets(with_long_memory(Scan.random("mamba2", tokens, device, dtype, **sizes)), resets)


def check_both_passes(scan, **sequences):
    scan.check(**sequences)
    return check(scan | sequences | {"return_state": True})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "resets",
    [[], [0], [31, 127, 256], [45, 289], range(0, 290, 2), range(290)],
    ids=["none", "first", "ends of chunks", "last", "every other", "all"],
)
def test_resets_at_any_tokens(resets, device, dtype):
    scan = mamba2((2, 290), resets, device, dtype, heads=2, size=24)
    check_both_passes(scan, state=scan.states(2))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("length", "size", "entries"), [(1, 64, 64), (3, 64, 64), (70, 1, 16), (140, 64, 128), (70, 8, 200)]
)
def test_resets_with_any_sizes_and_a_gate(length, size, entries, device, dtype):
    scan = mamba2((2, length), [length // 2], device, dtype, size=size, entries=entries)
    check_both_passes(scan | {"gate": torch.randn_like(scan.values)}, state=scan.states(2))


@pytest.mark.parametrize("entries", [64, 128])
def test_resets_in_a_batch_that_fills_a_gpu(entries, device, dtype):
    alone = mamba2((1, 140), [9, 100], device, dtype, heads=6, entries=entries)
    assert_accurate(copies_of(alone, 40)()[-1:], reference(alone.name, **alone.arguments), dtype)
    check_last_of_copies(alone, 40)


@pytest.mark.sanitize
def test_a_reset_cuts_a_long_sequence_even_without_decay(device, dtype):
    """A GPU splits its walks. The second head's state grows."""
    scan = mamba2((2, 2350), [1000], device, dtype, heads=2, groups=1, size=20, entries=13)
    scan = with_log_decays(scan, [0.0, 1e-4])
    check_both_passes(scan, state=scan.states(2))


@pytest.mark.sanitize
def test_resets_within_packed_sequences(device, dtype):
    """A GPU splits the long one, and gives a block two heads."""
    scan = mamba2((2400,), [3, 5, 1000, 2399], device, dtype, heads=24, groups=1, size=4, entries=4)
    scan = with_log_decays(scan, [-1e-4, -1e-3] * 12)
    check_both_passes(scan, state=scan.states(3), cu_seqlens=offsets_of([5, 0, 2390], device))


def test_no_value_and_no_gradient_crosses_a_reset(device, dtype):
    scan = with_state(mamba2((1, 300), [150], device, dtype), 1)
    louder = scan | {"x": scan["x"].clone(), "state": scan["state"] * 100}
    louder["x"][:, :150] *= 100
    (y, state), (other_y, other_state) = scan(), louder()
    assert_same_bits((y[:, 150:], state), (other_y[:, 150:], other_state))

    changes = random_like(scan())
    changes[0][:, :150] = 0
    found = found_for(scan, changes)
    assert not any(found[name][:, :150].any() for name in ("x", "B", "C"))
    assert not found["state"].any()


def test_the_layout_of_resets_changes_no_bit(device):
    scan = mamba2((2, 70), [9, 40], device, torch.bfloat16)
    resets = scan["resets"]
    for moved in (resets.T.contiguous().T, resets.repeat_interleave(2, 1)[:, ::2]):
        assert_same_bits((scan | {"resets": moved})(), scan())
