"""Continuous batching of a real model, SmolLM2-135M-Instruct."""

from collections import Counter

import pytest
import torch

from helpers.checks import record_calls

transformers = pytest.importorskip("transformers", reason="the transformers extra is not installed")

from helpers.batches import generate_batch
from surekern._cli import DEFAULT_MODEL
from surekern.transformers import patch

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Once upon a time, in a village at the foot of a tall mountain, there lived",
]
NEW_TOKENS = 24


def test_generate_batch_gives_the_greedy_tokens_of_generate(device, monkeypatch):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).to(
            device
        )
    except OSError as error:
        pytest.skip(f"{DEFAULT_MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)

    patch(model)
    calls = record_calls(monkeypatch, ["append_kv", "paged_attention"])
    results = generate_batch(model, tokenizer(PROMPTS).input_ids, NEW_TOKENS, page_size=16)
    assert [result.generated_tokens for result in results] == expected[:, -NEW_TOKENS:].tolist()
    count = Counter(name for name, _, _ in calls)
    assert count["append_kv"] == count["paged_attention"] >= NEW_TOKENS * model.config.num_hidden_layers
