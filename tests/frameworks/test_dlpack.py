"""Arrays of frameworks that surekern has never heard of."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import Poisoned
from helpers.cases import convert_tensors, every_case
from helpers.checks import assert_same_bits
from helpers.dlpack_descriptors import describe, int64s


class Bare:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class BareOld(Bare):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@every_case
@pytest.mark.parametrize("wrap", [Bare, BareOld])
def test_a_bare_dlpack_object_works_with_out(case, wrap, device):
    args, kwargs = case.arguments(device)
    expected = case.call(args, kwargs)
    outs = [Poisoned(result).array for result in expected]
    args, kwargs = convert_tensors(wrap, args, kwargs)
    case.function(*args, **kwargs, **case.out_keywords([wrap(out) for out in outs]))
    if case.updates:
        outs[-len(case.updates) :] = [args[position].array for position in case.updates]
    assert_same_bits(tuple(outs), expected)


@every_case
def test_bare_objects_may_follow_a_tensor(case, device):
    args, kwargs = case.arguments(device)
    expected = case.call(args, kwargs)
    others, kwargs = convert_tensors(Bare, args[1:], kwargs)
    results = case.function(args[0], *others, **kwargs)
    first = results[0] if isinstance(results, tuple) else results
    assert_same_bits(first.array if isinstance(first, Bare) else first, expected[0])


def test_without_out_the_error_says_to_pass_it():
    with pytest.raises(TypeError, match=r"rms_norm: x is of type Bare, .* pass an array and out="):
        sk.rms_norm(Bare(np.ones(4, np.float32)))


def test_results_come_from_the_array_namespace():
    class Standard(Bare):
        shape = property(lambda self: self.array.shape)
        dtype = property(lambda self: self.array.dtype)
        device = "cpu"

        def __array_namespace__(self):
            return SimpleNamespace(
                empty=lambda *args, **kwargs: Standard(np.empty(*args, **kwargs)), int64=np.int64
            )

    token = sk.sample(Standard(np.array([[1, 5, 2]], np.float32)), temperature=0)
    assert type(token) is Standard
    assert token.array.tolist() == [1]


def test_negative_strides_that_were_divided_as_unsigned():
    """As CuPy 14 exports them."""
    x = torch.arange(24.0).view(3, 8)
    backwards = describe(x, byte_offset=23 * 4, strides=int64s([stride % 2**64 // 4 for stride in (-32, -4)]))
    assert_same_bits(sk.rms_norm(backwards, out=torch.zeros(3, 8)), sk.rms_norm(x.flip(0, 1)))


def test_a_gpu_array_given_to_a_cpu_only_build_says_how_to_rebuild():
    if sk.info()["cuda_architectures"]:
        pytest.skip("this build has CUDA")
    on_gpu = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
    with pytest.raises(RuntimeError, match="CPU only; put nvcc on the PATH and install it again"):
        sk.rms_norm(on_gpu, out=on_gpu)
