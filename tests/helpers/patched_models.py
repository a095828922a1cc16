"""Small random models, which need no download."""

import copy
from collections import Counter

import pytest
import torch

from helpers.checks import record_calls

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
GPT2_DROPOUTS = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SMALL),
    "mistral": lambda: transformers.MistralConfig(**SMALL, sliding_window=4),
    "qwen2": lambda: transformers.Qwen2Config(
        **SMALL, use_sliding_window=True, sliding_window=4, max_window_layers=1
    ),
    "qwen3": lambda: transformers.Qwen3Config(**SMALL),
    "gemma": lambda: transformers.GemmaConfig(**SMALL),
    # Only the eager attention of these two has their soft cap and sinks.
    "gemma2": lambda: transformers.Gemma2Config(
        **SMALL, attn_logit_softcapping=0.1, sliding_window=4, attn_implementation="eager"
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(
        **SMALL, num_local_experts=2, num_experts_per_tok=1, sliding_window=4, attn_implementation="eager"
    ),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=100, n_embd=64, n_layer=2, n_head=4, **GPT2_DROPOUTS),
    "mamba": lambda: transformers.MambaConfig(
        vocab_size=100, hidden_size=32, num_hidden_layers=2, state_size=4
    ),
    "mamba2": lambda: transformers.Mamba2Config(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=2,
        state_size=4,
        num_heads=4,
        head_dim=16,
        n_groups=2,
        chunk_size=4,
    ),
    "lfm2": lambda: transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]),
    "bert": lambda: transformers.BertConfig(**SMALL, attention_probs_dropout_prob=0, hidden_dropout_prob=0),
}


def random_model(config, device, implementation=None):
    kind = (
        transformers.AutoModelForMaskedLM
        if config.model_type == "bert"
        else transformers.AutoModelForCausalLM
    )
    options = {"attn_implementation": implementation} if implementation else {}
    model = kind.from_config(config, **options).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)  # norms start as the identity, which hides mistakes
    return model.to(device)


def model_pair(config, device, implementation=None):
    model = random_model(config, device, implementation)
    patched = copy.deepcopy(model)
    patch(patched)
    return model, patched


def padded_batch(side, device):
    ids = torch.randint(3, 100, (2, 12), device=device)
    mask = torch.ones_like(ids)
    mask[1, {"left": slice(5), "right": slice(7, None), None: slice(0)}[side]] = 0
    return ids, mask


def assert_agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def calls_of(call):
    """Its result, and each call of surekern that it made, as (name, args, kwargs)."""
    names = ["attention", "varlen_attention", "causal_conv1d", "causal_conv1d_update"]
    names += ["selective_scan", "selective_state_update", "gated_delta_rule", "rope", "gated_activation"]
    with pytest.MonkeyPatch.context() as context:
        calls = record_calls(context, [*names, "gated_rms_norm", "layer_norm", "rms_norm"])
        return call(), calls


def functions_called(call):
    result, calls = calls_of(call)
    return result, Counter(name for name, _, _ in calls)


def attention_options(call):
    """Its result, and the keywords that have a value in each call of `surekern.attention`."""
    result, calls = calls_of(call)
    given = [options for name, _, options in calls if name == "attention"]
    return result, [{name: value for name, value in each.items() if value is not None} for each in given]


def compiled_whole(model, **options):
    """It, and the surekern operators in its graphs."""
    operators = Counter()

    def backend(graph, _):
        nodes = [node for each in graph.modules() if hasattr(each, "graph") for node in each.graph.nodes]
        operators.update(str(node.target) for node in nodes if "_surekern." in str(node.target))
        return graph

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=backend, **options), operators


def loss_and_gradients(model, ids, mask, **options):
    model.train().requires_grad_().zero_grad()
    torch.manual_seed(1)
    logits = model(ids, attention_mask=mask, **options).logits
    loss = torch.nn.functional.cross_entropy(logits[mask.bool()].float(), ids[mask.bool()])
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}
