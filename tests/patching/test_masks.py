"""A model's masks reach the kernels as lengths and windows, where that is exact."""

import random
import warnings

import pytest
import torch

from helpers.patched_models import (
    CONFIGS,
    SMALL,
    assert_agree,
    attention_options,
    compiled_whole,
    functions_called,
    model_pair,
    padded_batch,
    patch,
    transformers,
)
from helpers.tiny_models import tiny_config, tiny_model
from patching import toy


def padding(rows, device):
    return torch.tensor([[int(each) for each in row] for row in rows], device=device)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_padding_becomes_starts_and_lengths(name, mode, device):
    model, patched = model_pair(CONFIGS[name](), device)
    ids, mask = padded_batch(None, device)[0], padding(["000111111111", "011111110000"], device)
    with mode():
        actual, (options, _) = attention_options(lambda: patched(ids, attention_mask=mask).logits)
    assert "mask" not in options
    assert (options["kv_starts"].tolist(), options["kv_lens"].tolist()) == ([3, 1], [12, 8])
    assert_agree(actual[mask.bool()], model(ids, attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss"])
def test_a_sliding_window_becomes_a_window(name, device):
    ids, (model, patched) = padded_batch(None, device)[0], model_pair(CONFIGS[name](), device)
    actual, calls = attention_options(lambda: patched(ids).logits)
    assert calls[0]["window"] == (3, 0)
    assert not any("mask" in options for options in calls)
    assert_agree(actual, model(ids).logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_an_encoders_window_has_two_sides(implementation, device):
    config = transformers.ModernBertConfig(**SMALL, local_attention=4, pad_token_id=0)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).to(device).eval()
    ids, mask = padded_batch("right", device)
    expected = model.requires_grad_(False)(ids, attention_mask=mask).last_hidden_state
    patch(model)
    actual, (_, options) = attention_options(lambda: model(ids, attention_mask=mask).last_hidden_state)
    assert (options["window"], options["kv_lens"].tolist()) == ((2, 2), [12, 7])
    assert_agree(actual[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_from_a_padded_batch_needs_no_dense_mask(cache, device):
    (ids, mask), (_, patched) = padded_batch("left", device), model_pair(CONFIGS["llama"](), device)
    options = {
        "cache_implementation": cache,
        "disable_compile": True,
        "max_new_tokens": 3,
        "eos_token_id": None,
    }
    _, calls = attention_options(lambda: patched.generate(ids, attention_mask=mask, **options))
    assert len(calls) == 6
    # On a GPU, nothing looks for holes while a static cache decodes.
    for options in calls[:2] if (device, cache) == ("cuda", "static") else calls:
        assert "mask" not in options
        assert options["kv_starts"].tolist() == [0, 5]


def test_padding_with_holes_stays_one_row_a_sequence(device):
    model, patched = model_pair(CONFIGS["llama"](), device)
    ids, mask = padded_batch(None, device)[0], padding(["111111111111", "111001111110"], device)
    actual, (options, _) = attention_options(lambda: patched(ids, attention_mask=mask).logits)
    assert options["mask"].shape == (2, 1, 1, 12)
    assert_agree(actual, model(ids, attention_mask=mask).logits)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("implementation", [None, "eager"])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_any_padding_agrees_in_any_chunks(name, implementation, cache, device):
    models, draw = model_pair(CONFIGS[name](), device, implementation), random.Random(0)
    ids = torch.randint(100, (3, 12), device=device)
    for _ in range(6):
        runs = [sorted(draw.choices([0, 12, *range(13)], k=2)) for _ in ids]
        holes = draw.choice([0, 0, 0.2])
        mask = padding(
            [[a <= at < b and draw.random() >= holes for at in range(12)] for a, b in runs], device
        )
        ends = [*sorted(draw.sample(range(1, 12), 3)), 12]
        results = []
        for model in models:
            past = getattr(transformers, cache)(
                config=model.config, **({"max_cache_len": 16} if cache == "StaticCache" else {})
            )
            steps = zip([0, *ends], ends, strict=False)
            logits = torch.cat([model(ids[:, a:b], mask[:, :b], None, past).logits for a, b in steps], 1)
            # Eager attention gives even a query with no key a result that can be compared.
            results.append(logits if model.config._attn_implementation == "eager" else logits[mask.bool()])
        assert_agree(*results)


def hide_a_key(mask):
    mask[:, :, 3:, 2] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return mask


def show_all(mask):
    mask[0].fill_(mask.dtype == torch.bool)
    return mask


EDITS = {
    "in place": hide_a_key,
    "through a view": show_all,
    "of a copy": lambda mask: hide_a_key(mask.clone()),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mode", ["eager", "inference", "compiled", "compiled layer"])
def test_a_mask_that_the_model_edits_is_used_as_edited(edit, implementation, mode, device):
    model, ids = toy.random_model(device, implementation), toy.ids(device)
    mask, model.edit_mask = padding(["111111111", "111111100"], device), EDITS[edit]
    expected = model(ids, mask)
    patch(model)
    if mode == "compiled":
        model, _ = compiled_whole(model)
    if mode == "compiled layer":
        model.attention, _ = compiled_whole(model.attention)
    with torch.inference_mode(mode == "inference"):
        assert_agree(model(ids, mask), expected)


@pytest.mark.parametrize("name", ["or_mask_function", "and_mask_function"])
def test_a_mask_function_of_the_models_own_is_kept(name, device):
    model, ids = toy.random_model(device), toy.ids(device)
    model.mask_options = {name: lambda batch, head, query, key: (query - key) % 3 == 0}
    expected = model(ids)
    patch(model)
    actual, (options,) = attention_options(lambda: model(ids))
    assert options["mask"].shape[2:] == (9, 9)
    assert_agree(actual, expected)


@pytest.mark.parametrize("how", ["patch", "by name"])
def test_deepseek_v4_which_extends_its_mask_sees_no_later_token(how, device):
    model = tiny_model(tiny_config("deepseek_v4")).to(device)
    ids = torch.randint(3, 100, (1, 300), generator=torch.Generator().manual_seed(0)).to(device)
    other_end = torch.cat([ids[:, :200], ids[:, 200:].flip(1)], 1)
    expected = model(ids).logits
    if how == "patch":
        patch(model)
    else:
        model.set_attn_implementation("surekern")
    actual, called = functions_called(lambda: model(ids).logits)
    assert called["attention"] == model.config.num_hidden_layers
    assert_agree(actual, expected)
    assert_agree(model(other_end).logits[:, :200], actual[:, :200])


@pytest.mark.parametrize(("name", "implementation"), [("mistral", "sdpa"), ("llama", "eager")])
def test_the_host_does_not_wait_for_padding_where_transformers_does_not(name, implementation, cuda):
    model, patched = model_pair(CONFIGS[name](), cuda, implementation)
    ids, mask = padded_batch("left", cuda)

    def count_waits(each):
        each(ids, attention_mask=mask)  # loads the kernels
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                each(ids, attention_mask=mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    assert count_waits(patched) <= count_waits(model)
