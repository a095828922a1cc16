"""transformers' continuous batching, in either release, on a cache that is small."""

from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from transformers.generation.continuous_batching import cache as paged_cache

_PAGE_SIZE = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"


def batch_settings(page_size=4, **settings):
    sizes = {_PAGE_SIZE: page_size, "num_blocks": 96, "max_batch_tokens": 16, "return_logprobs": True}
    return transformers.ContinuousBatchingConfig(**sizes | settings)


def greedy_settings(new_tokens):
    return transformers.GenerationConfig(do_sample=False, max_new_tokens=new_tokens, eos_token_id=-1)


@contextmanager
def small_batches():
    """5.17 needs psutil even for a cache of a given size. And collecting garbage would take most time."""
    memory = mock.Mock(return_value=(torch.device("cpu"), 2**32, 0, 0))
    with (
        mock.patch.object(paged_cache, "get_device_and_memory_breakdown", memory, create=True),
        mock.patch("gc.collect"),
    ):
        yield


def generate_batch(model, prompts, new_tokens, persistent_manager=False, **settings):
    """A result for each prompt. transformers only logs a step's error, so this raises it."""
    with small_batches():
        results = model.generate_batch(
            prompts,
            greedy_settings(new_tokens),
            batch_settings(**settings),
            progress_bar=False,
            persistent_manager=persistent_manager,
        )
    for result in results.values():
        if result.error:
            raise RuntimeError(result.error)
    assert [result.prompt_ids for result in results.values()] == prompts
    return list(results.values())
