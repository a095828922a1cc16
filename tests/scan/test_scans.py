"""The scans against the float64 recurrence, over sizes, options and layouts."""

import pytest
import torch

from helpers.arrays import padded, transposed
from helpers.checks import assert_same_bits
from helpers.scans import Scan, every_kind, every_option, every_other_layout, time_last, with_one_option


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("length", [0, 1, 5, 32, 33, 150])
def test_any_length_from_a_state(kind, length, device, dtype):
    scan = Scan.random(kind, (2, length), device, dtype)
    scan.check(state=scan.states(2))


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(
    ("size", "entries"), [(1, 1), (1, 13), (1, 40), (3, 16), (48, 100), (100, 48), (64, 128), (256, 256)]
)
def test_any_sizes_with_nan_after_every_row(kind, size, entries, device, dtype):
    scan = Scan.random(kind, (1, 70), device, dtype, heads=3, groups=1, size=size, entries=entries)
    state = scan.states(1)
    assert_same_bits(scan.map_tokens(padded).check(state=padded(state)), scan(state=state, return_state=True))


@pytest.mark.parametrize(
    ("kind", "heads", "size"),
    [("mamba2", 21, 64), ("mamba2", 9, 24), ("mamba2", 12, 144), ("delta", 12, 144), ("delta", 9, 40)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("entries", [64, 128])
def test_enough_sequences_for_the_widest_blocks_give_the_bits_of_one_alone(
    kind, heads, size, entries, dtype, device
):
    scan = Scan.random(kind, (16, 40), device, dtype, heads=heads, groups=3, size=size, entries=entries)
    before = scan.states(16)
    y, state = scan.check(state=before, batch_invariant=True)
    alone = scan.at(slice(7, 8))(state=before[7:8], batch_invariant=True, return_state=True)
    assert_same_bits(alone, (y[7:8], state[7:8]))


@pytest.mark.sanitize
def test_blocks_that_share_a_multiprocessor(cuda):
    scan = Scan.random("mamba2", (16, 140), cuda, torch.bfloat16, heads=18, groups=1, size=40, entries=128)
    scan.check(state=scan.states(16))


@every_kind
def test_a_head_takes_the_group_of_its_neighbours(kind, device):
    scan = Scan.random(kind, (1, 40), device, torch.bfloat16, heads=16, groups=4)
    shared = ("q", "k") if kind == "delta" else ("B", "C")
    ungrouped = scan | {name: scan[name].repeat_interleave(4, dim=2) for name in shared}
    assert_same_bits(scan.check(), ungrouped(return_state=True))


@pytest.mark.parametrize("kind", ["mamba2", "mamba1"])
@pytest.mark.parametrize("length", [5, 70])
@every_option
def test_each_option_of_the_selective_scan(kind, length, option, device, dtype):
    scan = Scan.random(kind, (2, length), device, dtype, heads=40 if kind == "mamba1" else 4)
    with_one_option(scan, option).check()


@pytest.mark.parametrize("options", [{}, {"g": None}, {"scale": 0.5}, {"g": None, "l2_norm": True}], ids=str)
def test_each_option_of_the_delta_rule(options, device, dtype):
    scan = Scan.random("delta", (2, 70), device, dtype)
    (scan | {"k": scan["k"] / 10, "l2_norm": False} | options).check()


@pytest.mark.sanitize
@every_kind
@every_other_layout
def test_the_layout_changes_no_bit(kind, layout, device, dtype):
    scan = Scan.random(kind, (2, 44), device, dtype, heads=40 if kind == "mamba1" else 4)
    state = scan.states(2, dtype)
    outs = {"out": layout(torch.full_like(scan.values, torch.nan)), "state_out": layout(scan.states(2))}
    moved = scan.map_tokens(layout)(state=layout(state), **outs, return_state=True)
    assert_same_bits(moved, scan(state=state, return_state=True))


def test_the_selective_scan_keeps_the_memory_order_of_x(device):
    scan = Scan.random("mamba1", (2, 40), device, torch.bfloat16).map_tokens(time_last)
    assert scan().stride()[:3] == scan["x"].stride()[:3]


@every_kind
def test_a_later_token_changes_no_earlier_bit(kind, device, dtype):
    scan = Scan.random(kind, (1, 512), device, dtype, heads=2)
    changed = scan.map_tokens(torch.clone)
    changed.map_tokens(lambda array: array[:, 400].mul_(3))
    before, after = scan(), changed()
    assert_same_bits(after[:, :400], before[:, :400])
    assert not torch.equal(after[:, 400], before[:, 400])


@every_kind
def test_a_state_of_the_inputs_type_is_rounded_once(kind, device):
    scan = Scan.random(kind, (2, 70), device, torch.bfloat16)
    state = transposed(scan.states(2, torch.bfloat16))
    y, exact = scan.check(state=state)
    assert exact.dtype == torch.float32
    assert_same_bits((scan(state=state, state_out=state), state), (y, exact.bfloat16()))
