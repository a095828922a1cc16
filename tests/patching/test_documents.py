"""Packed documents are each computed as if alone."""

import pytest
import torch

from helpers.patched_models import (
    CONFIGS,
    assert_agree,
    calls_of,
    compiled_whole,
    functions_called,
    model_pair,
    padded_batch,
    patch,
    random_model,
    transformers,
)
from helpers.tiny_models import tiny_config, tiny_model
from patching import toy


def packed(lengths, device, **marks):
    """The documents, and the collator's batch of them."""
    documents = [torch.randint(3, 100, (length,)) for length in lengths]
    batch = transformers.DataCollatorWithFlattening(**marks)(
        [{"input_ids": each.tolist()} for each in documents]
    )
    del batch["labels"]
    moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in batch.items()}
    return [each[None].to(device) for each in documents], moved


def each_alone(model, documents):
    return torch.cat([model(each, use_cache=False).logits for each in documents], 1)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_documents_do_not_see_each_other(name, use_cache, device):
    model, patched = model_pair(CONFIGS[name](), device)
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    actual, called = functions_called(lambda: patched(**batch, use_cache=use_cache).logits)
    assert_agree(actual, each_alone(model, documents))
    assert (called["varlen_attention"], called["attention"]) == (2, 0)


@pytest.mark.parametrize("lengths", [[5, 8], [1, 1], [2, 1, 9, 1]], ids=str)
@pytest.mark.parametrize("marks", [["seq_idx", "flash_attn_kwargs"], ["seq_idx"]], ids=" ".join)
@pytest.mark.parametrize("use_cache", [True, False])
def test_the_convolution_keeps_documents_apart_too(lengths, marks, use_cache, device):
    model, patched = model_pair(CONFIGS["lfm2"](), device)
    documents, batch = packed(lengths, device, **{f"return_{name}": True for name in marks})
    actual, calls = calls_of(lambda: patched(**batch, use_cache=use_cache).logits)
    assert_agree(actual, each_alone(model, documents))
    assert [name for name, _, options in calls if "cu_seqlens" in options] == ["causal_conv1d"]


@pytest.mark.parametrize("model_type", ["stablelm", "nemotron", "llama4_text"])
def test_a_model_that_drops_the_marks_or_attends_in_chunks_is_as_without_a_cache(model_type, device):
    model = tiny_model(tiny_config(model_type)).to(device)
    _, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    expected = model(**batch, use_cache=False).logits
    patch(model)
    assert_agree(model(**batch, use_cache=True).logits, expected)
    assert not vars(batch["position_ids"])


def test_attention_that_is_left_to_the_model_keeps_documents_apart(device):
    model, patched = model_pair(CONFIGS["gpt2"](), device, "eager")
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    with pytest.warns(UserWarning, match="because its weights are asked for"):
        actual = patched(**batch, use_cache=True, output_attentions=True).logits
    assert_agree(actual, each_alone(model, documents))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_documents_stay_apart_by_name(name, device):
    model = random_model(CONFIGS[name](), device)
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    expected = each_alone(model, documents)
    model.set_attn_implementation("surekern")
    assert_agree(model(**batch, use_cache=True).logits, expected)


def test_a_convolution_asks_for_seq_idx_if_it_has_only_offsets(device):
    model, x = toy.random_model(device), torch.randn(1, 9, toy.WIDTH, device=device)
    expected = model.mixer(x)
    patch(model)
    with pytest.warns(UserWarning, match="because it needs a `seq_idx`"):
        assert_agree(model.mixer(x, cu_seq_lens_q=torch.tensor([0, 4, 9], device=device)), expected)


def test_an_encoder_takes_offsets_only_with_positions_for_its_own_tokens(device):
    model, x = toy.random_model(device), torch.randn(1, 9, toy.WIDTH, device=device)
    layer = model.attention
    layer.is_causal = False
    whole, parted = layer(x, None), torch.cat([layer(part, None) for part in x.split([4, 5], 1)], 1)
    patch(model)
    marks = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 4, 9], device=device))
    assert_agree(layer(x, None, **marks, position_ids=torch.tensor([[*range(4), *range(5)]])), parted)
    with pytest.warns(UserWarning, match="may be meant for other tokens"):
        assert_agree(layer(x, None, **marks), whole)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_positions_alone_mark_documents_in_every_row(name, device):
    model, patched = model_pair(CONFIGS[name](), device)
    ids = padded_batch(None, device)[0]
    options = {"position_ids": torch.tensor([[*range(5), *range(7)], [*range(11), 0]], device=device)}
    actual, calls = calls_of(lambda: patched(ids, **options, use_cache=False).logits)
    assert [args[3].tolist() for name, args, _ in calls if name == "varlen_attention"] == [
        [0, 5, 12, 23, 24]
    ] * 2
    assert_agree(actual, model(ids, **options, use_cache=False).logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_documents_are_kept_apart_under_a_mask_of_the_callers(implementation, device):
    model, patched = model_pair(CONFIGS["llama"](), device, implementation)
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    mask = torch.full((1, 1, 13, 13), -torch.inf, device=device).triu(1)
    mask = mask == 0 if implementation == "sdpa" else mask
    assert_agree(patched(**batch, attention_mask=mask).logits, each_alone(model, documents))


def test_documents_fill_an_empty_static_cache(device):
    model, patched = model_pair(CONFIGS["llama"](), device)
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    actual = patched(batch.pop("input_ids"), None, batch.pop("position_ids"), cache, **batch).logits
    assert_agree(actual, each_alone(model, documents))


def test_documents_after_cached_tokens_are_left_with_a_warning(device):
    model, patched = model_pair(CONFIGS["llama"](), device)
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True)
    ids, positions = batch.pop("input_ids"), batch.pop("position_ids")

    def continued(each):
        cache = transformers.DynamicCache(config=each.config)
        each(documents[0], None, None, cache)
        return each(ids, None, positions, cache, **batch).logits

    with pytest.warns(UserWarning, match="may not keep packed documents apart"):
        assert_agree(continued(patched), continued(model))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_gradients_are_the_sum_of_each_documents(name, reentrant, device):
    model, patched = (each.train().requires_grad_() for each in model_pair(CONFIGS[name](), device))
    documents, batch = packed([5, 8], device, return_flash_attn_kwargs=True, return_seq_idx=True)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    each_alone(model, documents).square().mean().backward()
    patched(**batch, use_cache=False).logits.square().mean().backward()
    assert_agree(*([weight.grad for weight in each.parameters()] for each in (patched, model)))


@pytest.mark.parametrize("name", ["mistral", "lfm2"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_compiled_model_keeps_documents_apart(name, use_cache, device):
    model, patched = model_pair(CONFIGS[name](), device)
    compiled, operators = compiled_whole(patched)
    for lengths in ([5, 8], [3, 2, 4]):
        documents, batch = packed(lengths, device, return_flash_attn_kwargs=True, return_seq_idx=True)
        assert_agree(compiled(**batch, use_cache=use_cache).logits, each_alone(model, documents))
    assert operators["_surekern.varlen_attention"]
    assert not operators["_surekern.attention"]
