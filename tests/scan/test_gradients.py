"""The scans' gradients against float64 autograd of the recurrence."""

from itertools import pairwise

import pytest
import torch

import surekern as sk
from helpers.arrays import is_poison, padded
from helpers.checks import assert_same_bits
from helpers.gradients import gradients, leaves_of, random_like
from helpers.scan_checks import check, check_last_of_copies, found_for, with_state
from helpers.scan_gradients import SUMS, assert_close_to, exact_gradients
from helpers.scans import (
    NO_EXTRAS,
    WITH_TOKENS,
    Scan,
    every_kind,
    every_option,
    every_other_layout,
    offsets_of,
    with_log_decays,
    with_long_memory,
    with_one_key,
    with_one_option,
)

in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def of_head(found, head):
    """Without the keys' gradients, which a group shares."""
    axes = {"x": -2, "v": -2, "dt": -1, "g": -1, "beta": -1, "state": 1}
    return {name: found[name].select(axis, head) for name, axis in axes.items() if name in found}


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("length", [0, 1, 5, 64, 129, 290])
def test_any_length_from_a_state_and_through_the_new_one(kind, length, device, dtype):
    check(with_state(Scan.random(kind, (2, length), device, dtype), 2))


@every_kind
@pytest.mark.parametrize("used", ["outputs", "state"])
def test_through_one_result_and_from_no_state(kind, used, device, dtype):
    scan = with_long_memory(Scan.random(kind, (2, 140), device, dtype)) | {"return_state": True}
    of_outputs, of_state = random_like(scan())
    check(scan, [of_outputs, None] if used == "outputs" else [None, of_state])


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(
    ("size", "entries"), [(1, 1), (1, 13), (1, 40), (3, 16), (48, 100), (100, 48), (64, 128), (256, 256)]
)
def test_any_sizes_with_nan_after_every_row(kind, size, entries, device, dtype):
    length = 70 if size == 256 else 135
    scan = with_state(
        Scan.random(kind, (1, length), device, dtype, heads=3, groups=1, size=size, entries=entries), 1
    )
    changes = random_like(scan())
    moved = scan.map_tokens(padded) | {"state": padded(scan["state"])}
    assert_same_bits(
        *(
            tuple(each.values())
            for each in (check(moved, list(map(padded, changes))), found_for(scan, changes))
        )
    )


@pytest.mark.parametrize("kind", ["mamba2", "mamba1"])
@pytest.mark.parametrize("length", [5, 140])
@every_option
def test_each_option_of_the_selective_scan(kind, length, option, device, dtype):
    check(
        with_one_option(
            Scan.random(kind, (2, length), device, dtype, heads=40 if kind == "mamba1" else 4), option
        )
    )


@pytest.mark.parametrize("options", [{}, {"g": None}, {"scale": 0.5}, {"g": None, "l2_norm": True}], ids=str)
def test_each_option_of_the_delta_rule(options, device, dtype):
    scan = Scan.random("delta", (2, 140), device, dtype)
    check(scan | {"k": scan["k"] / 10, "l2_norm": False} | options)


