import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple, to_numpy
from helpers.cases import CASES, convert_tensors, has_float8
from helpers.checks import assert_holds_the_bits_of

cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
pytestmark = pytest.mark.usefixtures("cuda")
# CuPy has no float8.
every_case = pytest.mark.parametrize(
    "case", [case for case in CASES if not has_float8(case)], ids=lambda case: case.name
)


def to_cupy(tensor):
    return cupy.asarray(to_numpy(tensor))


def assert_as_with_torch(results, expected):
    for result, tensor in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert type(result) is cupy.ndarray
        assert_holds_the_bits_of(result.get(), tensor)


@every_case
def test_gives_the_bits_that_pytorch_tensors_give(case, dtype):
    args, kwargs = case.arguments("cuda", dtype)
    arrays, keywords = convert_tensors(to_cupy, args, kwargs)
    assert_as_with_torch(case.function(*arrays, **keywords), case.call(args, kwargs))


@every_case
def test_negative_strides(case):
    args, kwargs = case.arguments("cuda", torch.float32)
    expected = case.call(args, kwargs)
    arrays, keywords = convert_tensors(
        lambda tensor: cupy.flip(to_cupy(tensor.flip(*range(tensor.ndim)))), args, kwargs
    )
    outs = [cupy.flip(to_cupy(torch.zeros_like(result))) for result in expected]
    assert_as_with_torch(case.function(*arrays, **keywords, **case.out_keywords(outs)), expected)


@every_case
@pytest.mark.parametrize("enter", [lambda stream: stream, sk.stream], ids=["cupy", "override"])
def test_work_is_ordered_on_a_side_stream(case, enter):
    args, kwargs = case.arguments("cuda", torch.float16)
    expected = case.call(args, kwargs)
    arrays, keywords = convert_tensors(to_cupy, args, kwargs)
    late, side = to_cupy(torch.zeros_like(args[0])), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with side, torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        torch.cuda._sleep(20_000_000)
        late.data.copy_from_device_async(arrays[0].data, late.nbytes, side)
    with enter(side):
        results = case.function(late, *arrays[1:], **keywords)
    side.synchronize()
    assert_as_with_torch(results, expected)


def test_a_tensor_on_another_stream_is_waited_for():
    x, weight = torch.randn(4, 64, device="cuda"), torch.zeros(64, device="cuda")
    array, expected = to_cupy(x), sk.rms_norm(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        result = sk.rms_norm(array, weight.fill_(1))
    assert_as_with_torch(result, expected)


def test_no_seed_follows_cupys_generator():
    logits = cupy.zeros((4, 100000), np.float32)
    cupy.random.seed(1)
    first, second = sk.sample(logits), sk.sample(logits, top_p=[1.0] * 4)
    cupy.random.seed(1)
    assert sk.sample(logits).tolist() == first.tolist() != second.tolist()


def test_a_sampler_takes_logits_from_any_framework():
    logits, sampler = torch.randn(2, 1000, device="cuda"), sk.Sampler(2, cupy.cuda.Device())
    arrays = to_cupy(logits)
    with cupy.cuda.Stream(non_blocking=True):
        sampler.setup([0, 1], seed=[4, 5])
        assert_as_with_torch(sampler.sample(arrays), sk.sample(logits, seed=[4, 5]))
    assert sampler.sample(logits).tolist() == sk.sample(logits, seed=[4, 5], step=1).tolist()
