"""What holds for the gradients of every function in the table of cases that has them."""

import pytest
import torch

import surekern as sk
from helpers.arrays import LAYOUTS, Poisoned, as_tuple, is_poison, randn
from helpers.both_passes import Call
from helpers.cases import WITH_GRADIENTS, convert_tensors, every_case_with_gradients
from helpers.gradients import (
    assert_accurate,
    assert_plain_is_the_reference,
    check_gradients,
    gradients,
    our_gradients,
    random_like,
    requiring_gradients,
    with_backward,
    written_by,
)
from surekern._frameworks import run
from surekern._operation import OPERATIONS


def call_and_changes(case, device, dtype=torch.bfloat16):
    args, kwargs = case.arguments(device, dtype)
    return args, kwargs, random_like(case.call(args, kwargs))


def test_every_backward_pass_has_a_case():
    assert {case.name for case in WITH_GRADIENTS} == {each.name for each in OPERATIONS if each.backward}


@every_case_with_gradients
def test_the_yardstick_computes_the_same_function(case):
    assert_plain_is_the_reference(case.name, *case.arguments("cpu", torch.float32))


@pytest.mark.sanitize
@every_case_with_gradients
def test_are_right(case, device, dtype):
    args, kwargs = case.arguments(device, dtype)
    check_gradients(case.name, *args, **kwargs)


@every_case_with_gradients
@pytest.mark.parametrize("layout", range(len(LAYOUTS)))
def test_any_layout_of_every_array(case, layout, device):
    def moved(operation, arguments):
        outs = {name: Poisoned(result).array for name, result in written_by(operation, arguments).items()}
        return run(operation, convert_tensors(LAYOUTS[layout], [], arguments | outs)[1])

    args, kwargs, changes = call_and_changes(case, device)
    with with_backward(moved):
        found = gradients(case.function, args, kwargs, changes)
    assert_accurate(found, case.name, args, kwargs, changes)


@pytest.mark.parametrize("name", dict.fromkeys(case.name for case in WITH_GRADIENTS))
def test_the_check_for_any_size_notices_a_gradient_that_is_a_tenth_too_large(name):
    spoiled = 0
    for seed in range(10):
        call = Call.varied(name, seed, "cpu", dtype=torch.bfloat16)
        found = call.run()
        for number in range(len(call.changes), len(found)) if call.has_gradients else ():
            if found[number].any():
                # A scan's sums are measured against their terms, which may be several times as large.
                factor = 1.5 if name == "selective_scan" and found[number].ndim <= 2 else 1.1
                with pytest.raises(AssertionError, match="the gradient of argument"):
                    call.assert_right((*found[:number], found[number] * factor, *found[number + 1 :]))
                spoiled += 1
    assert spoiled >= 10


@every_case_with_gradients
def test_a_broadcast_gradient(case, device):
    args, kwargs, (first, *rest) = call_and_changes(case, device)
    changes = [first.new_ones(()).expand_as(first), *rest]
    assert_accurate(our_gradients(case.name, args, kwargs, changes), case.name, args, kwargs, changes)


@every_case_with_gradients
def test_a_wrong_array_is_refused_and_nothing_written(case, device):
    def refusing(operation, arguments):
        results = written_by(operation, arguments)
        outs = {name: Poisoned(result).array for name, result in results.items()}
        for name, array in (arguments | outs).items():
            if name.startswith("grad_") and array is not None:
                with pytest.raises(ValueError, match=f"^{operation.name}: .*(shape|rows)"):
                    run(operation, arguments | outs | {name: array[1:]})
                assert all(is_poison(out) for out in outs.values())
        return arguments | results

    with with_backward(refusing):
        gradients(case.function, *call_and_changes(case, device))


@every_case_with_gradients
def test_a_second_derivative_raises(case, device):
    args, kwargs = requiring_gradients(*case.arguments(device, torch.float32))
    (gradient,) = torch.autograd.grad(
        as_tuple(case.function(*args, **kwargs))[0].square().sum(), args[0], create_graph=True
    )
    with pytest.raises(
        NotImplementedError, match=f"^{case.name}: a gradient is needed, but .* no second derivative"
    ):
        gradient.sum().backward()


def test_attention_keeps_memory_linear_in_length(cuda):
    def extra_bytes(length):
        args = [randn(1, length, 2, 64, device=cuda, dtype=torch.bfloat16) for _ in range(3)]
        changes, before = random_like(args[0]), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        gradients(sk.attention, args, {"causal": True}, changes)
        return torch.cuda.max_memory_allocated() - before

    assert extra_bytes(40960) <= 11 * extra_bytes(4096)
