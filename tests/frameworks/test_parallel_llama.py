"""A patched Llama that is spread over ranks has the gradients of the unpatched model in one process."""

import pytest
from torch.distributed.tensor import Shard

from helpers import parallel_llama
from helpers.patched_models import SMALL, random_model, transformers


def calls_of_two_layers(rows, heads):
    norm = ("rms_norm", rows)
    return [norm, ("rope", heads), ("attention", heads), norm, ("gated_activation", heads)] * 2 + [norm]


@pytest.mark.parametrize("patches_first", [True, False], ids=["patched first", "patched last"])
@pytest.mark.parametrize("heads", [None, Shard(2)], ids=["local heads", "heads in DTensors"])
def test_with_tensor_and_sequence_parallelism(on_ranks, heads, patches_first):
    calls = on_ranks(2, parallel_llama.by_pytorch, heads is not None, patches_first)
    assert calls == [calls_of_two_layers(Shard(1), heads)] * 2


def test_with_the_models_own_tp_plan(on_ranks, tmp_path):
    random_model(transformers.LlamaConfig(**SMALL | {"num_key_value_heads": 4}), "cpu").save_pretrained(
        tmp_path
    )
    assert on_ranks(4, parallel_llama.by_its_own_plan, tmp_path) == [calls_of_two_layers(None, None)] * 4
