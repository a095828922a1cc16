"""`surekern generate`: a pretrained model with every norm, attention and sampling step in surekern."""

import inspect
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import surekern
from surekern._cli.devices import choose_device
from surekern._cli.errors import CommandError
from surekern.transformers import patch

# It depends on the kind of model and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def generate(
    prompt: str, model_name: str, device_name: str | None, max_tokens: int, settings: dict[str, Any]
) -> None:
    if settings["seed"] is None:
        settings = {**settings, "seed": secrets.randbits(32)}
    try:  # before the download
        surekern.sample(torch.zeros(1), **settings)
    except ValueError as error:
        raise CommandError(str(error).removeprefix("sample: ")) from None
    if max_tokens < 1:
        raise CommandError(f"--max-tokens is {max_tokens}, but must be at least 1")
    if not prompt:
        raise CommandError("the prompt is empty")
    device = choose_device(device_name)

    tokenizer, model = _load(model_name, device)
    replaced = ", ".join(f"{count} {name}" for name, count in Counter(patch(model).values()).most_common())
    print(f"{model_name} on {device}, with surekern in {replaced or 'no'} modules", file=sys.stderr)

    if tokenizer.chat_template:
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").input_ids
    context = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
    if ids.shape[1] >= context:
        raise CommandError(f"the prompt has {ids.shape[1]} tokens, but the model's context holds {context}")

    streamer = TextStreamer(tokenizer, skip_special_tokens=True)
    count, start = 0, time.perf_counter()
    for token in continue_tokens(model, ids.to(device), min(max_tokens, context - ids.shape[1]), settings):
        streamer.put(torch.tensor([token]))
        count += 1
    streamer.end()
    speed = count / (time.perf_counter() - start)
    print(f"{count} tokens, {speed:.1f} a second, seed {settings['seed']}", file=sys.stderr)


def continue_tokens(model: Any, ids: torch.Tensor, count: int, settings: dict[str, Any]) -> Iterator[int]:
    """Up to `count` tokens that follow `ids`, (1, length), ending before the model's stop token."""
    stop = model.generation_config.eos_token_id
    stops = stop if isinstance(stop, list) else [stop]
    parameters = inspect.signature(model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
    if cache_name is None:
        raise CommandError(f"{type(model).__name__} keeps no cache that `surekern generate` knows")
    cache = None
    for step in range(count):
        with torch.inference_mode():
            output = model(input_ids=ids, use_cache=True, **{cache_name: cache})
            ids, cache = surekern.sample(output.logits[:, -1:], **settings, step=step), output[cache_name]
        token = int(ids)
        if token < 0:
            raise CommandError("the model's logits hold NaN, so there is no token to draw")
        if token in stops:
            return
        yield token


def _load(name: str, device: torch.device) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CommandError(
            f"cannot load the model {name!r}: {reason}\n"
            "Check the name and the network, or pass --model FOLDER with a causal language model "
            "saved by transformers."
        ) from None
    return tokenizer, model.to(device).eval()
