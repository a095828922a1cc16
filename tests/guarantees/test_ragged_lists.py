"""A list whose rows differ in length is refused as ragged."""

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import randn, to_numpy


def paged(x, rows):
    cache = x.reshape(4, 1, 1, 8)
    return sk.paged_attention(x[:, :8].reshape(2, 1, 1, 8), cache, cache, rows, [1, 1])


CALLS = {
    "process_logits: tokens": lambda x, rows: sk.process_logits(x, tokens=rows),
    "verify_draft: draft": lambda x, rows: sk.verify_draft(x.reshape(2, 2, 8), rows, seed=0),
    "paged_attention: page_table": paged,
}
RAGGED = [[[0, 1], [2]], [[0], []], [[0], 1], (range(2), (1,)), [[[0], [1, 2]], [[0], [1]]]]
every_call = pytest.mark.parametrize("label", CALLS)


@every_call
def test_eagerly(label, device):
    for rows in [*RAGGED, [np.arange(2), np.arange(3)], [np.zeros((2, 2), int), np.zeros((2, 3), int)]]:
        with pytest.raises(TypeError, match=f"^{label} is ragged: its row 1 differs in length"):
            CALLS[label](randn(2, 16, device=device), rows)


@every_call
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled(label, dynamic, device):
    for rows in RAGGED[:3]:
        torch.compiler.reset()
        compiled = torch.compile(CALLS[label], fullgraph=True, dynamic=dynamic, backend="aot_eager")
        with pytest.raises(TypeError, match=f"^{label} is ragged: its row 1 differs in length"):
            compiled(randn(2, 16, device=device), rows)


@every_call
def test_in_jax(label):
    jax = pytest.importorskip("jax", reason="the jax extra is not installed")
    with pytest.raises(TypeError, match=f"^{label} is ragged"):
        jax.jit(lambda x: CALLS[label](x, RAGGED[0]))(to_numpy(randn(2, 16, device="cpu")))


def test_in_a_samplers_setup():
    with pytest.raises(TypeError, match=r"^Sampler\.setup: top_k is ragged"):
        sk.Sampler(2).setup([0, 1], top_k=[[1, 2], 3])
