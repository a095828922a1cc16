"""Workloads for whole transformers models with random weights, patched and not."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch

from surekern._bench.workload import Workload, doubles, label, random, relative_error, value_type

# Llama 3.2 3B's sizes, and SmolLM2-135M's.
SIZES = {
    "cuda": {"layers": 28, "heads": 24, "kv_heads": 8, "head_size": 128, "mlp": 8192, "vocabulary": 128256},
    "cpu": {"layers": 30, "heads": 9, "kv_heads": 3, "head_size": 64, "mlp": 1536, "vocabulary": 49152},
}
# Batch and tokens.
PROMPTS = {"cuda": [(16, 256), (1, 4096), (1, 8192)], "cpu": [(1, 256)]}
CONTEXTS = {"cuda": [(1, 1024), (32, 2048)], "cpu": [(1, 256)]}
CHECKED_LAYERS = 2
# A few layers as wide as those of Mamba-2 2.7B and 130M. Qwen3-Next's are as wide, with a dense MLP.
SCAN_SIZES = {"cuda": {"layers": 8, "width": 2560}, "cpu": {"layers": 4, "width": 768}}
SCAN_PROMPTS = {"cuda": (1, 2048), "cpu": (1, 256)}
SCAN_CONTEXTS = {"cuda": (32, 64), "cpu": (1, 64)}
# The unpatched scan takes 2.5 GiB for each sequence's prompt.
MOST_MAMBA_SEQUENCES = 4
# Each is cut to a few layers.
PROFILED: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
    },
    "Qwen3 0.6B": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Qwen3-Next": {"model_type": "qwen3_next", "mlp_only_layers": list(range(8))},
    "Mamba-2 2.7B": {"model_type": "mamba2", "hidden_size": 2560, "num_heads": 80, "n_groups": 1},
}
PROFILED_LAYERS, PROFILED_TOKENS = 8, 4096

Runner = Callable[..., torch.Tensor]
"""From a model and a workload's inputs to the last token's logits."""


def workloads(device: torch.device) -> list[Workload]:
    scanning = [each for item in _scan_settings(device).items() for each in _with_scans(*item, device)]
    profiled = [_profiled(*item, device) for item in PROFILED.items() if device.type == "cuda"]
    return _llama(device) + scanning + profiled


def _llama(device: torch.device) -> list[Workload]:
    sizes = SIZES[device.type]
    timed = _model_pair(_llama_settings(sizes), device)
    checked = cache(partial(_model_pair, _llama_settings({**sizes, "layers": CHECKED_LAYERS}), device))
    width = sizes["heads"] * sizes["head_size"]

    def workload(name: str, shape: tuple[int, int], run: Runner, new_tokens: int) -> Workload:
        batch, context = shape
        past = [(batch, sizes["kv_heads"], context - new_tokens, sizes["head_size"])] * 2 * sizes["layers"]
        shapes = [(batch, new_tokens, width), *(past if new_tokens < context else [])]
        return Workload(
            name,
            label(*shape),
            make_inputs=lambda: tuple(random(device, *each) for each in shapes),
            ours=partial(run, timed[1]),
            peers={"unpatched": partial(run, timed[0])},
            error=lambda *inputs: _added_error(run, *checked(), *inputs),
            tokens=batch * new_tokens,
            in_graph=False,
            rotated_bytes=1,  # the weights are far larger than any cache
        )

    prefill = [workload("prefill", shape, _last_logits, shape[1]) for shape in PROMPTS[device.type]]
    decoding = [workload("decoding", shape, _last_logits, 1) for shape in CONTEXTS[device.type]]
    if device.type == "cpu":
        return prefill + decoding
    padded = workload("decoding, left-padded", CONTEXTS["cuda"][-1], partial(_last_logits, is_padded=True), 1)
    decoding.append(padded)
    replayed = [replace(each, operation=f"{each.operation}, in a graph", in_graph=True) for each in decoding]
    return prefill + decoding + replayed


def demo(device: torch.device) -> list[Workload]:
    return []


def _with_scans(name: str, settings: dict[str, Any], device: torch.device) -> list[Workload]:
    model, patched = _model_pair(settings, device)
    step = partial(_next_logits, lru_cache(maxsize=2)(_cache_after))

    def workload(kind: str, run: Runner, shape: tuple[int, int], *lengths: int) -> Workload:
        return Workload(
            f"{name}, {kind}",
            label(*shape),
            make_inputs=lambda: tuple(
                random(device, shape[0], each, settings["hidden_size"]) for each in lengths
            ),
            ours=partial(run, patched),
            peers={"unpatched": partial(run, model)},
            error=partial(_added_error, run, model, patched),
            tokens=shape[0] * lengths[0],
            in_graph=False,
            rotated_bytes=1,
        )

    prompt, context = SCAN_PROMPTS[device.type], SCAN_CONTEXTS[device.type]
    if name == "Mamba-2":
        context = min(context[0], MOST_MAMBA_SEQUENCES), context[1]
    return [
        workload("prefill", _logits, prompt, prompt[1]),
        workload("decoding", step, context, 1, context[1] - 1),
    ]


def _profiled(name: str, settings: dict[str, Any], device: torch.device) -> Workload:
    pair = cache(
        partial(_model_pair, settings | {"num_hidden_layers": PROFILED_LAYERS, "vocab_size": 1024}, device)
    )
    return Workload(
        f"layers of {name}, prefill",
        label(1, PROFILED_TOKENS),
        make_inputs=lambda: (random(device, 1, PROFILED_TOKENS, pair()[0].config.hidden_size),),
        ours=lambda embeddings: _logits(pair()[1], embeddings),
        peers={},
        error=lambda embeddings: _added_error(_logits, *pair(), embeddings[:, :256]),
        tokens=PROFILED_TOKENS,
        in_graph=False,
        is_profiled=True,
        rotated_bytes=1,
    )


def _llama_settings(sizes: dict[str, int]) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": sizes["layers"],
        "hidden_size": sizes["heads"] * sizes["head_size"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
        "intermediate_size": sizes["mlp"],
        "vocab_size": sizes["vocabulary"],
        "tie_word_embeddings": True,
    }


def _scan_settings(device: torch.device) -> dict[str, dict[str, Any]]:
    layers, width = SCAN_SIZES[device.type]["layers"], SCAN_SIZES[device.type]["width"]
    both = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": SIZES[device.type]["vocabulary"]}
    return {
        "Mamba-2": both | {"model_type": "mamba2", "num_heads": width // 32, "n_groups": 1},
        "Qwen3-Next": both
        | {
            "model_type": "qwen3_next",
            "mlp_only_layers": list(range(layers)),
            "intermediate_size": 2 * width,
        },
    }


def _model_pair(settings: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    """Unpatched and patched, with the same weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from surekern.transformers import patch

    with device:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**settings), dtype=value_type(device)
        ).eval()
    patched = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    patch(patched)
    return model, patched


