"""Tensors without memory get results without memory. Nested and sparse ones are refused."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import surekern as sk
from helpers.arrays import as_tuple, is_poison, randn
from helpers.both_passes import Call, every_function
from helpers.cases import WITH_GRADIENTS, array_arguments, convert_tensors, every_case, of_arrays
from helpers.gradients import gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")


def layouts(tensors):
    return [(tensor.shape, tensor.dtype, tensor.stride()) for tensor in tensors]


def both_passes(case, args, kwargs):
    results = case.call(args, kwargs)
    changes = [torch.ones_like(result) for result in results]
    return *results, *(gradients(case.function, args, kwargs, changes) if case in WITH_GRADIENTS else ())


def to_meta(tensor):
    return tensor.to("meta")


@every_case
def test_meta_and_fake_tensors_get_the_layouts_of_real_results_and_gradients(case):
    arguments = case.arguments("cpu")
    expected = layouts(both_passes(case, *arguments))
    on_meta = both_passes(case, *convert_tensors(to_meta, *arguments))
    with FakeTensorMode() as mode:
        fakes = both_passes(case, *convert_tensors(mode.from_tensor, *arguments))
    assert layouts(on_meta) == layouts(fakes) == expected
    assert all(tensor.is_meta for tensor in on_meta)
    assert all(mode.is_our_fake(tensor) for tensor in fakes)


@every_function
def test_meta_tensors_work_with_any_of_the_options(name):
    for seed in range(6):
        call = Call.varied(name, seed, "cpu")
        args, kwargs = convert_tensors(to_meta, call.args, call.kwargs)
        on_meta, real = call.case.call(args, kwargs), call.case.call(call.args, call.kwargs)
        assert [(each.shape, each.dtype) for each in on_meta] == [(each.shape, each.dtype) for each in real]


@every_case
def test_meta_results_may_be_given(case):
    args, kwargs = convert_tensors(to_meta, *case.arguments("cpu"))
    outs = case.call(args, kwargs)
    results = as_tuple(case.function(*args, **kwargs, **case.out_keywords(outs)))
    assert all(results[number] is outs[number] for number in range(len(outs) - len(case.updates)))


def test_meta_tensors_take_lists_and_fresh_seeds_and_are_checked():
    q = torch.empty(2, 5, 4, 8, device="meta")
    assert sk.attention(q, q, q, kv_lens=[3, 5], dropout=0.5).shape == q.shape
    assert sk.sample(q).shape == (2, 5, 4)
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \(4,\), but x's last axis is 8"):
        sk.rms_norm(q, q[0, 0, :, 0])


def test_meta_and_real_tensors_do_not_mix(device):
    x, weight = randn(3, 8, device=device), torch.empty(8, device="meta")
    out = torch.full_like(x, torch.nan)
    for options in ({}, {"out": out}):
        with pytest.raises(ValueError, match=f"rms_norm: weight is on meta, but x is on {device}"):
            sk.rms_norm(x, weight, **options)
    with pytest.raises(ValueError, match=f"rms_norm: out is on {device}.*, but x is on meta"):
        sk.rms_norm(x.to("meta"), out=out)
    assert is_poison(out)


NESTED = "is a nested tensor, .* cu_seqlens .* varlen_attention"
IRREGULAR = {
    "strided": (lambda x: torch.nested.nested_tensor([x, x[:2]]), NESTED),
    "jagged": (lambda x: torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged), NESTED),
    "coo": (torch.Tensor.to_sparse, r"is sparse .* use \.to_dense"),
    "csr": (torch.Tensor.to_sparse_csr, r"is sparse .* use \.to_dense"),
}


@every_case
def test_a_nested_or_sparse_tensor_is_refused_as_any_argument(case, device):
    args, kwargs = case.arguments(device)
    function, arrays = of_arrays(case, args, kwargs)
    keys, results = [key for _, key in array_arguments(args, kwargs)], case.call(args, kwargs)
    for make, message in IRREGULAR.values():
        irregular = make(randn(3, 8, device=device))
        for place, key in enumerate(keys):
            name = key if isinstance(key, str) else r"\w+"
            with pytest.raises(TypeError, match=f"^{case.name}: {name} {message}"):
                function([*arrays[:place], irregular, *arrays[place + 1 :]])
        if outs := case.out_keywords([irregular, *results[1:]]):
            with pytest.raises(TypeError, match=message):
                function(arrays, **outs)


@pytest.mark.parametrize("kind", IRREGULAR)
def test_so_it_is_with_gradients_compiled_and_beside_another_frameworks_array(kind):
    (make, message), x = IRREGULAR[kind], torch.randn(3, 8)
    torch.compiler.reset()
    for call in [
        lambda: sk.gated_activation(x.clone().requires_grad_(), make(x)),
        lambda: torch.compile(sk.rms_norm, backend="eager")(make(x)),
        lambda: sk.gated_activation(x.numpy(), make(x)),
        lambda: sk.Sampler(4).sample(make(x)),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