def test_single_channels_with_one_decay_each(device, dtype):
    check(with_state(Scan.random("mamba2", (2, 70), device, dtype, heads=70, size=1, entries=16), 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("entries", [16, 5])
def test_many_blocks_of_channels_add_to_one_gradient_of_b_and_c(entries, device, dtype):
    check(Scan.random("mamba1", (1, 40), device, dtype, heads=2 * 560, groups=2, entries=entries))


def test_a_few_more_blocks_of_channels_than_a_gpu_holds(device, dtype):
    check(Scan.random("mamba1", (13, 35), device, dtype, heads=1100, groups=1, entries=3))


@pytest.mark.parametrize("lengths", [None, [3, 0, 2100, 40]], ids=["dense", "packed"])
def test_blocks_of_channels_keep_to_their_part_of_a_long_sequence(lengths, device):
    scan = Scan.random("mamba1", (2143,) if lengths else (2, 2143), device, torch.bfloat16, 70, 1, entries=4)
    check(with_long_memory(scan) | {"cu_seqlens": lengths and offsets_of(lengths, device)})


@every_kind
def test_a_head_takes_the_group_of_its_neighbours(kind, device, dtype):
    check(Scan.random(kind, (1, 140), device, dtype, heads=16, groups=4))


@pytest.mark.sanitize
@pytest.mark.parametrize(("kind", "size"), [("mamba2", 64), ("mamba2", 144), ("delta", 144)])
@pytest.mark.parametrize("entries", [64, 128])
@in_16_bits
@pytest.mark.parametrize("gpu", ["cuda", "smallest_gpu"])
def test_enough_sequences_for_the_widest_blocks(kind, size, entries, dtype, gpu, cuda, request):
    request.getfixturevalue(gpu)
    alone = with_state(
        Scan.random(kind, (1, 140), cuda, dtype, heads=6, groups=2, size=size, entries=entries), 1
    )
    check_last_of_copies(alone, 40)


@pytest.mark.sanitize
@every_kind
@every_other_layout
def test_the_layout_changes_no_bit(kind, layout, device, dtype):
    scan = with_state(Scan.random(kind, (2, 136), device, dtype, heads=40 if kind == "mamba1" else 4), 2)
    changes = random_like(scan())
    moved = found_for(scan.map_tokens(layout) | {"state": layout(scan["state"])}, list(map(layout, changes)))
    assert_same_bits(tuple(moved.values()), tuple(found_for(scan, changes).values()))


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("lengths", [[5, 12], [0, 140, 0, 1, 128], [4096, 1, 1, 1], [2] * 100], ids=len)
def test_each_packed_sequence_is_as_if_alone(kind, lengths, device):
    size = None if kind == "mamba1" else 16
    scan = Scan.random(
        kind, (sum(lengths) + 3,), device, torch.bfloat16, heads=2, groups=1, size=size, entries=16
    )
    scan = with_state(scan, len(lengths), cu_seqlens=offsets_of(lengths, device))
    changes = random_like(scan())
    exact = exact_gradients(scan.name, scan.arguments, changes)
    for array in (changes[0], *(scan[name] for name in WITH_TOKENS & scan.arguments.keys())):
        array[-3:] = torch.nan
    found = found_for(scan, changes)
    assert_close_to(found, exact, torch.bfloat16)
    assert not any(found[name][-3:].any() for name in WITH_TOKENS & found.keys())
    for number, length in enumerate(lengths[:5]):
        assert_close_to(*({"state": each["state"][number]} for each in (found, exact)), torch.bfloat16, 0.01)
        if length == 0:
            assert_same_bits(found["state"][number], changes[1][number])


@pytest.mark.sanitize
@every_kind
@in_16_bits
def test_a_long_sequence_with_few_heads(kind, device, dtype):
    """A GPU splits its walks."""
    scan = Scan.random(
        kind, (2, 2350), device, dtype, heads=2, groups=1, size=None if kind == "mamba1" else 20, entries=13
    )
    check(with_state(with_long_memory(scan), 3, slots=[2, -1]))


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize(
    "rows",
    [
        {"slots": [3, -1, 0]},
        {"slots": [0, 0, 0], "slots_out": [3, 1, -1]},
        {"slots": [2, 2, 1], "slots_out": [0, 1, 2], "has_state": [True, True, False]},
    ],
    ids=["padding", "shared", "not continued"],
)
def test_each_row_of_a_pool_gets_what_its_readers_and_its_copy_give(kind, rows, device, dtype):
    check(with_state(Scan.random(kind, (3, 37), device, dtype), 4, **rows))


@every_kind
def test_a_state_that_is_not_continued_is_never_read(kind, device, dtype):
    scan = with_state(Scan.random(kind, (3, 37), device, dtype), 3, has_state=[True, False, True])
    scan["state"][1] = torch.nan
    assert not check(scan)["state"][1].any()


@every_kind
def test_a_sequence_cut_into_calls_has_the_gradients_of_one(kind, device, dtype):
    scan = with_state(with_long_memory(Scan.random(kind, (2, 300), device, dtype)), 2)

    def in_pieces(**arguments):
        whole, state, outputs = scan | arguments, arguments["state"], []
        for first, last in pairwise([0, 1, 133, 133, 256, 300]):
            y, state = (whole.at(slice(None), slice(first, last)) | {"state": state})()
            outputs.append(y)
        return torch.cat(outputs, 1), state

    changes = random_like(scan())
    whole = check(scan, changes)
    cut = dict(zip(whole, gradients(in_pieces, (), scan.arguments, changes), strict=True))
    assert_close_to(cut, exact_gradients(scan.name, scan.arguments, changes), dtype)


@every_kind
def test_an_outputs_gradient_changes_no_bit_of_a_later_tokens(kind, device, dtype):
    scan = Scan.random(kind, (1, 512), device, dtype, heads=2)
    (change,) = random_like(scan())
    before = found_for(scan, [change.clone()])
    change[:, 100] *= 3
    after = found_for(scan, [change])
    for name in WITH_TOKENS & before.keys():
        assert_same_bits(after[name][:, 101:], before[name][:, 101:])
        assert not torch.equal(after[name][:, :101], before[name][:, :101])


@pytest.mark.parametrize("kind", ["mamba2", "mamba1"])
def test_a_tiny_step_has_no_floor(kind, device, dtype):
    scan = Scan.random(kind, (2, 50), device, dtype) | NO_EXTRAS
    check(
        scan | {"dt": torch.full_like(scan["dt"], -11.5), "x": scan["x"] * 1000},
        [300 * random_like(scan())[0]],
    )


@every_kind
def test_strong_decays_do_not_overflow(kind, device, dtype):
    scan = with_state(
        with_log_decays(Scan.random(kind, (1, 200), device, dtype), [-80.0, -20.0, -1e4, -1e30]), 1
    )
    changes = random_like(scan())
    found, exact = check(scan, changes), exact_gradients(scan.name, scan.arguments, changes)
    for head in range(4):
        assert_close_to(of_head(found, head), of_head(exact, head), dtype, least_size=1e-33)


@every_kind
def test_a_log_decay_of_minus_infinity_passes_nothing_back(kind, device, dtype):
    scan = with_state(Scan.random(kind, (1, 140), device, dtype), 1)
    changes = random_like(scan())
    bias = {} if kind == "delta" else {"dt_bias": torch.zeros(4, device=device)}
    infinite, finite = (
        found_for(with_log_decays(scan, [each] * 4) | bias, changes) for each in (-torch.inf, -1e4)
    )
    assert not infinite["state"].any()
    assert all(torch.equal(infinite[name], finite[name]) for name in finite)


def test_a_g_of_minus_infinity_among_others_and_a_beta_of_zero(device, dtype):
    scan = with_state(Scan.random("delta", (1, 140), device, dtype), 1)
    scan["g"][:, [3, 40, 41, 64]] = -torch.inf
    scan["beta"][:, ::2] = 0
    check(scan)


@every_kind
def test_the_reference_in_segments_is_the_recurrence(kind):
    scan = with_long_memory(Scan.random(kind, (1, 40), "cpu", torch.float32))
    changes = random_like(scan())
    torch.testing.assert_close(
        *(exact_gradients(scan.name, scan.arguments, changes, count) for count in (5, None))
    )


@every_kind
def test_no_drift_over_a_hundred_thousand_tokens(kind, device):
    """With no decay, weak ones and a usual one. All three types hold these inputs exactly."""
    sizes = {"size": 1 if kind == "mamba1" else 4, "entries": 8}
    scan = Scan.random(kind, (1, 100_000), device, torch.float32, groups=1, **sizes)
    scan = with_log_decays(
        scan.map_tokens(lambda array: (array * 32).round() / 32), [0.0, -1e-5, -1e-3, -0.05]
    )
    change = (random_like(scan())[0] * 32).round() / 4096
    exact = exact_gradients(scan.name, scan.arguments, [change], segments=400)
    shared = scan.arguments.keys() & {"x", "B", "C", "q", "k", "v"}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        found = found_for(scan | {name: scan[name].to(dtype) for name in shared}, [change.to(dtype)])
        assert_close_to(found, exact, dtype)
        for head in range(4):
            assert_close_to(of_head(found, head), of_head(exact, head), dtype)


@pytest.mark.parametrize("beta", [1.0, 2.0])
@pytest.mark.parametrize("length", [64, 1000])
def test_one_key_again_and_again(beta, length, device, dtype):
    scan = with_one_key(Scan.random("delta", (1, length), device, dtype, heads=2, size=16, entries=128), beta)
    # With a beta of 1 no decay has any effect, so there is no size to measure g's gradient against.
    check(scan | {"g": torch.zeros_like(scan["beta"]) if beta == 2 else None})


@every_kind
def test_a_state_and_its_gradient_may_be_far_outside_the_range_of_float16(kind, device):
    scan = with_state(Scan.random(kind, (1, 200), device, torch.float16), 1)
    scan = with_long_memory(scan) | {"state": scan["state"] * 1e6}
    check(scan, [None, random_like(scan())[1] * 1e-7])


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("which", ["slots", "slots_out"])
def test_on_a_gpu_a_slot_out_of_range_gives_nan_there_alone(kind, which, cuda, dtype):
    scan = with_state(
        Scan.random(kind, (3, 37), cuda, dtype), 3, **{which: torch.tensor([3, 1, 2**40], device=cuda)}
    )
    of_outputs, of_state = random_like(scan())
    for name, found in found_for(scan, [of_outputs, of_state if which == "slots" else None]).items():
        assert is_poison(found[[0, 2]]) if name in WITH_TOKENS else found.isfinite().all()
        assert found[1].isfinite().all()


@pytest.mark.sanitize
@every_kind
@pytest.mark.parametrize("offsets", [[200, 400, 3000], [0, 2900, 200], [0, 10, 3001]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_a_gpu_bad_offsets_give_nan(kind, offsets, dtype, cuda):
    scan = with_state(
        Scan.random(kind, (3000,), cuda, dtype, heads=2), 2, cu_seqlens=torch.tensor(offsets, device=cuda)
    )
    assert all(map(is_poison, found_for(scan, random_like(scan())).values()))


@pytest.mark.parametrize(
    ("kind", "dtype", "heads", "entries", "batch"),
    [
        ("mamba2", torch.bfloat16, 256, 128, 270),
        ("delta", torch.bfloat16, 256, 128, 70),
        ("mamba2", torch.float32, 256, 256, 770),
        ("mamba1", torch.bfloat16, 1, 16, 33000),
    ],
    ids=str,
)
def test_rows_past_two_to_the_32_elements_of_scratch_equal_those_rows_alone(
    kind, dtype, heads, entries, batch, large_gpu
):
    """The other rows are padding. Heads of one column keep the arrays themselves small."""
    alone = Scan.random(
        kind, (1, 4096 if dtype == torch.bfloat16 else 2048), large_gpu, dtype, heads, 1, 1, entries
    )
    (change,) = random_like(alone())
    many = alone.map_tokens(lambda array: array.expand(batch, *array.shape[1:])) | {
        "slots": [-1] * (batch - 1) + [0]
    }
    function, names = getattr(sk, alone.name), leaves_of((), alone.arguments)
    torch.cuda.reset_peak_memory_stats()
    found = gradients(function, (), many.arguments, [change.expand(batch, -1, -1, -1)])
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() > 2**34
    expected = gradients(function, (), alone.arguments, [change])
    assert_close_to(
        {name: each if name in SUMS else each[-1:] for name, each in zip(names, found, strict=True)},
        {
            name: (each[None] if name in SUMS else each).cpu().double()
            for name, each in zip(names, expected, strict=True)
        },
        dtype,
    )


@every_kind
def test_the_forward_pass_keeps_only_its_inputs(kind, device):
    scan, kept = with_state(Scan.random(kind, (1, 300), device, torch.bfloat16), 1), []
    inputs = [each.requires_grad_() for each in leaves_of((), scan.arguments).values()]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    ):
        scan()
    assert sorted(each.data_ptr() for each in kept) == sorted(each.data_ptr() for each in inputs)
