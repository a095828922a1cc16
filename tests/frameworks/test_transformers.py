"""Small random models, which need no download."""

import copy
from collections import Counter

import pytest
import torch

from programs import run_python
from support import record_calls

transformers = pytest.importorskip("transformers", reason="the transformers extra is not installed")

from surekern.transformers import patch

# So that no test passes on the model's own code unless it expects to.
pytestmark = pytest.mark.filterwarnings("error:surekern")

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
# Beside the plain norms.
REPLACED = {
    "mamba": {"causal_conv1d": 2},
    "mamba2": {"causal_conv1d": 2, "gated_rms_norm": 2},
    "lfm2": {"causal_conv1d": 1, "attention": 1},
}
DECODERS = [name for name in CONFIGS if name != "bert"]


@pytest.fixture(autouse=True)
def _exact_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def random_model(config, device):
    kind = (
        transformers.AutoModelForMaskedLM
        if config.model_type == "bert"
        else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)  # norms start as the identity, which hides mistakes
    return model.to(device)


def model_pair(config, device):
    model = random_model(config, device)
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


def functions_called(monkeypatch, call):
    names = ["attention", "causal_conv1d", "causal_conv1d_update", "gated_rms_norm", "layer_norm", "rms_norm"]
    with monkeypatch.context() as context:
        calls = record_calls(context, names)
        result = call()
    return result, Counter(name for name, _, _ in calls)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_layer_is_replaced_once_and_only_in_that_model(name, device, monkeypatch):
    model = random_model(CONFIGS[name](), device)
    patched = copy.deepcopy(model)
    replaced = patch(patched)
    norms = {path for path, module in model.named_modules() if type(module).__name__.endswith("Norm")}
    assert {path for path, function in replaced.items() if function in ("rms_norm", "layer_norm")} == norms
    others = Counter(function for path, function in replaced.items() if path not in norms)
    assert others == REPLACED.get(name, {"attention": 2})
    assert patch(patched) == {}
    assert patched.state_dict().keys() == model.state_dict().keys()

    ids, _ = padded_batch(None, device)
    copied = copy.deepcopy(patched)
    assert functions_called(monkeypatch, lambda: patched(ids))[1] == Counter(replaced.values())
    for parameter in patched.parameters():
        parameter.zero_()
    actual, called = functions_called(monkeypatch, lambda: copied(ids).logits)
    assert called == Counter(replaced.values())
    expected, called = functions_called(monkeypatch, lambda: model(ids).logits)
    assert not called
    assert_agree(actual, expected)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_agrees(name, side, device):
    ids, mask = padded_batch(side, device)
    models = model_pair(CONFIGS[name](), device)
    expected, actual = (model(ids, attention_mask=mask).logits[mask.bool()] for model in models)
    assert_agree(actual, expected)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize(("side", "cache"), [(None, None), ("left", None), ("left", "static")])
