"""Every function refuses a wrong argument by name, and writes nothing."""

import inspect

import pytest
import torch

from helpers.arrays import Poisoned, is_poison
from helpers.cases import array_arguments, convert_tensors, every_case
from helpers.checks import OUTPUT_NAMES, assert_same_bits


def spoil_type(tensor):
    return tensor.to(torch.int8)


def spoil_shape(tensor):
    return tensor.new_zeros((7,) * (tensor.ndim + 2))


def assert_each_array_is_refused(case, device, spoil, error, message, skip_first=False):
    names = list(inspect.signature(case.function).parameters)
    good = case.arguments(device)
    for place in range(skip_first, len(array_arguments(*good))):
        args, kwargs = convert_tensors(torch.clone, *good)
        container, key = array_arguments(args, kwargs)[place]
        container[key] = spoil(container[key])
        name = names[key] if container is args else key
        outs = [Poisoned(result).array for result in case.call(*good)]
        for out_keywords in ({}, case.out_keywords(outs)):
            with pytest.raises(error, match=f"^{case.name}: " + message.format(name=name)):
                case.function(*args, **kwargs, **out_keywords)
        assert all(is_poison(out) for out in outs)
        for position in set(case.updates) - {key}:
            assert_same_bits(args[position], good[0][position])


@every_case
def test_a_wrong_type_is_refused(case, device):
    assert_each_array_is_refused(case, device, spoil_type, TypeError, "{name} is int8, but ")


@every_case
def test_what_is_no_array_is_refused(case, device):
    assert_each_array_is_refused(
        case, device, lambda _: "text", TypeError, "{name} is of type str, but must be "
    )


@every_case
def test_a_wrong_shape_is_refused(case, device):
    assert_each_array_is_refused(case, device, spoil_shape, ValueError, r"\w+ has shape \(.*\), but ")


@every_case
def test_a_wrong_device_is_refused(case, cuda):
    message = r"{name} is on cpu, but \w+ is on cuda:0"
    assert_each_array_is_refused(case, cuda, torch.Tensor.cpu, ValueError, message, skip_first=True)


@every_case
def test_float64_is_refused_with_the_cast_to_write(case, device):
    args, kwargs = case.arguments(device, torch.float64)
    with pytest.raises(
        TypeError, match=r"is float64, .* cast it with \w+\.astype\(\"float32\"\), or \w+\.float\(\)"
    ):
        case.function(*args, **kwargs)


@every_case
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (spoil_type, TypeError, "is int8"),
        (spoil_shape, ValueError, "has shape"),
        (lambda out: out[:1].expand_as(out), ValueError, "overlaps itself"),
    ],
    ids=["type", "shape", "broadcast"],
)
def test_a_wrong_output_is_refused(case, spoil, error, message, device):
    args, kwargs = case.arguments(device)
    results = case.call(args, kwargs)
    for spoilt in range(len(results) - len(case.updates)):
        outs = [Poisoned(result).array for result in results]
        given = [spoil(out) if number == spoilt else out for number, out in enumerate(outs)]
        with pytest.raises(error, match=f"^{case.name}: {OUTPUT_NAMES} .*{message}"):
            case.function(*args, **kwargs, **case.out_keywords(given))
        assert all(is_poison(out) for out in outs)
