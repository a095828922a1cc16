"""Real models: SmolLM2-135M-Instruct, GPT-2 and MiniLM."""

import copy
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

import surekern as sk
from helpers.checks import check, check_attention, record_calls, reference

transformers = pytest.importorskip("transformers", reason="the transformers extra is not installed")

from surekern._cli import DEFAULT_MODEL, main
from surekern._cli.generate import continue_tokens
from surekern.transformers import patch

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Once upon a time, in a village at the foot of a tall mountain, there lived",
]
# Kept, so that a machine with a GPU and no network can be given the activations without the model.
CAPTURED = Path(__file__).parents[2] / "build" / "activations" / "smollm2.pt"


def load(name, kind, padding_side):
    """The tokenizer, the model, and a patched copy."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=padding_side)
        model = kind.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    patched = copy.deepcopy(model)
    patch(patched)
    return tokenizer, model, patched


@pytest.fixture(scope="module")
def pretrained():
    return load(DEFAULT_MODEL, transformers.AutoModelForCausalLM, "left")


def greedy(model, inputs):
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=32, eos_token_id=None)
    return tokens[:, inputs.input_ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    "prompts", [*([prompt] for prompt in PROMPTS), PROMPTS], ids=["0", "1", "2", "left_padded"]
)
def test_greedy_output_equals_the_unpatched_models(prompts, pretrained):
    tokenizer, model, patched = pretrained
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    expected = greedy(model, inputs)
    assert {len(tokens) for tokens in expected} == {32}
    assert greedy(patched, inputs) == expected


def test_gpt2_continues_a_left_padded_batch_as_unpatched(monkeypatch):
    tokenizer, model, patched = load("openai-community/gpt2", transformers.AutoModelForCausalLM, "left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs, calls = (
        tokenizer(PROMPTS, padding=True, return_tensors="pt"),
        record_calls(monkeypatch, ["layer_norm", "attention"]),
    )
    assert greedy(patched, inputs) == greedy(model, inputs)
    assert Counter(name for name, _, _ in calls) == {"layer_norm": 32 * 25, "attention": 32 * 12}


def test_minilm_embeds_a_right_padded_batch_as_unpatched(monkeypatch):
    tokenizer, *models = load("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, "right")
    inputs, calls = (
        tokenizer(PROMPTS, padding=True, return_tensors="pt"),
        record_calls(monkeypatch, ["layer_norm", "attention"]),
    )
    expected, actual = (model(**inputs).last_hidden_state[inputs.attention_mask.bool()] for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert Counter(name for name, _, _ in calls) == {"layer_norm": 13, "attention": 6}


def test_our_kernels_are_the_ones_called(pretrained, monkeypatch):
    tokenizer, model, patched = pretrained
    inputs = tokenizer(PROMPTS[2], return_tensors="pt")
    calls = record_calls(monkeypatch, ["rms_norm", "attention", "sample"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tokens = list(continue_tokens(patched, inputs.input_ids, 3, {"temperature": 0}))

    assert tokens == greedy(model, inputs)[0][:3]
    layers = model.config.num_hidden_layers
    assert Counter(name for name, _, _ in calls) == {
        "rms_norm": 3 * (2 * layers + 1),
        "attention": 3 * layers,
        "sample": 3,
    }
    events = {event.name for event in profile.events()}
    assert {"surekern::rms_norm", "surekern::attention", "surekern::sample"} <= events
    operators = " ".join(name for name in events if not name.startswith("surekern::"))
    assert "aten::linear" in operators
    assert not [
        word for word in ("rsqrt", "norm", "softmax", "attention", "argmax", "sort") if word in operators
    ]


@pytest.mark.usefixtures("pretrained")
def test_the_command_streams_an_answer(capsys):
    assert (
        main(["generate", "What is the capital of France?", "--temperature", "0", "--max-tokens", "12"]) == 0
    )
    printed = capsys.readouterr()
    assert "Paris" in printed.out
    assert "61 rms_norm, 30 attention" in printed.err


@pytest.fixture(scope="module")
def captured(request):
    """The inputs of some norms and attention layers, and the last logits, over 300 tokens of real text."""
    if not CAPTURED.exists():
        tokenizer, _, patched = request.getfixturevalue("pretrained")
        ids = tokenizer(" ".join(PROMPTS), return_tensors="pt").input_ids
        with torch.no_grad():
            ids = patched.generate(
                ids, do_sample=False, max_length=300, eos_token_id=None, repetition_penalty=1.3
            )
        with torch.no_grad(), pytest.MonkeyPatch.context() as monkeypatch:
            calls = record_calls(monkeypatch, ["rms_norm", "attention"])
            logits = patched(ids).logits[0, -16:].clone()
        inputs = {
            name: [
                [array.detach() for array in args[:3] if array is not None]
                for called, args, _ in calls
                if called == name
            ]
            for name in ("rms_norm", "attention")
        }
        CAPTURED.parent.mkdir(parents=True, exist_ok=True)
        unfinished = CAPTURED.with_suffix(f".{os.getpid()}")  # another worker may look for it meanwhile
        torch.save(
            {"norms": inputs["rms_norm"][::12], "heads": inputs["attention"][::7], "logits": logits},
            unfinished,
        )
        unfinished.replace(CAPTURED)
    return torch.load(CAPTURED)


def test_real_hidden_states(captured, device, dtype):
    for hidden, weight in captured["norms"]:
        hidden, weight = hidden.to(device, dtype), weight.to(device, dtype)
        for name in ("rms_norm", "layer_norm"):
            check(name, hidden, weight)
        check("add_rms_norm", hidden, hidden.roll(1, 1), weight)


def test_real_queries_keys_and_values(captured, device, dtype):
    for heads in captured["heads"]:
        check_attention(*(array.to(device, dtype) for array in heads), causal=True)


def test_real_logits(captured, device, dtype):
    logits = captured["logits"].to(device, dtype)
    for settings in ({"temperature": 0.7, "top_p": 0.9}, {"top_k": 50, "min_p": 0.02}, {"temperature": 0}):
        probs = check("filtered_probs", logits, **settings, rtol=3e-5, atol=0)
        assert (probs.gather(-1, sk.sample(logits, **settings, seed=1)[:, None]) > 0).all()
    assert sk.sample(logits, temperature=0).tolist() == reference("sample", logits, temperature=0).tolist()
