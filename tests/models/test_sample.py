"""A fixed sample of what compare_models.py runs in full, and that it can fail."""

import sys

import pytest
import torch

import surekern
from helpers.programs import ROOT, run_command

pytest.importorskip("transformers", reason="the transformers extra is not installed")

import compare_models
from helpers import model_comparison

ATTENTION, CONVOLUTION = {"attention"}, {"causal_conv1d", "causal_conv1d_update"}
DECODER = ATTENTION | {"rope", "gated_activation"}
# With what each must be served by, beside its plain norms.
SAMPLE = {
    **dict.fromkeys(["bart", "bert", "deepseek_v4", "gpt2"], ATTENTION),
    **dict.fromkeys(["gemma2", "llama", "mistral", "recurrent_gemma"], DECODER),
    **dict.fromkeys(["deepseek_v3", "llama4_text"], DECODER - {"rope"}),
    **dict.fromkeys(["gemma3n_text", "gpt_oss"], DECODER - {"gated_activation"}),
    **dict.fromkeys(["bloom", "git"], frozenset()),
    "lfm2": DECODER | CONVOLUTION,
    "mamba2": CONVOLUTION | {"gated_rms_norm", "selective_scan"},
    "qwen3_next": DECODER | CONVOLUTION | {"gated_rms_norm", "gated_delta_rule"},
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_patched_model_does_not_differ(model_type, device):
    report = model_comparison.compare(model_type, device)
    assert (report.unbuilt, report.differences) == ("", [])
    assert report.served - {"rms_norm", "layer_norm"} == SAMPLE[model_type]
    assert report.compared >= len(model_comparison.CHECKS) - 1


def without(name):
    return lambda attend, *args, **options: attend(*args, **options | {name: None})


def without_padding_when_decoding(attend, q, *args, **options):
    return attend(q, *args, **options | ({"kv_starts": None} if q.shape[1] == 1 else {}))


def with_wrong_gradient(attend, q, *args, **options):
    return attend(1.01 * q - 0.01 * q.detach(), *args, **options)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (without("window"), "logits"),
        (without("kv_starts"), "left padding"),
        (without_padding_when_decoding, "dynamic cache, padded"),
        (without_padding_when_decoding, "static cache, padded"),
        (with_wrong_gradient, "gradients"),
    ],
)
def test_a_fault_is_found(fault, check, monkeypatch):
    attend = surekern.attention
    monkeypatch.setattr(surekern, "attention", lambda *args, **options: fault(attend, *args, **options))
    found = model_comparison.compare("gemma3_text", "cpu").differences
    assert any(each.startswith(f"{check} (sdpa): ") and "is off by" in each for each in found)


def test_a_missing_array_or_a_nan_is_a_difference():
    expected = {"logits": torch.ones(3)}
    assert model_comparison.difference_between({}, expected) == "only one has logits"
    assert model_comparison.difference_between({"logits": torch.tensor([1, torch.nan, 1])}, expected)


def test_the_command_lists_what_was_served_and_left():
    script = ROOT / "tests" / "compare_models.py"
    lines = run_command(sys.executable, script, "--workers=1", "--device=cpu", "llama", "bloom")
    assert lines[0].split() == ["llama", "served", "attention", "gated_activation", "rms_norm", "rope"]
    assert any("left BloomAttention alone" in line for line in lines)
    assert lines[-2].endswith("2 models: 1 served, 1 partly served, 0 left, 0 not built, 0 different")


def test_a_model_that_does_not_finish_fails_the_run(capsys):
    assert compare_models.main(["--seconds=0.01", "--device=cpu", "llama"]) == 1
    assert "it did not finish in 0.01 s" in capsys.readouterr().out


def test_a_patch_that_does_nothing_is_found(monkeypatch):
    monkeypatch.setattr(model_comparison, "patch", lambda model: {"transformer.ln_f": "layer_norm"})
    assert model_comparison.compare("gpt2", "cpu").differences == [
        "patch reports layer_norm, but never calls it"
    ]
