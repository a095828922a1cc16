"""Patched models under torch.compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from helpers.patched_models import (
    CONFIGS,
    assert_agree,
    compiled_whole,
    loss_and_gradients,
    model_pair,
    padded_batch,
    transformers,
)


@pytest.mark.parametrize("name", ["llama", "lfm2", "gemma2"])
def test_a_patched_model_compiles_whole(name, device):
    (ids, mask), (model, patched) = padded_batch("left", device), model_pair(CONFIGS[name](), device)
    compiled, operators = compiled_whole(patched)
    expected, actual = (each(ids, attention_mask=mask, use_cache=False).logits for each in (model, compiled))
    assert_agree(actual[mask.bool()], expected[mask.bool()])
    assert operators["_surekern.causal_conv1d"] + operators["_surekern.attention"] == 2


def test_a_compiled_lfm2_takes_another_length(device):
    """In a fresh thread, where no patched layer has run before."""
    model, patched = model_pair(CONFIGS["lfm2"](), device)
    compiled, operators = compiled_whole(patched)
    prompts = [torch.randint(100, (1, length), device=device) for length in (13, 9, 11, 7)]
    with ThreadPoolExecutor(1) as thread:
        for ids in prompts:
            actual = thread.submit(compiled, ids, use_cache=False).result()
            assert_agree(actual.logits, model(ids).logits)
    assert operators["_surekern.causal_conv1d"] == 2  # one graph for 13, and one for any length


def test_compiled_models_of_one_class_keep_their_own_code():
    ids, models = padded_batch(None, "cpu")[0], model_pair(CONFIGS["llama"](), "cpu")
    uses_surekern = []

    def backend(graph, _):
        is_ours = "surekern.attention" in graph.code
        return lambda *inputs: uses_surekern.append(is_ours) or graph(*inputs)

    torch.compiler.reset()
    for model in models * 2:
        torch.compile(model, fullgraph=True, backend=backend)(ids, use_cache=False)
    assert uses_surekern == [False, True] * 2


def test_a_compiled_sliding_window_needs_no_dense_mask(device):
    ids, (model, patched) = padded_batch(None, device)[0], model_pair(CONFIGS["mistral"](), device)
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))
    assert_agree(
        compiled(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits, model(ids).logits
    )
    graphs[0].graph.eliminate_dead_code()
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in graphs[0].graph.nodes]
    assert (2, 12, 4, 16) in shapes
    assert not [shape for shape in shapes if shape[-2:] == (12, 12)]


@pytest.mark.parametrize("name", ["mistral", "lfm2"])
def test_compiled_training_with_checkpoints_agrees(name, device):
    batch, (model, patched) = padded_batch("right", device), model_pair(CONFIGS[name](), device)
    patched.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    patched.compile(backend="aot_eager")
    assert_agree(*(loss_and_gradients(each, *batch, use_cache=False) for each in (patched, model)))


def test_layers_compile_one_by_one(device):
    (ids, mask), (model, patched) = padded_batch("right", device), model_pair(CONFIGS["mistral"](), device)
    torch.compiler.reset()
    for layer in patched.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert_agree(*(each(ids, attention_mask=mask, use_cache=False).logits for each in (patched, model)))


def test_compiled_decoding_with_a_static_cache_agrees(device):
    (ids, mask), (model, patched) = padded_batch("left", device), model_pair(CONFIGS["qwen2"](), device)
    results = []
    for each in (model, compiled_whole(patched)[0]):
        cache = transformers.StaticCache(model.config, max_cache_len=12)
        model(ids[:, :9], mask[:, :9], None, cache)
        results.append([each(ids[:, at : at + 1], mask, None, cache).logits for at in (9, 10, 11)])
    assert_agree(*results)
