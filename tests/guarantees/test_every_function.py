"""The table of cases is complete, and each of its calls is right."""

import inspect

import pytest
import torch

import surekern as sk
from helpers.arrays import LAYOUTS, Poisoned, as_tuple
from helpers.cases import CASES, array_arguments, convert_tensors, every_case
from helpers.checks import assert_same_bits
from helpers.random_calls import BUILDERS

OUTPUTS = {"out", "residual_out", "state_out"}
NOT_KERNELS = {"get_cmake_dir", "get_include", "get_num_threads", "info", "set_num_threads", "stream"}


def test_every_public_function_has_a_case_and_a_reference():
    functions = {name for name in sk.__all__ if inspect.isfunction(getattr(sk, name))} - NOT_KERNELS
    assert {case.name for case in CASES} == functions == set(sk.reference.__all__) == set(BUILDERS)


@every_case
def test_the_reference_takes_the_same_arguments(case):
    def defaults(function):
        parameters = inspect.signature(function).parameters
        return [(name, parameter.default) for name, parameter in parameters.items() if name not in OUTPUTS]

    assert defaults(getattr(sk.reference, case.name)) == defaults(case.function)


@pytest.mark.sanitize
@every_case
def test_is_right_and_leaves_its_inputs_alone(case, device, dtype):
    args, kwargs = case.arguments(device, dtype)
    before = convert_tensors(torch.clone, args, kwargs)
    results = case.call(args, kwargs)
    case.assert_right(results, *before)
    assert all(result.device.type == device for result in results)
    for (now, key), (then, _) in zip(array_arguments(args, kwargs), array_arguments(*before), strict=True):
        assert_same_bits(now[key], then[key])


@every_case
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_any_layout_of_inputs_and_outputs(case, layout, device):
    args, kwargs = case.arguments(device)
    outs = [LAYOUTS[layout](Poisoned(result).array) for result in case.call(args, kwargs)]
    moved_args, moved_kwargs = convert_tensors(LAYOUTS[layout], *convert_tensors(torch.clone, args, kwargs))
    results = case.function(*moved_args, **moved_kwargs, **case.out_keywords(outs))
    case.assert_right(as_tuple(results), args, kwargs)
