"""Arrays of frameworks that surekern has never heard of."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import surekern as sk
from cases import convert_tensors, every_case
from support import Poisoned, assert_same_bits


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


def test_a_used_capsule_and_a_foreign_device_are_refused():
    x = np.ones(4, np.float32)
    capsule = x.__dlpack__()
    torch.from_dlpack(capsule)
    used = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    with pytest.raises(TypeError, match="weight's __dlpack__ did not return an unused DLPack capsule"):
        sk.rms_norm(x, used)
    with pytest.raises(ValueError, match=r"weight is on DLPack device \(8, 0\)"):
        sk.rms_norm(x, SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (8, 0)))


def test_negative_strides_that_were_divided_as_unsigned():
    """As CuPy 14 exports them."""
    x = np.arange(24, dtype=np.float32).reshape(3, 8)[::-1, ::-1]
    capsule = x.__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    strides = ctypes.POINTER(ctypes.c_int64).from_address(tensor + 32)  # DLTensor.strides
    assert strides[:2] == [-8, -1]
    strides[0], strides[1] = (stride % 2**64 // 4 for stride in x.strides)
    exported = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    np.testing.assert_array_equal(sk.rms_norm(exported, out=np.zeros((3, 8), np.float32)), sk.rms_norm(x))


def test_a_gpu_array_given_to_a_cpu_only_build_says_how_to_rebuild():
    if sk.info()["cuda_architectures"]:
        pytest.skip("this build has CUDA")
    on_gpu = SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (2, 0))
    with pytest.raises(RuntimeError, match="CPU only; put nvcc on the PATH and install it again"):
        sk.rms_norm(on_gpu, out=on_gpu)


def test_calls_keep_no_reference_to_their_arrays():
    x, short = np.ones((2, 8), np.float32), np.ones(3, np.float32)
    before = sys.getrefcount(x), sys.getrefcount(short)
    for _ in range(50):
        sk.rms_norm(x, out=x)
        with pytest.raises(ValueError, match="weight has shape"):
            sk.rms_norm(x, short)
    assert (sys.getrefcount(x), sys.getrefcount(short)) == before
