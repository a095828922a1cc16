"""Each stand-in against what its original documents, in float64, over a seeded grid of its arguments."""

import pytest
import torch

from helpers import originals
from helpers.arrays import as_tuple, map_arguments
from helpers.checks import assert_same_bits
from helpers.scan_gradients import bound_for, root_mean_square
from helpers.stand_in_calls import STAND_INS, Draws, drawn

CONSTANTS = {"alibi_slopes", "final_states_out"}
# Each is a sum over all tokens with a few elements, of which any may cancel.
SMALL_SUMS = {("mamba2", 2), "D", "dt_bias", "delta_bias", "A_log"}
every_kind = pytest.mark.parametrize("kind", STAND_INS)


@pytest.fixture
def poisoned_allocations():
    """In this mode PyTorch fills new tensors with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def tensors_of(args, kwargs):
    return {key: value for key, value in [*enumerate(args), *kwargs.items()] if torch.is_tensor(value)}


def in_float64(args, kwargs):
    def convert(value):
        if not torch.is_tensor(value):
            return value
        return value.to("cpu", torch.float64 if value.is_floating_point() else torch.int64, copy=True)

    return map_arguments(convert, args, kwargs)


def assert_near(actual, expected, dtype, what, least_size=0.0):
    """By the scans' measure, and no single element is far off."""
    assert actual.shape == expected.shape, what
    bound, actual, expected = (
        bound_for(dtype, actual.dtype),
        actual.detach().cpu().double(),
        expected.detach(),
    )
    assert torch.equal(actual.isneginf(), expected.isneginf()), what
    errors, values = (array[expected.isfinite()] for array in (actual - expected, expected))
    assert root_mean_square(errors) <= bound * max(root_mean_square(values), least_size), what
    assert not errors.numel() or errors.abs().max() <= 2 * bound * max(values.abs().max(), least_size), what


def results_of(function, args, kwargs):
    return [result for result in as_tuple(function(*args, **kwargs)) if result is not None]


@every_kind
@pytest.mark.usefixtures("poisoned_allocations")
def test_results_and_what_is_written_in_place(kind, device):
    for seed in range(80 if kind == "kvcache" else 32):
        (function, *call), dtype = drawn(kind, seed, device), Draws(seed, device).dtype
        args, kwargs = in_float64(*call)
        rounding = {"stored_as": dtype} if kind == "kvcache" else {}
        expected = as_tuple(getattr(originals, function.__name__)(*args, **kwargs, **rounding))
        found = as_tuple(function(*call[0], **call[1]))
        assert found[0].dtype == dtype
        for number, (actual, wanted) in enumerate(zip(found, expected, strict=True)):
            assert (actual is None) == (wanted is None)
            if wanted is not None:
                assert_near(actual, wanted, dtype, f"result {number} of seed {seed}")
        for key, actual in tensors_of(*call).items():
            if actual.is_floating_point():
                assert_near(actual, tensors_of(args, kwargs)[key], dtype, f"argument {key} of seed {seed}")


def gradients_of(function, args, kwargs, kind, seed):
    """Through every result but an lse. Arguments are not leaves, so that they may be written in place."""
    constants = CONSTANTS | ({1, 2} if kind == "rotary" else set())
    leaves = {
        key: value.detach().requires_grad_()
        for key, value in tensors_of(args, kwargs).items()
        if value.is_floating_point() and key not in constants
    }
    given = {key: leaf.clone() for key, leaf in leaves.items()}
    args = [given.get(position, value) for position, value in enumerate(args)]
    results = results_of(function, args, kwargs | {key: given[key] for key in kwargs.keys() & given})
    results = results[:1] if function.__name__.startswith("flash") else results
    torch.manual_seed(seed)
    changes = [torch.randn(result.shape).bfloat16().to(result) for result in results]
    found = torch.autograd.grad(results, list(leaves.values()), changes, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


@pytest.mark.parametrize("kind", [kind for kind, (*_, has_gradients) in STAND_INS.items() if has_gradients])
@pytest.mark.usefixtures("poisoned_allocations")
def test_gradients(kind, device):
    for seed in range(24):
        (function, *call), dtype = drawn(kind, seed, device), Draws(seed, device).dtype
        expected = gradients_of(getattr(originals, function.__name__), *in_float64(*call), kind, seed)
        for key, actual in gradients_of(function, *call, kind, seed).items():
            is_small_sum = key in SMALL_SUMS or (kind, key) in SMALL_SUMS
            size = float(expected[key].abs().max()) if is_small_sum else 0.0
            assert_near(actual, expected[key], dtype, f"argument {key} of seed {seed}", size)


@every_kind
def test_autocast_changes_nothing(kind, device):
    function, args, kwargs = drawn(kind, 1, device)
    with torch.autocast(device, torch.bfloat16):
        found = results_of(function, args, kwargs)
    assert_same_bits(tuple(found), tuple(results_of(*drawn(kind, 1, device))))


@every_kind
def test_compiled_calls_give_the_same_bits(kind, device):
    for seed in range(1, 7, 2):
        torch.compiler.reset()
        (function, args, kwargs), eager = drawn(kind, seed, device), drawn(kind, seed, device)
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_same_bits(tuple(results_of(compiled, args, kwargs)), tuple(results_of(*eager)))
        assert_same_bits(*(tuple(tensors_of(*call).values()) for call in ((args, kwargs), eager[1:])))


@every_kind
def test_a_graph_replays_with_new_contents(kind, cuda):
    for seed in range(16):
        (function, *captured), (_, *eager) = drawn(kind, seed, cuda), drawn(kind, seed, cuda)
        results_of(*drawn(kind, seed, cuda))  # loads PyTorch's kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = results_of(function, *captured)
        for call in (captured, eager):
            for key, array in tensors_of(*call).items():
                is_by_sequence = str(key).startswith(("cache_", "block_")) or str(key).endswith("indices")
                if is_by_sequence or (key == "seq_idx" and "cu_seqlens" not in call[1]):
                    array.copy_(array.flip(-1 if key == "seq_idx" else 0))
        graph.replay()
        assert_same_bits(tuple(found), tuple(results_of(function, *eager)))
        assert_same_bits(*(tuple(tensors_of(*call).values()) for call in (captured, eager)))