@torch.no_grad()
def _last_logits(model: Any, embeddings: torch.Tensor, *past: torch.Tensor, is_padded: bool = False) -> Any:
    """`past` is each layer's keys and values, in transformers' default cache."""
    from transformers import DynamicCache

    kv_cache: Any = DynamicCache(config=model.config)
    for layer, keys, values in zip(kv_cache.layers, past[::2], past[1::2], strict=False):
        layer.keys, layer.values, layer.is_initialized = keys, values, True
    mask = None
    if is_padded:  # by up to half
        batch, length = past[0].shape[0], past[0].shape[2] + 1
        starts = torch.arange(batch, device=model.device) * length // (2 * batch)
        mask = torch.arange(length, device=model.device) >= starts[:, None]
    # By position, because the cache's name depends on the version of transformers.
    return model(None, mask, None, kv_cache, embeddings, logits_to_keep=1).logits


@torch.no_grad()
def _logits(model: Any, embeddings: torch.Tensor, **options: Any) -> Any:
    return model(inputs_embeds=embeddings, logits_to_keep=1, **options).logits


@torch.no_grad()
def _cache_after(model: Any, prompt: torch.Tensor) -> tuple[str, Any]:
    """With its name, which depends on the model."""
    name, found = list(model(inputs_embeds=prompt, logits_to_keep=1, use_cache=True).items())[-1]
    return name, found


def _next_logits(
    cache_after: Callable[..., Any], model: Any, token: torch.Tensor, prompt: torch.Tensor
) -> Any:
    name, kept = cache_after(model, prompt)
    # States advance in place, but keys and values grow only in this copy.
    shallow = copy.copy(kept)
    shallow.layers = [copy.copy(layer) for layer in kept.layers]
    return _logits(model, token, use_cache=True, **{name: shallow})


def _added_error(run: Runner, model: Any, patched: Any, *inputs: torch.Tensor) -> float:
    """Against the model in float32, beyond the error that the unpatched model has in its own type."""
    inputs = inputs[: 1 + 2 * CHECKED_LAYERS]
    expected = doubles(run(copy.deepcopy(model).float(), *(value.float() for value in inputs)))
    ours, theirs = (relative_error(run(each, *inputs), expected) for each in (patched, model))
    return ours - min(theirs, ours)