def test_generating_with_a_cache_agrees(name, side, cache, device, monkeypatch):
    if cache and name in REPLACED:
        pytest.skip("the model has one kind of cache")
    ids, mask = padded_batch(side, device)
    options = {
        "attention_mask": mask,
        "cache_implementation": cache,
        "disable_compile": True,
        "do_sample": False,
    }
    options |= {"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    model, patched = model_pair(CONFIGS[name](), device)
    actual, called = functions_called(monkeypatch, lambda: patched.generate(ids, **options))
    assert_agree(actual.logits, model.generate(ids, **options).logits)
    assert called["causal_conv1d_update"] == 5 * REPLACED.get(name, {}).get("causal_conv1d", 0)


def loss_and_gradients(model, ids, mask, **options):
    model.train().requires_grad_().zero_grad()
    torch.manual_seed(1)
    logits = model(ids, attention_mask=mask, **options).logits
    loss = torch.nn.functional.cross_entropy(logits[mask.bool()].float(), ids[mask.bool()])
    loss.backward()
    return loss, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_training_agrees(name, side, device):
    batch, models = padded_batch(side, device), model_pair(CONFIGS[name](), device)
    if side == "left":
        models[1].gradient_checkpointing_enable()
    expected, actual = (loss_and_gradients(model, *batch) for model in models)
    assert_agree(actual, expected)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_in_bfloat16_the_error_is_the_unpatched_models(name, autocast, device):
    if name == "gpt_oss":
        pytest.skip("rounding changes which expert a token goes to")
    (ids, mask), models = padded_batch("left", device), model_pair(CONFIGS[name](), device)
    exact = models[0](ids, attention_mask=mask).logits
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        theirs, ours = (
            (model if autocast else model.bfloat16())(ids, attention_mask=mask).logits for model in models
        )
    assert ours.dtype == theirs.dtype
    assert (ours - exact)[mask.bool()].norm() <= 1.5 * (theirs - exact)[mask.bool()].norm()


def cache_of(output):
    (name,) = output.keys() & {"cache", "past_key_values", "cache_params"}
    return {name: output[name]}


@pytest.mark.parametrize("name", REPLACED)
def test_decoding_needs_no_no_grad(name, device):
    ids, steps = padded_batch(None, device)[0], []
    for model in model_pair(CONFIGS[name](), device):
        output = model.requires_grad_()(ids[:, :2], use_cache=True)
        for step in (2, 3):
            output = model(ids[:, step : step + 1], **cache_of(output), use_cache=True)
        steps.append(output.logits)
    assert steps[1].requires_grad
    assert_agree(*steps)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_patched_model_compiles_whole(name, device):
    (ids, mask), (model, patched) = padded_batch("left", device), model_pair(CONFIGS[name](), device)
    operators = Counter()

    def backend(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes if "surekern" in str(node.target))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    expected, actual = (each(ids, attention_mask=mask, use_cache=False).logits for each in (model, compiled))
    assert_agree(actual[mask.bool()], expected[mask.bool()])
    assert operators["_surekern.causal_conv1d"] + operators["_surekern.attention"] == 2


def test_a_pickled_model_stays_patched_in_another_process(tmp_path):
    torch.save(model_pair(CONFIGS["lfm2"](), "cpu")[1], tmp_path / "model.pt")
    code = f"""
        import pytest, torch
        from support import record_calls
        model = torch.load("{tmp_path}/model.pt", weights_only=False)
        calls = record_calls(pytest.MonkeyPatch(), ["attention", "causal_conv1d"])
        model(torch.ones(1, 3, dtype=torch.int64))
        print(*[name for name, _, _ in calls])
    """
    assert run_python(code) == "causal_conv1d attention"


@pytest.mark.parametrize("x_type", [torch.float32, torch.bfloat16])
def test_a_norm_keeps_its_rule_for_mixed_types(x_type):
    models = transformers.models
    weight_type, x = (
        torch.float32 if x_type is torch.bfloat16 else torch.bfloat16,
        torch.randn(2, 8).to(x_type),
    )
    for kind in (
        models.llama.modeling_llama.LlamaRMSNorm,
        models.gemma.modeling_gemma.GemmaRMSNorm,
        models.t5.modeling_t5.T5LayerNorm,
    ):
        norm = kind(8).to(weight_type)
        expected = norm(x)
        assert patch(norm) == {"": "rms_norm"}
        torch.testing.assert_close(norm(x), expected, rtol=2e-2, atol=0)


def test_a_static_cache_without_a_mask(device):
    model = random_model(CONFIGS["llama"](), device)
    ids = torch.randint(100, (1, 5), device=device)
    expected = model(ids).logits
    model.set_attn_implementation("surekern")
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    actual = torch.cat([model(part, past_key_values=cache).logits for part in (ids[:, :4], ids[:, 4:])], 1)
    assert_agree(actual, expected)


def test_a_position_bias_joins_the_mask(device):
    config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4)
    model = transformers.T5EncoderModel(config).eval().requires_grad_(False).to(device)
    ids = torch.randint(100, (2, 9), device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [6]], device=device)
    expected = model(ids, attention_mask=mask).last_hidden_state
    patch(model)
    assert_agree(model(ids, attention_mask=mask).last_hidden_state, expected)
    with pytest.warns(UserWarning, match="because its mask or position bias needs a gradient"):
        assert_agree(model.requires_grad_()(ids, attention_mask=mask).last_hidden_state, expected)


