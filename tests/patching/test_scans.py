"""State-space and delta-rule layers, in tiny models of each kind."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import CheckpointError

from helpers.patched_models import (
    assert_agree,
    compiled_whole,
    functions_called,
    padded_batch,
    patch,
    transformers,
)
from helpers.tiny_models import tiny_config, tiny_model

MAMBAS = [
    "mamba",
    "falcon_mamba",
    "jamba",
    "mamba2",
    "bamba",
    "nemotron_h",
    "granitemoehybrid",
    "falcon_h1",
    "zamba2",
]
DELTA_RULES = ["qwen3_next", "qwen3_5_text"]
every_model = pytest.mark.parametrize("model_type", MAMBAS + DELTA_RULES)
one_of_each = pytest.mark.parametrize("model_type", ["jamba", "bamba", "qwen3_next"])


def model_pair(model_type, device):
    """The model, its patched copy, and the name of its scan."""
    model = tiny_model(tiny_config(model_type)).to(device).requires_grad_(False)
    patched, scan = copy.deepcopy(model), "selective_scan" if model_type in MAMBAS else "gated_delta_rule"
    assert f"causal_conv1d, {scan}" in patch(patched).values()
    return model, patched, scan


def generated(model, *args, **kwargs):
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    found = model.generate(*args, **kwargs, **options, output_logits=True, return_dict_in_generate=True)
    return found.sequences, found.logits


@every_model
def test_a_patched_model_generates_what_it_did(model_type, device, recwarn):
    model, patched, scan = model_pair(model_type, device)
    ids, mask = padded_batch("left", device)
    actual, called = functions_called(lambda: generated(patched, ids, attention_mask=mask))
    assert_agree(actual, generated(model, ids, attention_mask=mask))
    layers = called["causal_conv1d"]
    assert layers > 0
    assert called[scan] + called["selective_state_update"] == 5 * layers
    assert not [warning for warning in recwarn if "a scan" in str(warning.message)]


def packed(lengths, device, **marks):
    documents = [torch.randint(3, 60, (1, length), device=device) for length in lengths]
    collate = transformers.DataCollatorWithFlattening(return_seq_idx=True, **marks)
    batch = collate([{"input_ids": each[0].tolist()} for each in documents])
    return documents, {
        name: each.to(device) if torch.is_tensor(each) else each
        for name, each in batch.items()
        if name != "labels"
    }


@every_model
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_documents_are_each_as_if_alone(model_type, with_offsets, use_cache, device):
    model, patched, _ = model_pair(model_type, device)
    documents, batch = packed([5, 1, 8], device, return_flash_attn_kwargs=with_offsets)
    expected = torch.cat([model(each, use_cache=False).logits for each in documents], 1)
    assert_agree(patched(**batch, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize("model_type", ["mamba", "mamba2"])
def test_a_cache_goes_on_from_the_last_document(model_type, device):
    model, patched, _ = model_pair(model_type, device)
    documents, batch = packed([5, 8], device)
    caches = patched(**batch, use_cache=True)[1], model(documents[1], use_cache=True)[1]
    token = documents[0][:, :1]
    assert_agree(*(model(token, cache_params=cache, use_cache=True).logits for cache in caches))


def trainable_pair(model_type, device):
    model, patched, scan = model_pair(model_type, device)
    return model.train().requires_grad_(), patched.train().requires_grad_(), scan


def assert_same_gradients(patched, model):
    assert_agree(*([weight.grad for weight in each.parameters()] for each in (patched, model)))


@every_model
def test_training_agrees(model_type, device, recwarn):
    model, patched, scan = trainable_pair(model_type, device)
    ids = padded_batch(None, device)[0]
    logits, called = functions_called(lambda: patched(ids, use_cache=False).logits)
    assert called[scan] == called["causal_conv1d"] > 0
    assert not [warning for warning in recwarn if "a scan" in str(warning.message)]
    logits.square().mean().backward()
    model(ids, use_cache=False).logits.square().mean().backward()
    assert_same_gradients(patched, model)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("model_type", ["mamba", "falcon_mamba", "jamba", "mamba2", "bamba", "qwen3_next"])
@pytest.mark.parametrize("checkpoints", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_the_gradients_are_the_sum_of_each_documents(model_type, checkpoints, device):
    """Two batches, so that each is computed again with its own marks."""
    model, patched, _ = trainable_pair(model_type, device)
    if checkpoints:
        patched.gradient_checkpointing_enable(checkpoints)
    batches = [packed(lengths, device, return_flash_attn_kwargs=True) for lengths in ([5, 1, 8], [9, 5])]
    sum(patched(**batch, use_cache=False).logits.square().sum() for _, batch in batches).div(100).backward()
    documents = [each for documents, _ in batches for each in documents]
    sum(model(each, use_cache=False).logits.square().sum() for each in documents).div(100).backward()
    assert_same_gradients(patched, model)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_another_checkpoint_does_not_lose_the_marks_in_silence(training, reentrant):
    _, patched, _ = trainable_pair("mamba", "cpu")
    layers, kind = (
        patched.backbone.layers,
        CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT,
    )
    layers[0] = checkpoint_wrapper(layers[0], kind)
    with pytest.raises(
        (NotImplementedError, CheckpointError), match=r"cannot keep packed documents apart|[Rr]ecomput"
    ):
        patched.train(training)(**packed([5, 8], "cpu")[1], use_cache=False).logits.sum().backward()


@pytest.mark.parametrize("with_offsets", [False, True])
def test_a_compiled_hybrid_trains_on_packed_documents(with_offsets, device):
    model, patched, _ = trainable_pair("bamba", device)
    documents, batch = packed([5, 1, 8], device, return_flash_attn_kwargs=with_offsets)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=with_offsets)
    compiled(**batch, use_cache=False).logits.square().mean().backward()
    torch.cat([model(each, use_cache=False).logits for each in documents], 1).square().mean().backward()
    assert_same_gradients(patched, model)


@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "qwen3_5_text"])
def test_gradients_pass_through_a_cache(model_type, device):
    model, patched, _ = trainable_pair(model_type, device)
    ids = padded_batch(None, device)[0][:1]
    first = patched.eval()(ids[:, :-1], use_cache=True)
    name = list(first)[1]
    last = patched(ids[:, -1:], **{name: first[name]}, use_cache=True)
    torch.cat([first.logits, last.logits], 1).square().mean().backward()
    model(ids, use_cache=False).logits.square().mean().backward()
    assert_same_gradients(patched, model)


@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "qwen3_5_text"])
def test_a_patched_model_compiles_whole(model_type, device):
    model, patched, scan = model_pair(model_type, device)
    compiled, operators = compiled_whole(patched)
    for ids in (padded_batch(None, device)[0][:, :length] for length in (12, 7)):
        assert_agree(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
    assert operators[f"_surekern.{scan}"]


@one_of_each
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_no_worse_than_the_models_own(model_type, autocast, device):
    model, patched, _ = model_pair(model_type, device)
    ids = padded_batch(None, device)[0]
    exact = model(ids).logits
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = (
            ((each if autocast else each.bfloat16())(ids).logits - exact).abs().median()
            for each in (patched, model)
        )
    assert ours <= 1.5 * theirs
