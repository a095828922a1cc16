"""Calling a function, and comparing it with the float64 reference."""

import numpy as np
import torch

import surekern as sk
from helpers.arrays import Poisoned, as_tuple, bits_of, map_arguments, to_numpy

OUTPUT_NAMES = "((residual_|state_|q_|k_)?out|lse|logprobs|ids|ranks|tokens|counts)"
# The second call does the same in shared memory, which is all that racecheck sees, and slowly.
repeats_calls = True


def assert_same_bits(actual, expected):
    for got, wanted in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert torch.equal(bits_of(got), bits_of(wanted))


def assert_holds_the_bits_of(array, tensor):
    """Of a NumPy array."""
    expected = to_numpy(tensor)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.tobytes() == expected.tobytes()


def assert_close(actual, expected, rtol=None, atol=4e-6):
    """By default within one unit in the last place for 16-bit types. Integers are equal."""
    if not actual.is_floating_point():
        np.testing.assert_array_equal(actual.cpu().numpy().astype(np.int64), expected, strict=True)
        return
    rtol = max(torch.finfo(actual.dtype).eps, 4e-6) if rtol is None else rtol
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(
        actual.double().cpu().numpy(), np.asarray(expected, np.float64), rtol=rtol, atol=atol
    )


def assert_within_one_unit(actual, expected, largest_term=0.0):
    """Of the rounded reference, plus 2^-22 of the largest term where terms cancel."""
    limits = torch.finfo(actual.dtype)
    rounded = torch.from_numpy(np.asarray(expected)).to(actual.dtype).double().numpy()
    unit = limits.eps * 2.0 ** np.floor(np.log2(np.maximum(np.abs(rounded), limits.tiny)))
    excess = np.abs(actual.double().cpu().numpy() - rounded) / (unit + 2.0**-22 * largest_term)
    assert excess.max() <= 1


def reference(name, *args, **kwargs):
    args, kwargs = map_arguments(to_numpy, args, kwargs)
    return getattr(sk.reference, name)(*args, **kwargs)


def output_keywords(name, arrays):
    """How a function takes an array for each of its results."""
    if len(arrays) < 2:
        return dict(zip(["out"], arrays, strict=False))
    if name.endswith(("attention", "sample", "rope", "logprobs", "draft")):
        return {"out": tuple(arrays)}
    return {"out": arrays[0], "residual_out" if name.endswith("norm") else "state_out": arrays[1]}


def run(name, *args, **kwargs):
    """Call a function, then again into poisoned outputs, which must get the same bits and nothing beside."""
    function = getattr(sk, name)
    results = function(*args, **kwargs)
    if not repeats_calls:
        return results
    outs = [Poisoned(result) for result in as_tuple(results)]
    returned = function(*args, **kwargs, **output_keywords(name, [out.array for out in outs]))
    assert all(got is out.array for got, out in zip(as_tuple(returned), outs, strict=True))
    assert_same_bits(returned, results)
    assert all(out.margins_are_intact() for out in outs)
    return results


def check(name, *args, rtol=None, atol=4e-6, **kwargs):
    """`run`, and compare with the reference."""
    results = run(name, *args, **kwargs)
    for actual, expected in zip(as_tuple(results), as_tuple(reference(name, *args, **kwargs)), strict=True):
        assert_close(actual, expected, rtol, atol)
    return results


def check_attention(q, k, v, *offsets, name="attention", **options):
    """The weights are rounded to q's type before they multiply the values, which bounds the error."""
    out, lse = run(name, q, k, v, *offsets, return_lse=True, **options)
    expected_out, expected_lse = reference(name, q, k, v, *offsets, return_lse=True, **options)
    scale = options.get("v_scale")
    largest = float(v.float().nan_to_num().abs().max()) if v.numel() else 0.0
    largest *= 1 if scale is None else float(torch.as_tensor(scale).max())
    assert_close(out, expected_out, atol=max(torch.finfo(q.dtype).eps / 4, 2e-6) * largest)
    assert_close(lse, expected_lse, rtol=1e-5, atol=1e-4)
    return out, lse


def assert_possible_verdict(
    results, logits, draft, draft_probs=None, *, draft_lens=None, seed, step=0, **filters
):
    """Drafts up to the last token, which is no draft, and each one that the filters keep."""
    tokens, counts = map(to_numpy, results)
    draft = np.pad(to_numpy(draft), [(0, 0), (0, 1)], constant_values=-1)
    places = np.arange(draft.shape[1])
    if draft_lens is not None:
        draft[places >= np.reshape(to_numpy(draft_lens), (-1, 1))] = -1
    assert (tokens.shape, counts.shape) == (draft.shape, draft.shape[:1])
    assert (counts >= 1).all()
    assert ((tokens >= 0) == (places < counts[:, None])).all()
    assert (((tokens == draft) & (tokens >= 0)) == (places < counts[:, None] - 1)).all()
    for place in places:
        probs, rows = reference("filtered_probs", logits[:, place], **filters), counts > place
        assert (probs[rows, tokens[rows, place]] > 0).all()


def record_calls(monkeypatch, names):
    """Notes each call of these surekern functions as (name, args, kwargs)."""
    calls = []
    for name in names:
        function = getattr(sk, name)
        monkeypatch.setattr(
            sk, name, lambda *a, _name=name, _f=function, **k: calls.append((_name, a, k)) or _f(*a, **k)
        )
    return calls