def test_what_cannot_be_done_exactly_is_left_alone():
    class ShiftedRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + 1

    with pytest.warns(UserWarning, match="left LayerNorm, ShiftedRMSNorm alone"):
        assert patch(torch.nn.Sequential(ShiftedRMSNorm(8, eps=1e-6), torch.nn.LayerNorm((2, 8)))) == {}


def test_a_norms_unused_buffer_is_no_weight():
    config = transformers.FalconMambaConfig(vocab_size=100, hidden_size=24, num_hidden_layers=1, state_size=4)
    ids, _ = padded_batch(None, "cpu")
    assert_agree(*(model(ids).logits for model in model_pair(config, "cpu")))


@pytest.mark.parametrize("side", [None, "left"])
def test_a_model_that_does_not_know_sdpa_gets_whole_masks(side):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = model_pair(transformers.GitConfig(**SMALL, vision_config={**vision, "image_size": 16}), "cpu")
    ids, mask = padded_batch(side, "cpu")
    assert_agree(*(model(ids, attention_mask=mask).logits[mask.bool()] for model in models))


def test_a_model_that_asks_whether_it_has_sdpa_gets_whole_masks():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.Gemma4TextConfig(
        **SMALL | layers, num_kv_shared_layers=2, global_head_dim=16, vocab_size_per_layer_input=100
    )
    ids, _ = padded_batch(None, "cpu")
    assert_agree(*(model(ids, logits_to_keep=3).logits for model in model_pair(config, "cpu")))


def test_sparse_attention_by_name_is_left_alone():
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl_text",
        **SMALL,
        num_local_experts=4,
        dense_intermediate_size=32,
        shared_intermediate_size=32,
    )
    model, (ids, _) = random_model(config, "cpu"), padded_batch(None, "cpu")
    with pytest.warns(UserWarning, match="left the attention alone: the model works only with"):
        assert "attention" not in patch(model).values()
    model.set_attn_implementation("surekern")
    with pytest.raises(ValueError, match='attn_implementation="surekern" cannot be used'):
        model(ids)


def test_a_wide_convolution_is_left_alone():
    model = random_model(transformers.Lfm2Config(**SMALL, layer_types=["conv"] * 2, conv_L_cache=9), "cpu")
    with pytest.warns(UserWarning, match="left Lfm2ShortConv alone: its convolution is wider than 8"):
        assert set(patch(model).values()) == {"rms_norm"}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("side", [None, "left"])
def test_attention_with_dropout_is_left_to_the_model(name, side, device):
    config = CONFIGS[name]()
    config.attention_dropout = 0.3
    batch, (model, patched) = padded_batch(side, device), model_pair(config, device)
    with pytest.warns(UserWarning, match="leaves attention to the model's own code, because it has dropout"):
        actual = loss_and_gradients(patched, *batch)
    assert_agree(actual, loss_and_gradients(model, *batch))


def test_attention_weights_come_from_the_model(device):
    model, patched = model_pair(transformers.LlamaConfig(**SMALL, attn_implementation="eager"), device)
    ids, _ = padded_batch(None, device)
    with pytest.warns(UserWarning, match="because its weights are asked for"):
        actual = patched(ids, output_attentions=True).attentions
    assert_agree(actual, model(ids, output_attentions=True).attentions)


@pytest.mark.parametrize("name", ["mamba2", "lfm2"])
def test_float64_is_left_to_the_model(name):
    model, patched = (each.double() for each in model_pair(CONFIGS[name](), "cpu"))
    ids, _ = padded_batch(None, "cpu")
    with pytest.warns(UserWarning, match="because its input is torch.float64"):
        assert_agree(patched(ids).logits, model(ids).logits)


def test_another_activation_is_left_to_the_model():
    config = CONFIGS["mamba"]()
    config.hidden_act = "gelu"
    (ids, _), (model, patched) = padded_batch(None, "cpu"), model_pair(config, "cpu")
    with pytest.warns(
        UserWarning, match="leaves a convolution to the model's own code, because its activation is gelu"
    ):
        assert_agree(patched(ids).logits, model(ids).logits)
