"""The C++ shortcut for plain PyTorch tensors does what the Python path does."""

from unittest import mock

import pytest
import torch

from helpers.arrays import LAYOUTS, as_tuple
from helpers.both_passes import Call, every_function
from helpers.cases import array_arguments, convert_tensors, every_case
from helpers.checks import assert_same_bits, output_keywords
from helpers.relocation import without_shortcut
from surekern._frameworks.torch import ADAPTER


def by_both_paths(call):
    """What `call()` returns through the shortcut, and without it."""
    with mock.patch.object(ADAPTER, "run", wraps=ADAPTER.run) as python_path:
        quick = call()
        declined = python_path.call_count
        with without_shortcut():
            slow = call()
        assert python_path.call_count - declined > declined, "the shortcut served nothing"
    return quick, slow


def assert_alike(quick, slow):
    assert_same_bits(quick, slow)
    for ours, theirs in zip(quick, slow, strict=True):
        long_axes = [axis for axis, size in enumerate(ours.shape) if size > 1 and ours.numel()]
        assert [ours.stride(axis) for axis in long_axes] == [theirs.stride(axis) for axis in long_axes]
        assert (ours.device, ours.requires_grad) == (theirs.device, theirs.requires_grad)


@every_case
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_results_and_gradients_have_the_same_bits_and_strides(case, layout, device):
    call = Call(case, *convert_tensors(LAYOUTS[layout], *case.arguments(device)))
    assert_alike(*by_both_paths(call.run))


@every_function
def test_with_any_of_the_options(name, device):
    for seed in range(12):
        assert_alike(*by_both_paths(Call.varied(name, seed, device).run))


@every_case
def test_the_same_arrays_are_returned_and_marked_as_written(case, device):
    good = case.arguments(device)
    models = case.poisoned_outputs(*good)

    def call():
        args, kwargs = convert_tensors(torch.clone, *good)
        outs = [torch.empty_like(model) for model in models]
        arrays = [container[key] for container, key in array_arguments(args, kwargs)] + outs
        before = [array._version for array in arrays]
        results = as_tuple(case.function(*args, **kwargs, **output_keywords(case.name, outs)))
        written = [number for number, array in enumerate(arrays) if array._version > before[number]]
        return written, [[array is result for array in arrays].index(True) for result in results]

    quick, slow = by_both_paths(call)
    assert quick == slow
    assert quick[0] == sorted(quick[1])
