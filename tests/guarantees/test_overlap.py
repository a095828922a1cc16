"""Overlap between arrays."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import randn
from helpers.checks import assert_same_bits


def test_interleaved_views_are_fine(device):
    memory = randn(6, 2, 64, device=device)
    expected = sk.rms_norm(memory[:, 0])
    assert_same_bits(sk.rms_norm(memory[:, 0], out=memory[:, 1]), expected)
    columns = randn(6, 64, 2, device=device)
    expected = sk.rms_norm(columns[..., 0])
    assert_same_bits(sk.rms_norm(columns[..., 0], out=columns[..., 1]), expected)


def test_a_shifted_view_is_not(device):
    memory = randn(7, 64, device=device)
    with pytest.raises(
        ValueError, match="out shares memory with x, but must be separate or exactly the same view"
    ):
        sk.rms_norm(memory[:6], out=memory[1:])
    with pytest.raises(ValueError, match="out shares memory with weight"):
        sk.rms_norm(memory, memory[3], out=memory)


@settings(max_examples=600)
@given(
    shape=st.tuples(*[st.integers(1, 4)] * 3),
    strides=st.tuples(*[st.tuples(*[st.integers(-24, 24)] * 3)] * 2),
    shift=st.integers(-40, 40),
)
def test_overlap_is_decided_exactly(shape, strides, shift):
    memory = np.arange(600, dtype=np.float32)
    x, out = (
        np.lib.stride_tricks.as_strided(memory[start:], shape, [4 * stride for stride in steps])
        for start, steps in zip((300, 300 + shift), strides, strict=True)
    )
    assume(not np.array_equal(x, out))  # in place, which is allowed
    if len(np.unique(out)) < out.size or np.intersect1d(x, out).size:
        with pytest.raises(ValueError, match=r"overlaps itself|shares memory"):
            sk.rms_norm(x, out=out)
    else:
        np.testing.assert_allclose(sk.rms_norm(x, out=out), sk.reference.rms_norm(x), rtol=1e-5)
