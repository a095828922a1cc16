"""Gemma 4, whose full attention has heads of 512."""

import re

import pytest
import torch

from helpers.patched_models import SMALL, assert_agree, calls_of, model_pair, padded_batch, transformers
from helpers.programs import run_python


def gemma_4():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": 100}
    return transformers.Gemma4TextConfig(**SMALL, **layers, global_head_dim=512)


@pytest.mark.parametrize("side", [None, "left"])
def test_it_generates_what_it_did_unpatched(side, device):
    (model, patched), (ids, mask) = model_pair(gemma_4(), device), padded_batch(side, device)
    options = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found, calls = calls_of(lambda: patched.generate(ids, **options))
    assert_agree(torch.stack(found.logits), torch.stack(model.generate(ids, **options).logits))
    assert {args[0].shape[-1] for name, args, _ in calls if name == "attention"} == {16, 512}


def test_they_run_on_tensor_cores(cuda):
    code = """
        import os, torch
        from helpers.patched_models import model_pair, padded_batch
        from patching.test_wide_heads import gemma_4
        os.dup2(1, 2)
        (_, patched), (ids, mask) = model_pair(gemma_4(), "cuda"), padded_batch("left", "cuda")
        patched.bfloat16().generate(ids, attention_mask=mask, max_new_tokens=2)
    """
    log = run_python(code, SUREKERN_LOG="1")
    assert re.search(r"attention_(hopper|portable)_kernel<BFloat16, \S*Tiles<576", log)
    assert "attention_general_kernel" not in log
