"""Small random models, which need no download."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers", reason="the transformers extra is not installed")

from surekern.transformers import patch

SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL),
    "mistral": lambda: transformers.MistralConfig(**SMALL, sliding_window=4),
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
    "gemma": lambda: transformers.GemmaConfig(**SMALL),
    # Only the eager attention of these two has their soft cap and sinks.
    "gemma2": lambda: transformers.Gemma2Config(
        **SMALL, attn_logit_softcapping=0.1, sliding_window=4, attn_implementation="eager"
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(
        **SMALL, num_local_experts=2, num_experts_per_tok=1, sliding_window=4, attn_implementation="eager"
    ),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=2, n_head=4),
}


def random_model(config, device):
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)  # norms start as the identity, which hides mistakes
    return model.to(device)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("padding", [0, 5])
def test_a_patched_model_agrees(name, padding, device):
    model = random_model(CONFIGS[name](), device)
    patched = copy.deepcopy(model)
    replaced = patch(patched)
    norms = {path for path, module in model.named_modules() if type(module).__name__.endswith("Norm")}
    assert {path for path, function in replaced.items() if function.endswith("norm")} == norms
    assert list(replaced.values()).count("attention") == 2
    assert patch(patched) == {}
    assert patched.state_dict().keys() == model.state_dict().keys()

    ids = torch.randint(100, (2, 12), device=device)
    mask = torch.ones_like(ids)
    mask[1, :padding] = 0
    expected, actual = (each(ids, attention_mask=mask).logits[mask.bool()] for each in (model, patched))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_static_cache_without_a_mask(device):
    model = random_model(CONFIGS["llama"](), device)
    ids = torch.randint(100, (1, 5), device=device)
    expected = model(ids).logits
    model.set_attn_implementation("surekern")
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    actual = torch.cat([model(part, past_key_values=cache).logits for part in (ids[:, :4], ids[:, 4:])], 1)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_position_bias_joins_the_mask(device):
    config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    model = transformers.T5EncoderModel(config).eval().requires_grad_(False).to(device)
    ids = torch.randint(100, (2, 9), device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [6]], device=device)
    expected = model(ids, attention_mask=mask).last_hidden_state
    patch(model)
    torch.testing.assert_close(
        model(ids, attention_mask=mask).last_hidden_state, expected, rtol=1e-4, atol=1e-4
    )


def test_what_cannot_be_done_exactly_is_left_alone():
    class ShiftedRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    with pytest.warns(UserWarning, match="left LayerNorm, ShiftedRMSNorm alone"):
        assert patch(torch.nn.Sequential(ShiftedRMSNorm(8, eps=1e-6), torch.nn.LayerNorm((2, 8)))) == {}


def test_attention_dropout_is_refused():
    model = random_model(transformers.LlamaConfig(**SMALL, attention_dropout=0.1), "cpu")
    patch(model)
    with pytest.raises(NotImplementedError, match="no dropout"):
        model.train()(torch.zeros(1, 3, dtype=torch.int64))
