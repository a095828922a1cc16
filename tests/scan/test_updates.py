"""One step or a few, in place."""

import pytest
import torch

from helpers.arrays import LAYOUTS, either_order, randn
from helpers.checks import assert_same_bits
from helpers.scans import Scan, assert_accurate, every_kind


@pytest.mark.sanitize
@every_kind
@either_order
@pytest.mark.parametrize(
    ("size", "entries"), [(None, None), (1, 12), (128, 128), (5, 7), (48, 100), (36, 256)]
)
@pytest.mark.parametrize("steps", [(), (11,)], ids=["one", "several"])
def test_any_sizes_and_types_of_state(kind, order, size, entries, steps, device, dtype):
    scan = Scan.random(
        kind, (3, *steps), device, dtype, heads=24 if kind == "mamba1" else 6, size=size, entries=entries
    )
    for state_type in {dtype, torch.float32}:
        scan.check_update(order(scan.states(4, state_type)), slots=[3, -1, 1])


def test_an_update_equals_the_last_token_of_a_scan(device):
    scan = Scan.random("mamba2", (1, 6), device, torch.float32, heads=2, size=4)
    scan |= {"D": torch.arange(1.0, 9.0, device=device).view(2, 4), "gate": randn(1, 6, 2, 4, device=device)}
    y, last_state = scan.check()
    _, state = scan.at(slice(None), slice(5))(return_state=True)
    last = scan.at(slice(None), 5).update(state)
    assert_accurate((last, state), (y[:, 5].cpu().numpy(), last_state.cpu().numpy()), torch.float32)


@every_kind
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
@pytest.mark.parametrize("entries", [None, 128])
def test_the_bits_depend_on_neither_the_batch_nor_the_layout_nor_the_cuts(
    kind, layout, entries, device, dtype
):
    scan = Scan.random(kind, (5, 3), device, dtype, heads=8, entries=entries)
    pool = scan.states(5)
    state = LAYOUTS[layout](pool[2:3])
    y = scan.update(pool)
    for step in range(3):
        assert_same_bits(scan.at(slice(2, 3), step).map_tokens(LAYOUTS[layout]).update(state), y[2:3, step])
    assert_same_bits(state, pool[2:3])


@pytest.mark.sanitize
@every_kind
def test_the_state_after_each_step_goes_to_its_own_row(kind, device, dtype):
    scan = Scan.random(kind, (3, 3), device, dtype)
    pool = scan.states(9)
    before = pool.clone()
    y = scan.check_update(pool, slots=[0, 4, -1], slots_out=[[0, 1, 2], [-1, 5, -1], [6, 7, 8]])
    assert not y[2].any()
    assert_same_bits(pool[[3, 4, 6, 7, 8]], before[[3, 4, 6, 7, 8]])
    # The first draft was accepted, so the next step goes on from its row.
    assert_same_bits(scan.at(slice(1), 2).update(pool, slots=[1]), y[:1, 2])


@every_kind
@pytest.mark.parametrize("steps", [1, 11])
def test_an_update_may_overwrite_its_values(kind, steps, device):
    scan = Scan.random(kind, (3, steps), device, torch.bfloat16, heads=8)
    state = scan.states(3)
    expected = scan.update(state.clone())
    assert_same_bits(scan.update(state, out=scan.values), expected)


@every_kind
def test_on_a_gpu_one_step_out_of_range_spoils_its_sequence(kind, cuda):
    scan = Scan.random(kind, (2, 2), cuda, torch.bfloat16)
    pool = scan.states(4)
    before = pool.clone()
    slots, slots_out = torch.tensor([0, 1], device=cuda), torch.tensor([[0, 4], [1, 3]], device=cuda)
    y = scan.update(pool, slots=slots, slots_out=slots_out)
    assert y[0].isnan().all()
    assert y[1].isfinite().all()
    assert_same_bits(pool[0], before[0])


def test_a_batch_that_gets_wider_blocks_has_the_bits_of_one_sequence(device):
    scan = Scan.random("delta", (128,), device, torch.bfloat16, heads=4, size=128, entries=128)
    pool = scan.states(128)
    state = pool[77:78].clone()
    y = scan.check_update(pool)
    assert_same_bits((scan.at(slice(77, 78)).update(state), state), (y[77:78], pool[77:78]))
