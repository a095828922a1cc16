import ml_dtypes
import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import as_tuple, to_numpy
from helpers.cases import array_arguments, convert_tensors, every_case
from helpers.checks import assert_holds_the_bits_of


def assert_as_with_torch(results, expected):
    for result, tensor in zip(as_tuple(results), expected, strict=True):
        assert type(result) is np.ndarray
        assert_holds_the_bits_of(result, tensor)


@every_case
def test_gives_the_bits_that_pytorch_tensors_give(case, dtype):
    args, kwargs = case.arguments("cpu", dtype)
    arrays, keywords = convert_tensors(to_numpy, args, kwargs)
    assert_as_with_torch(case.function(*arrays, **keywords), case.call(args, kwargs))


@every_case
def test_negative_strides(case, dtype):
    args, kwargs = case.arguments("cpu", dtype)
    expected = case.call(args, kwargs)
    arrays, keywords = convert_tensors(lambda tensor: np.flip(np.flip(to_numpy(tensor)).copy()), args, kwargs)
    outs = [np.flip(np.zeros_like(to_numpy(result))) for result in expected]
    assert_as_with_torch(case.function(*arrays, **keywords, **case.out_keywords(outs)), expected)


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16])
def test_read_only_arrays_are_inputs_only(kind):
    x = np.broadcast_to(np.arange(8).astype(kind), (3, 8))
    np.testing.assert_array_equal(sk.rms_norm(x), sk.rms_norm(x.copy()))
    out = np.zeros((3, 8), kind)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="rms_norm: out is read-only"):
        sk.rms_norm(x, out=out)


def test_the_convolution_keeps_the_memory_order():
    x = np.ones((2, 30, 16), np.float32).transpose(0, 2, 1)
    assert sk.causal_conv1d(x, np.ones((16, 4), np.float32)).strides == x.strides


def test_numpy_scalars_are_numbers_and_its_generator_seeds():
    logits = np.zeros((4, 100000), np.float32)
    np.testing.assert_array_equal(
        sk.sample(logits, top_p=np.float32(0.5), top_k=np.int32(900), seed=np.uint64(2**63)),
        sk.sample(logits, top_p=0.5, top_k=900, seed=2**63),
    )
    np.random.seed(1)
    first, second = sk.sample(logits), sk.sample(logits)
    np.random.seed(1)
    assert sk.sample(logits).tolist() == first.tolist() != second.tolist()


MISREAD = {
    "is a masked array": np.ma.masked_array,
    "has its bytes in the other order": lambda array: array.byteswap().view(array.dtype.newbyteorder()),
}


@every_case
@pytest.mark.parametrize("complaint", MISREAD)
def test_an_array_that_would_be_misread_is_refused(case, complaint, dtype):
    args, kwargs = case.arguments("cpu", dtype)
    for _, key in array_arguments(args, kwargs):
        arrays, keywords = convert_tensors(to_numpy, args, kwargs)
        container = arrays if isinstance(key, int) else keywords
        if container[key].itemsize > 1:
            container[key] = MISREAD[complaint](container[key])
            with pytest.raises(TypeError, match=complaint):
                case.function(*arrays, **keywords)


def test_so_is_a_masked_row_of_a_list():
    with pytest.raises(TypeError, match="top_k holds a value of type MaskedArray"):
        sk.sample(np.zeros((1, 2, 9), np.float32), top_k=[np.ma.masked_array([1, 2], [False, True])])


def test_arrays_that_dlpack_cannot_describe():
    for x in (np.ones(4, ">f4"), np.array(["a"]), np.zeros(4, "f4,i1")["f0"]):
        with pytest.raises(TypeError, match="rms_norm: x cannot be passed through DLPack"):
            sk.rms_norm(x)
    with pytest.raises(ValueError, match="x's address is not a multiple of its element size"):
        sk.rms_norm(np.frombuffer(bytes(17), np.float32, offset=1))
    with pytest.raises(ValueError, match="x has 9 axes, but at most 8"):
        sk.rms_norm(np.ones((1,) * 9, np.float32))


def test_frameworks_may_be_mixed():
    x, weight = torch.randn(3, 16).bfloat16(), torch.randn(16).bfloat16()
    expected = sk.add_rms_norm(x, x.float(), weight)
    assert torch.equal(sk.add_rms_norm(x, to_numpy(x.float()), to_numpy(weight))[0], expected[0])
    assert_as_with_torch(sk.add_rms_norm(to_numpy(x), x.float(), weight), expected)
    with pytest.raises(NotImplementedError, match="weight needs a gradient"):
        sk.rms_norm(to_numpy(x), weight.requires_grad_())


def test_a_sampler_takes_arrays_for_logits_slots_and_settings():
    logits, sampler = torch.randn(2, 1000), sk.Sampler(4)
    sampler.setup(np.array([3, 1]), top_p=np.array([0.5, 0.9]), seed=np.uint64(2**63))
    expected = sk.sample(logits, top_p=[0.5, 0.9], seed=2**63, logprobs="raw")
    assert_as_with_torch(sampler.sample(logits.numpy(), np.array([3, 1]), logprobs="raw"), expected)
