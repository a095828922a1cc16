"""A few rows for each public function: small calls that together use all its arrays.

The tests in guarantees/ and frameworks/ run over this table, and fail if it lacks a function or an array.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import surekern as sk
from helpers import torch_definitions
from helpers.arrays import FLOAT8, Poisoned, as_tuple, map_arguments, randn, to_numpy
from helpers.checks import assert_close, assert_possible_verdict, output_keywords, reference
from helpers.scans import assert_accurate


@dataclass(frozen=True)
class Case:
    name: str
    # From `values(*shape)` and `array(list)` to (args, kwargs).
    build: Callable
    # The positions of the arguments that are updated in place. They are also the last results.
    updates: tuple = ()
    atol_in_eps: float = 0.0
    gives_float8: bool = False

    @property
    def function(self):
        return getattr(sk, self.name)

    def arguments(self, device, dtype=torch.bfloat16):
        args, kwargs = self.build(
            lambda *shape: randn(*shape, device=device, dtype=dtype),
            lambda items: torch.tensor(
                items, dtype=torch.int32 if type(np.ravel(items).tolist()[0]) is int else None, device=device
            ),
        )
        return list(args), kwargs

    def call(self, args, kwargs):
        """Leaves the arguments as they are."""
        args = [value.clone() if position in self.updates else value for position, value in enumerate(args)]
        return as_tuple(self.function(*args, **kwargs))

    def out_keywords(self, arrays):
        return output_keywords(self.name, arrays[: len(arrays) - len(self.updates)])

    def poisoned_outputs(self, args, kwargs):
        """An array for each result that is not an updated argument."""
        results = self.call(args, kwargs)
        return [Poisoned(result).array for result in results[: len(results) - len(self.updates)]]

    def assert_right(self, results, args, kwargs, atol=4e-6):
        if self.name == "sample":  # any token that the filters keep
            filters = {
                name: value for name, value in kwargs.items() if name not in ("seed", "step", "logprobs")
            }
            probs = reference("filtered_probs", *args, **filters)
            tokens = to_numpy(results[0])
            assert (tokens >= 0).all()
            drawn = np.take_along_axis(probs, tokens[..., None], -1)[..., 0]
            assert (drawn > 0).all()
            assert_close(results[1], np.log(drawn), atol=atol)
            return
        if self.name == "verify_draft":
            assert_possible_verdict(results, *args, **kwargs)
            return
        if self.name.startswith(("selective", "gated_delta")):
            # A few small results may be all that is left of larger terms.
            assert_accurate(
                tuple(results), reference(self.name, *args, **kwargs), args[0].dtype, least_size=2.0
            )
            return
        atol += self.atol_in_eps * torch.finfo(args[0].dtype).eps
        for actual, expected in zip(results, as_tuple(reference(self.name, *args, **kwargs)), strict=True):
            limits = torch.finfo(actual.dtype if actual.is_floating_point() else torch.float32)
            assert_close(actual, expected, atol=atol + limits.tiny * limits.eps)


def _norm(values, array):
    return (values(3, 5, 200), values(200), values(200)), {"eps": 1e-3}


def _add_norm(values, array):
    return (values(3, 5, 200), values(3, 5, 200), values(200), values(200)), {"weight_offset": 1.0}


def _to_float8(build):
    def scaled(values, array):
        args, options = build(values, array)
        return args, options | {"out_scale": array([0.25])}

    return scaled


def _gated_norm(values, array):
    return (values(3, 5, 200), values(3, 5, 200), values(200)), {"group_size": 40}


def _conv(values, array):
    options = {"activation": "silu", "state": values(2, 24, 5), "return_state": True}
    options |= {"has_state": array([True, False]), "slots": array([1, 0]), "rewind": array([2, 0])}
    return (values(2, 24, 70), values(24, 4), values(24)), options


def _packed_conv(values, array):
    options = {"cu_seqlens": array([0, 2, 2, 61]), "state": values(3, 24, 3), "return_state": True}
    options |= {"slots": array([2, 2, 0]), "slots_out": array([1, 0, 2])}
    return (values(70, 24), values(24, 4), values(24)), options


def _update(values, array):
    options = {"slots": array([4, -1, 1]), "rewind": array([1, 0, 0]), "return_state": True}
    return (values(3, 24, 2), values(5, 24, 4), values(24, 4), values(24)), options


def _filters(values, array):
    settings = {"temperature": 0.7, "top_k": array([0, 40, 7, 300]), "top_p": array([0.9, 0.5, 1.0, 0.3])}
    return (values(4, 1000),), {**settings, "min_p": 0.01}


def _sample(values, array):
    args, settings = _filters(values, array)
    return args, {**settings, "seed": array([5, 6, 7, 8]), "step": 2**40 + 3, "logprobs": "filtered"}


def _filters_by_row(values, array):
    settings = {"temperature": array([0.7, 1.0, 0.0, 2.0]), "min_p": array([0.0, 0.1, 0.0, 0.02])}
    return (values(4, 1000),), {**settings, "top_k": 500, "top_p": 0.95}


def _sample_by_row(values, array):
    args, settings = _filters_by_row(values, array)
    return args, {**settings, "seed": 5, "step": array([0, 1, 2, 3]), "logprobs": "filtered"}


def _processing(values, array):
    options = {"tokens": array([[7, 7, 950, -1, 7, 3], [1, 2, 3, 4, 5, 6], [0] * 6, [999, 8, 8, 8, 9, 9]])}
    options |= {"token_lens": array([6, 3, 0, 5]), "prompt_lens": array([2, 3, 0, 1])}
    options |= {
        name: array([1.5, 0.5, 1.0, 2.0])
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")
    }
    options |= {
        "bias_ids": array([[7, 7, 40], [3, -1, 999], [5, 6, 5], [8, 0, 1]]),
        "bias_values": values(4, 3),
    }
    return (values(4, 1000),), options | {
        "allowed": array([[-1 - 37 * word * row for word in range(30)] for row in range(4)])
    }


def _top_logprobs(values, array):
    return (values(2, 3, 1000), 20), {}


def _token_logprobs(values, array):
    return (values(2, 3, 1000), array([[5, 999, 0], [17, 64, 300]])), {}


def _verification(values, array):
    (_,), settings = _filters(values, array)
    logits, by_row = values(4, 3, 1000), _filters_by_row(values, array)[1]
    draft_probs = (logits[:, :2].float() + values(4, 2, 1000)).softmax(-1).to(logits.dtype)
    settings |= {name: by_row[name] for name in ("temperature", "min_p")} | {
        "draft_lens": array([2, 2, 1, 0])
    }
    draws = {"seed": array([5, 6, 7, 8]), "step": array([0, 1, 2, 3])}
    return (logits, array(logits[:, :2].argmax(-1).tolist()), draft_probs), settings | draws


def _angles(values, *shape):
    angles = 3 * values(*shape)
    return {"cos": angles.cos(), "sin": angles.sin()}


def _rope(values, array):
    return (values(2, 9, 5, 64), values(2, 9, 2, 64)), _angles(values, 9, 16)


def _rope_with_norms(values, array):
    options = {"positions": array([49, 0, 7, 8, 9]), "q_weight": values(64), "k_weight": values(64)}
    return (
        values(5, 5, 64),
        values(5, 2, 64),
    ), _angles(values, 50, 32) | options | {"interleaved": True}


def _gated_activation(values, array):
    return (values(3, 5, 200), values(3, 5, 200)), {"activation": "gelu"}


def _attention(values, array):
    options = {"q_lens": array([70, 33]), "kv_lens": array([150, 140]), "kv_starts": array([0, 9])}
    options |= {"causal": True, "sinks": values(4), "return_lse": True}
    return (values(2, 70, 4, 64), values(2, 150, 2, 64), values(2, 150, 2, 64)), options


def _masked_attention(values, array):
    options = {"mask": values(2, 1, 70, 150) > -1, "q_offset": array([0, 90]), "causal": True}
    options |= {"alibi_slopes": array([0.25, 0.06, 0.02, 0.004]), "return_lse": True}
    return (values(2, 70, 4, 64), values(2, 150, 2, 64), values(2, 150, 2, 64)), options


def _dropout(array, sequences):
    return {"dropout": 0.25, "seed": array([5, 6, 7][:sequences]), "step": array([3, 0, 1][:sequences])}


def _biased_attention(values, array):
    options = {"mask": values(4, 70, 150), "return_lse": True} | _dropout(array, 2)
    return (values(2, 70, 4, 64), values(2, 150, 2, 64), values(2, 150, 2, 64)), options


def _packed_attention(values, array):
    options = {"cu_seqlens_q": array([0, 70, 70, 100]), "cu_seqlens_k": array([0, 140, 150, 200])}
    options |= {"max_seqlen_q": 70, "window": (90, None), "softcap": 5.0, "return_lse": True}
    options |= {"alibi_slopes": array([0.25, 0.06, 0.02, 0.004]), "sinks": values(4)} | _dropout(array, 3)
    return (values(103, 4, 64), values(200, 2, 64), values(200, 2, 64)), options


def _cache(values, array):
    return (
        values(12, 16, 2, 64),
        values(12, 16, 2, 64),
        array([[7, 0, 3, 9, 4], [11, 2, 5, 1, 6], [8, 10, 0, 0, 0]]),
    )


def _decoding(values, array):
    options = {"window": (60, None), "sinks": values(4), "return_lse": True}
    options["mask"] = array([[[True, False], [False, True]]] * 3)
    return (values(3, 2, 4, 64), *_cache(values, array), array([80, 53, 0])), options


def _mixed_batch(values, array):
    options = {"cu_seqlens_q": array([0, 70, 71, 73]), "return_lse": True}
    options["alibi_slopes"] = array([0.25, 0.06, 0.02, 0.004])
    return (values(75, 4, 64), *_cache(values, array), array([80, 53, 20])), options


def _append(values, array):
    arrays = values(25, 2, 64), values(25, 2, 64), *_cache(values, array), array([80, 53, 20])
    return arrays, {"cu_seqlens": array([0, 20, 21, 23])}


def _on_float8_caches(build):
    def scaled(values, array):
        (*news, k_cache, v_cache, table, lengths), options = build(values, array)
        scales = {"k_scale": array([0.5, 0.25]), "v_scale": array([1.0, 0.5])}
        return (*news, k_cache.to(FLOAT8), v_cache.to(FLOAT8), table, lengths), options | scales

    return scaled


def _merge(values, array):
    lse_a, lse_b = (array(torch.randn(15).tolist()).view(3, 5) for _ in range(2))
    return (values(3, 5, 72), lse_a, values(3, 5, 72), lse_b), {}


def _slots(values, array, *state_shape):
    options = {"state": values(2, *state_shape), "has_state": array([True, False]), "return_state": True}
    return options | {"slots": array([0, 0]), "slots_out": array([1, 0])}


def _selective(values, array, tokens, state=()):
    arrays = values(*tokens, 4, 24), *state, values(*tokens, 4), -values(4).abs()
    options = {
        "gate": values(*tokens, 4, 24),
        "dt_bias": values(4),
        "dt_softplus": True,
        "dt_limit": (0.0, 1.0),
    }
    return (*arrays, values(*tokens, 2, 16), values(*tokens, 2, 16), values(4, 24)), options


def _packed_selective(values, array):
    args, options = _selective(values, array, (70,))
    options["resets"] = array([token in (4, 40) for token in range(70)])
    return args, options | _slots(values, array, 4, 24, 16) | {"cu_seqlens": array([0, 9, 61])}


def _mamba1(values, array):
    arrays = (
        values(2, 70, 24, 1),
        values(2, 70, 24),
        -values(24, 16).abs(),
        values(2, 70, 1, 16),
        values(2, 70, 1, 16),
    )
    return arrays, {"dt_softplus": True, "return_state": True}


def _selective_update(values, array):
    args, options = _selective(values, array, (3, 2), [values(6, 4, 24, 16)])
    slots = {"slots": array([4, -1, 1]), "slots_out": array([[4, 5], [2, 2], [-1, 0]])}
    return args, options | slots | {"return_state": True}


def _delta(values, *tokens):
    keys = values(*tokens, 2, 32), values(*tokens, 2, 32)
    return *keys, values(*tokens, 4, 24), -values(*tokens, 4).abs(), values(*tokens, 4).sigmoid()


def _packed_delta(values, array):
    options = {"l2_norm": True, "scale": 0.5, "cu_seqlens": array([0, 9, 61])}
    return _delta(values, 70), options | _slots(values, array, 4, 32, 24)


def _delta_update(values, array):
    options = {
        "l2_norm": True,
        "slots": array([4, -1, 1]),
        "slots_out": array([3, 2, 1]),
        "return_state": True,
    }
    return (*_delta(values, 3), values(5, 4, 32, 24)), options


CASES = [
    Case("rms_norm", _norm),
    Case("layer_norm", _norm),
    Case("add_rms_norm", _add_norm),
    Case("add_layer_norm", _add_norm),
    Case("gated_rms_norm", _gated_norm),
    Case("causal_conv1d", _conv),
    Case("causal_conv1d", _packed_conv),
    Case("causal_conv1d_update", _update, updates=(1,)),
    Case("sample", _sample),
    Case("filtered_probs", _filters),
    Case("attention", _attention, atol_in_eps=1.0),
    Case("varlen_attention", _packed_attention, atol_in_eps=1.0),
    Case("paged_attention", _decoding, atol_in_eps=1.0),
    Case("paged_attention", _mixed_batch, atol_in_eps=1.0),
    Case("append_kv", _append, updates=(2, 3)),
    Case("merge_attention", _merge),
    Case("selective_scan", _packed_selective),
    Case("selective_scan", _mamba1),
    Case("selective_state_update", _selective_update, updates=(1,)),
    Case("gated_delta_rule", _packed_delta),
    Case("gated_delta_update", _delta_update, updates=(5,)),
    Case("rope", _rope),
    Case("rope", _rope_with_norms),
    Case("gated_activation", _gated_activation),
    Case("process_logits", _processing),
    Case("top_logprobs", _top_logprobs),
    Case("token_logprobs", _token_logprobs),
    Case("verify_draft", _verification),
    Case("gated_activation", _to_float8(_gated_activation), gives_float8=True),
    Case("rms_norm", _to_float8(_norm), gives_float8=True),
    Case("layer_norm", _to_float8(_norm), gives_float8=True),
    Case("add_rms_norm", _to_float8(_add_norm), gives_float8=True),
    Case("add_layer_norm", _to_float8(_add_norm), gives_float8=True),
    Case("sample", _sample_by_row),
    Case("filtered_probs", _filters_by_row),
    Case("attention", _masked_attention, atol_in_eps=1.0),
    Case("attention", _biased_attention, atol_in_eps=1.0),
    Case("paged_attention", _on_float8_caches(_decoding), atol_in_eps=1.0),
    Case("append_kv", _on_float8_caches(_append), updates=(2, 3), gives_float8=True),
]

WITH_GRADIENTS = [case for case in CASES if hasattr(torch_definitions, case.name) and not case.gives_float8]

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_case_with_gradients = pytest.mark.parametrize("case", WITH_GRADIENTS, ids=lambda case: case.name)


def convert_tensors(convert, args, kwargs):
    return map_arguments(
        lambda value: convert(value) if isinstance(value, torch.Tensor) else value, args, kwargs
    )


def grown(array):
    """With twice the width, channels, vocabulary or head size, which each case has one size for."""
    for axis, size in enumerate(array.shape):
        if size in (24, 64, 72, 1000) or (size == 200 and axis == array.ndim - 1):
            return array.index_select(axis, torch.arange(2 * size, device=array.device) // 2)
    return array.clone()


def array_arguments(args, kwargs):
    """Each array argument as (container, key), so that a test can replace it."""
    places = [(args, position) for position in range(len(args))] + [(kwargs, name) for name in kwargs]
    return [(container, key) for container, key in places if isinstance(container[key], torch.Tensor)]


def has_float8(case):
    args, kwargs = case.arguments("cpu")
    return case.gives_float8 or any(
        holder[key].dtype == torch.float8_e4m3fn for holder, key in array_arguments(args, kwargs)
    )


def of_arrays(case, args, kwargs):
    """The case as a function of a list of its array arguments, and those."""
    places = [key for _, key in array_arguments(args, kwargs)]

    def function(arrays, **outs):
        given = dict(zip(places, arrays, strict=True))
        positional = [given.get(position, value) for position, value in enumerate(args)]
        keywords = {name: given.get(name, value) for name, value in kwargs.items()}
        return as_tuple(case.function(*positional, **keywords, **outs))

    return function, [container[key] for container, key in array_arguments(args, kwargs)]
