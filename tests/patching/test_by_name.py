"""`attn_implementation="surekern"`, without `patch`."""

import copy

import pytest
import torch

from helpers.patched_models import (
    CONFIGS,
    SMALL,
    assert_agree,
    compiled_whole,
    functions_called,
    padded_batch,
    random_model,
    transformers,
)


def test_a_static_cache_without_a_mask(device):
    model = random_model(CONFIGS["llama"](), device)
    ids = torch.randint(100, (1, 5), device=device)
    expected = model(ids).logits
    model.set_attn_implementation("surekern")
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    actual = torch.cat([model(part, past_key_values=cache).logits for part in (ids[:, :4], ids[:, 4:])], 1)
    assert_agree(actual, expected)


def by_name(config, device):
    """An eager model, and a copy that names surekern."""
    model = random_model(config, device, "eager")
    named = copy.deepcopy(model)
    named.set_attn_implementation("surekern")
    return model, named


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2", "bert"])
@pytest.mark.parametrize("side", [None, "left", "right"])
def test_it_gives_what_eager_attention_gives(name, side, device):
    (ids, mask), (model, named) = padded_batch(side, device), by_name(CONFIGS[name](), device)
    actual, called = functions_called(lambda: named(ids, attention_mask=mask).logits)
    assert called == {"attention": 2}
    assert_agree(actual[mask.bool()], model(ids, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_attention_weights_come_from_eager_attention(name, device):
    ids, (model, named) = padded_batch(None, device)[0], by_name(CONFIGS[name](), device)
    with pytest.warns(UserWarning, match="because its weights are asked for"):
        actual = named(ids, output_attentions=True).attentions
    assert_agree(actual, model(ids, output_attentions=True).attentions)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_it_compiles_whole(name, device):
    (ids, mask), (model, named) = padded_batch("right", device), by_name(CONFIGS[name](), device)
    compiled, operators = compiled_whole(named)
    expected, actual = (each(ids, attention_mask=mask, use_cache=False).logits for each in (model, compiled))
    assert_agree(actual[mask.bool()], expected[mask.bool()])
    assert operators == {"_surekern.attention": 2}


def test_a_model_that_asks_whether_it_has_sdpa_gets_whole_masks():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.Gemma4TextConfig(
        **SMALL | layers, num_kv_shared_layers=2, global_head_dim=16, vocab_size_per_layer_input=100
    )
    ids, _ = padded_batch(None, "cpu")
    assert_agree(*(model(ids, logits_to_keep=3).logits for model in by_name(config, "cpu")))


def test_a_model_that_works_only_with_implementations_it_knows_is_refused():
    sizes = {"num_local_experts": 4, "dense_intermediate_size": 32, "shared_intermediate_size": 32}
    _, named = by_name(transformers.AutoConfig.for_model("minimax_m3_vl_text", **SMALL, **sizes), "cpu")
    with pytest.raises(ValueError, match='attn_implementation="surekern" cannot be used'):
        named(padded_batch(None, "cpu")[0])
