"""What the ranks run to train a small Llama with tensor and sequence parallelism."""

import copy
import warnings
from unittest import mock

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from helpers.patched_models import (
    CONFIGS,
    calls_of,
    loss_and_gradients,
    padded_batch,
    patch,
    random_model,
    transformers,
)
from helpers.sharded_calls import line


def parallelize(model, mesh, keeps_dtensors):
    """Between the blocks each rank has a part of the sequence, and within them a part of the heads."""
    tokens = {"output_layouts": Shard(1), "use_local_output": False}
    columns = ColwiseParallel(use_local_output=not keeps_dtensors)
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), **tokens),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        "model.layers.*.self_attn.[qkv]_proj": columns,
        "model.layers.*.self_attn.o_proj": RowwiseParallel(**tokens),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "model.layers.*.mlp.[gu]*_proj": columns,
        "model.layers.*.mlp.down_proj": RowwiseParallel(**tokens),
        "model.norm": SequenceParallel(),
        "lm_head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def assert_trains_alike(parallel, model):
    """Returns, for each call of surekern, the function and the placement of its first argument."""
    batch = padded_batch("left", "cpu")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "surekern")
        (loss, found), calls = calls_of(lambda: loss_and_gradients(parallel, *batch, use_cache=False))
    assert found["model.layers.0.self_attn.q_proj.weight"].placements == (Shard(0),)
    found = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}
    torch.testing.assert_close((loss, found), loss_and_gradients(model, *batch), rtol=1e-4, atol=1e-5)
    return [(name, getattr(args[0], "placements", [None])[0]) for name, args, _ in calls]


def by_pytorch(rank, size, keeps_dtensors, patches_first):
    torch.manual_seed(0)
    model = random_model(CONFIGS["llama"](), "cpu").requires_grad_()
    parallel, steps = (
        copy.deepcopy(model),
        [patch, lambda each: parallelize(each, line(size), keeps_dtensors)],
    )
    for step in steps if patches_first else steps[::-1]:
        step(parallel)
    return assert_trains_alike(parallel, model)


def by_its_own_plan(rank, size, folder):
    torch.manual_seed(0)
    load = transformers.AutoModelForCausalLM.from_pretrained
    # transformers would give each rank a GPU of its own, and asks for accelerate, which this does not use.
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("transformers.integrations.accelerate.is_accelerate_available", return_value=True),
    ):
        parallel = load(folder, distributed_config=transformers.distributed.DistributedConfig(tp_size=size))
    patch(parallel)
    return assert_trains_alike(parallel, load(folder))
