"""Patched models train with dropout, learned biases and scans."""

import copy

import pytest
import torch
from torch.nn import functional

from helpers.patched_models import (
    CONFIGS,
    assert_agree,
    attention_options,
    functions_called,
    model_pair,
    padded_batch,
    patch,
    transformers,
)
from helpers.tiny_models import tiny_config, tiny_model
from patching import toy

STEPS = 50
T5_SIZES = {"vocab_size": 16, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=32, n_layer=2, n_head=2, n_positions=32, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def t5(**options):
    config = transformers.T5Config(**T5_SIZES, decoder_start_token_id=0, **options)
    return transformers.T5ForConditionalGeneration(config)


def loss_of(model, device):
    """Each token is the one before it, plus one."""
    ids = ((torch.randint(15, (8, 1)) + torch.arange(20)) % 15 + 1).to(device)
    mask = torch.ones_like(ids)
    mask[1, 13:] = 0
    return model(
        input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100), use_cache=False
    ).loss


def train(make, device, patches, autocasts_on_cpu=False):
    """The losses and the last weights."""
    torch.manual_seed(0)
    model, losses = make().to(device).train(), []
    if patches:
        patch(model)
        model.gradient_checkpointing_enable()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(STEPS):
        optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocasts_on_cpu or device == "cuda"):
            loss = loss_of(model, device)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses), list(model.parameters())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("make", "layers"), [(gpt2, 2), (t5, 6)])
def test_training_with_checkpoints_repeats_and_never_leaves_attention(make, layers, device):
    (losses, weights), options = attention_options(lambda: train(make, device, True))
    assert [each["dropout"] for each in options] == [0.1] * (2 * layers * STEPS)
    assert losses[-10:].mean() < losses[0] / 2
    assert float(losses.mean() / train(make, device, False)[0].mean()) == pytest.approx(1, abs=0.1)
    again = train(make, device, True)[1]
    assert all(torch.equal(*pair) for pair in zip(weights, again, strict=True))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("model_type", "scan"), [("mamba2", "selective_scan"), ("qwen3_next", "gated_delta_rule")]
)
def test_a_model_with_scans_learns_as_it_did_and_repeats(model_type, scan, device, recwarn):
    def trained(patches):
        return train(lambda: tiny_model(tiny_config(model_type)).requires_grad_(), device, patches, True)

    (losses, weights), called = functions_called(lambda: trained(True))
    assert called[scan] == called["causal_conv1d"] >= 2 * STEPS
    assert not [warning for warning in recwarn if "a scan" in str(warning.message)]
    assert losses[-10:].mean() < losses[0] / 2
    torch.testing.assert_close(losses, trained(False)[0], rtol=0.05, atol=0.02)
    assert all(torch.equal(*pair) for pair in zip(weights, trained(True)[1], strict=True))


def test_t5s_position_bias_has_its_gradient(device):
    model = t5(dropout_rate=0.0).to(device).train()
    patched, found = copy.deepcopy(model), []
    patch(patched)
    for each, calls in ((patched, 6), (model, 0)):
        torch.manual_seed(1)
        loss, called = functions_called(lambda each=each: loss_of(each, device))
        assert called["attention"] == calls
        found.append(torch.autograd.grad(loss, list(each.parameters())))
    assert_agree(*found)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("side", [None, "left"])
def test_dropout_has_one_pattern_with_and_without_gradients(name, side, device):
    """Reentrant checkpointing depends on that."""
    config = CONFIGS[name]()
    config.attention_dropout = 0.3
    (ids, mask), (_, patched), logits = padded_batch(side, device), model_pair(config, device), []
    patched.train().requires_grad_()
    for seed, has_gradients in ((1, False), (1, True), (2, True)):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(has_gradients):
            result, options = attention_options(lambda: patched(ids, attention_mask=mask))
        assert [each["dropout"] for each in options] == [0.3] * 2
        logits.append(result.logits)
    assert_agree(logits[0], logits[1])
    assert not torch.allclose(logits[1], logits[2], atol=1e-3)


def with_dropout(of_weights, of_result=lambda out, _: out):
    def attend(module, query, key, value, attention_mask, scaling, dropout, **_):
        weights = (query @ key.mT * scaling).softmax(-1)
        return of_result(of_weights(weights, dropout, module.training) @ value, dropout).transpose(1, 2), None

    return attend


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_applied_when_the_model_would(training, monkeypatch):
    monkeypatch.setattr(toy, "eager_attention_forward", with_dropout(functional.dropout))
    model, x = toy.random_model("cpu").train(training), torch.randn(2, 9, toy.WIDTH)
    patch(model)
    state = torch.get_rng_state()
    _, (options,) = attention_options(lambda: model.attention(x, None, dropout=0.5))
    assert options["dropout"] == 0.5 * training
    assert torch.equal(torch.get_rng_state(), state) != training


OTHER_DROPOUTS = {
    "of the result": with_dropout(lambda weights, *_: weights, functional.dropout),
    "unscaled": with_dropout(lambda weights, rate, _: functional.dropout(weights, rate) * (1 - rate)),
    "of whole keys": with_dropout(
        lambda weights, rate, _: weights * functional.dropout(weights[..., :1, :] ** 0, rate)
    ),
}


@pytest.mark.parametrize("name", OTHER_DROPOUTS)
def test_another_kind_of_dropout_is_left_to_the_model(name, monkeypatch):
    monkeypatch.setattr(toy, "eager_attention_forward", OTHER_DROPOUTS[name])
    model, x = toy.random_model("cpu").train(), torch.randn(2, 9, toy.WIDTH)
    torch.manual_seed(1)
    expected = model.attention(x, None, dropout=0.5)
    patch(model)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="because the model's attention function computes something else"):
        assert_agree(model.attention(x, None, dropout=0.5), expected)
