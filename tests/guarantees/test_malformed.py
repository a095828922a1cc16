"""Descriptors that no real array has get an ordinary error, and no call leaks."""

import inspect
import re
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import is_poison, randn
from helpers.cases import array_arguments, convert_tensors, every_case
from helpers.checks import OUTPUT_NAMES, assert_close, assert_same_bits, output_keywords
from helpers.dlpack_descriptors import describe, int64s
from helpers.programs import run_python

INT32, INT64 = (st.integers(-(2**bits), 2**bits - 1) for bits in (31, 63))
HUGE = st.integers(2**57, 2**61 - 1) | st.just(2**63 - 1)


def with_one_of(field, values, replacements):
    """`values`, with one that matters replaced."""
    axes = st.sampled_from([axis for axis, value in enumerate(values) if value is not None])
    changed = st.builds(
        lambda axis, new: [new if each == axis else value or 0 for each, value in enumerate(values)],
        axes,
        replacements,
    )
    return changed.map(lambda items: {field: int64s(items)})


def faults(tensor):
    def field(name, values):
        return st.fixed_dictionaries({name: values})

    strides = [
        stride if size > 1 else None for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    misaligned = [field("byte_offset", st.just(1))] if tensor.element_size() > 1 else []
    huge_strides = st.integers(2**57, 2**60) | st.integers(-(2**63), -(2**57))
    too_far = [with_one_of("strides", strides, huge_strides)] if tensor.numel() > 1 else []
    return st.one_of(
        field("rank", INT32.filter(lambda rank: not 0 <= rank <= 8)),
        field("sizes", st.none()),
        with_one_of("sizes", tensor.shape, st.integers(-(2**63), -1) | HUGE),
        field("sizes", st.just(int64s([2**57] * tensor.ndim))),  # the product wraps to 0
        *too_far,
        field("lanes", st.sampled_from([0, 2, 4, 65535])),
        field("bits", st.integers(0, 255).filter(lambda bits: bits not in (8, 16, 32, 64))),
        field("type_code", st.sampled_from([3, 5]) | st.integers(18, 255)),
        field("device_type", INT32.filter(lambda kind: kind not in (1, 2, 3, 13))),
        st.fixed_dictionaries({"device_type": st.just(2), "device_id": st.integers(-(2**31), -1)}),
        field("major", st.integers(2, 2**32 - 1) | st.just(0)),
        field("data", st.none()),
        *misaligned,
    )


@pytest.mark.sanitize
@every_case
@given(data=st.data())
def test_a_malformed_descriptor_is_refused_by_name(case, data):
    args, kwargs = case.arguments("cpu")
    outs = case.poisoned_outputs(args, kwargs)
    container, key = data.draw(st.sampled_from(array_arguments(args, kwargs) + array_arguments(outs, {})))
    is_out, tensors = container is outs, list(outs)
    name = OUTPUT_NAMES if is_out else key
    if container is args:
        name = list(inspect.signature(case.function).parameters)[key]
    tensor = container[key]
    container[key] = describe(tensor, **data.draw(faults(tensor)))
    for out_keywords in [output_keywords(case.name, outs)] + [{}] * (
        not is_out and tensor is not args[0] and key != 0
    ):
        with pytest.raises((TypeError, ValueError), match=rf"^{case.name}: {name}\b"):
            case.function(*args, **kwargs, **out_keywords)
    assert all(is_poison(out) for out in tensors)


@pytest.mark.sanitize
@every_case
def test_the_same_descriptors_are_accepted_when_sound(case):
    args, kwargs = case.arguments("cpu")
    updated = convert_tensors(torch.clone, args, kwargs)
    outs = case.poisoned_outputs(args, kwargs)
    described, keywords = convert_tensors(describe, *updated)
    case.function(*described, **keywords, **output_keywords(case.name, list(map(describe, outs))))
    case.assert_right([*outs, *(updated[0][position] for position in case.updates)], args, kwargs)


class Exporting:
    def __init__(self, exported, device=(1, 0)):
        self.__dlpack__ = lambda **_: exported
        self.__dlpack_device__ = lambda: device


@pytest.mark.sanitize
def test_a_capsule_that_is_used_or_no_capsule_is_refused():
    x = np.ones(4, np.float32)
    used = x.__dlpack__()
    torch.from_dlpack(used)
    for exported in (used, None, 5, np.ones(1).__array_struct__):
        with pytest.raises(TypeError, match="weight's __dlpack__ did not return an unused DLPack capsule"):
            sk.rms_norm(x, Exporting(exported))


@pytest.mark.sanitize
@pytest.mark.parametrize("device", [None, (), (1,), ("cpu", 0), (2**70, 0), (1, 2**70), (8, 0)], ids=str)
def test_a_malformed_device_is_refused(device):
    x = np.ones(4, np.float32)
    with pytest.raises((TypeError, ValueError), match=r"^rms_norm: weight\b"):
        sk.rms_norm(x, Exporting(x.__dlpack__(), device))


def test_a_descriptor_must_be_on_the_device_that_was_announced():
    x = torch.ones(4)
    on_gpu = describe(x, device_type=2)
    with pytest.raises(ValueError, match="weight is on cuda:0, but x is on cpu"):
        sk.rms_norm(x, Exporting(on_gpu.__dlpack__()))


def test_a_gpu_that_does_not_exist_is_an_error_and_the_next_call_works(device):
    x = randn(4, device=device)
    absent = describe(x, device_type=2, device_id=9999)
    with pytest.raises(RuntimeError, match=r"^rms_norm: "):
        sk.rms_norm(absent, out=absent)
    assert_close(sk.rms_norm(x), sk.reference.rms_norm(x.cpu().numpy()))


@pytest.mark.sanitize
@every_case
def test_an_empty_array_is_quick_however_long_its_other_axes(case):
    """Loops over them would hang. Most such calls have shapes that disagree."""
    for axis in range(4):
        args, kwargs = case.arguments("cpu")
        outs = case.poisoned_outputs(args, kwargs)
        first = args[0].shape

        def emptied(tensor, first=first, axis=axis):
            if tensor.shape[:2] != first[:2]:
                return tensor
            sizes = [2**40, *tensor.shape[1:]]
            sizes[1 + axis % (tensor.ndim - 1)] = 0
            return describe(tensor, sizes=int64s(sizes), strides=int64s([1] * tensor.ndim))

        before = [out.clone() for out in outs]
        args, kwargs = convert_tensors(emptied, args, kwargs)
        with suppress(ValueError):
            case.function(*args, **kwargs, **output_keywords(case.name, list(map(emptied, outs))))
        assert_same_bits(tuple(outs), tuple(before))


def test_references_and_memory_stay_flat_over_a_million_calls():
    code = """
        import gc, sys
        import numpy as np, torch, surekern as sk
        from helpers.dlpack_descriptors import describe, int64s

        x, short, tensor = np.ones((2, 8), np.float32), np.ones(3, np.float32), torch.ones(2, 8)
        heads, row = np.ones((1, 1, 1, 8), np.float32), tensor[0]
        lies = [describe(row, lanes=2), describe(row, major=9), describe(row, sizes=int64s([-8]))]
        good = [
            lambda: sk.rms_norm(x, out=x),
            lambda: sk.layer_norm(tensor, row),
            lambda: sk.add_rms_norm(tensor, tensor),
            lambda: sk.sample(x, top_k=[1, 2], seed=1),
            lambda: sk.attention(heads, heads, heads),
        ]
        bad = [lambda: sk.rms_norm(x, short), lambda: sk.rms_norm(tensor, tensor)]
        bad += [lambda lie=lie: sk.rms_norm(x, lie) for lie in lies]

        def state_after(rounds):
            refused = 0
            for _ in range(rounds):
                for call in good + bad:
                    try:
                        call()
                    except (TypeError, ValueError):
                        refused += 1
            assert refused == rounds * len(bad)
            gc.collect()
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            counts = [sys.getrefcount(each) for each in (x, short, tensor, heads, row, *lies)]
            return resident, sys.getallocatedblocks(), sys.getrefcount(None), counts

        before, after = state_after(2000), state_after(100_000)
        assert after[3] == before[3]
        print(*(abs(now - then) for now, then in zip(after[:3], before)))
    """
    resident_bytes, python_objects, references_to_none = map(int, run_python(code).split())
    # One call in ten leaking the least that malloc gives would make 3 MB.
    assert resident_bytes < 2**20
    assert python_objects < 1000
    if sys.version_info < (3, 12):  # from then on None is immortal, and Python does not keep its count
        assert references_to_none < 1000


def test_an_impossible_allocation_is_an_ordinary_error_and_the_next_call_works(device):
    x = randn(1, 1, 1, 64, device=device, dtype=torch.bfloat16)
    expected = sk.attention(x, x, x)
    with pytest.raises((RuntimeError, MemoryError), match=r"out of memory|can't allocate memory"):
        sk.rms_norm(x.expand(2**40, 1, 1, 64))
    assert_same_bits(sk.attention(x, x, x), expected)


def test_so_is_scratch_that_the_cpu_cannot_allocate():
    code = """
        import resource
        import numpy as np, surekern as sk
        x = np.broadcast_to(np.float16(1), 2**27)
        out = np.zeros(x.shape, x.dtype)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**27, resource.RLIM_INFINITY))
        try:
            sk.rms_norm(x, x, out=out)
        except MemoryError as error:
            print(error, out.any(), sk.rms_norm(x[:2], eps=0))
    """
    assert re.fullmatch(
        r"rms_norm: cannot allocate \d+ bytes of scratch memory False \[1. 1.\]", run_python(code)
    )
