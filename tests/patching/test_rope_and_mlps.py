"""Rope and gated MLPs are served only where they are surekern's."""

import copy

import pytest
import torch
from torch import nn

from helpers.patched_models import (
    CONFIGS,
    SMALL,
    assert_agree,
    compiled_whole,
    functions_called,
    model_pair,
    padded_batch,
    transformers,
)
from helpers.tiny_models import tiny_config, tiny_model
from surekern.transformers import patch


def assert_served(models, rope, mlps, **options):
    ids = padded_batch(None, models[0].device)[0]
    actual, called = functions_called(lambda: models[1](ids, **options).logits)
    assert (called["rope"] > 0, called["gated_activation"] > 0) == (rope, mlps)
    assert_agree(actual, models[0](ids, **options).logits)


@pytest.mark.parametrize(
    ("model_type", "rope", "mlps"),
    [
        ("cohere", True, True),  # neighbouring columns, each angle twice
        ("glm", True, True),  # neighbouring columns, half the table, part of a head; one projection
        ("gpt_neox", True, False),  # part of a head
        ("gemma3_text", True, True),  # a table for each kind of layer
        ("gemma4_text", True, True),  # one array at a time
        ("qwen3_5_text", True, True),  # three positions a token
        ("olmo2", True, True),  # wider tables
        ("nanochat", False, False),  # turns the other way
        ("falcon_h1", True, False),  # scales its gate
    ],
)
def test_forms(model_type, rope, mlps, device):
    model = tiny_model(tiny_config(model_type)).to(device).requires_grad_(False)
    patched = copy.deepcopy(model)
    patch(patched)
    assert_served((model, patched), rope, mlps)


@pytest.mark.parametrize(
    ("activation", "is_served"),
    [("gelu", True), ("gelu_new", True), ("gelu_10", False), ("quick_gelu", False), ("relu", False)],
)
def test_activations(activation, is_served):
    assert_served(
        model_pair(transformers.LlamaConfig(**SMALL, hidden_act=activation), "cpu"), True, is_served
    )


def test_in_inference_mode_under_autocast_and_compiled(device):
    models, ids = model_pair(CONFIGS["llama"](), device), padded_batch(None, device)[0]
    with torch.inference_mode():
        assert_served(models, True, True)
    with torch.autocast(device, torch.bfloat16):
        results = [functions_called(lambda each=each: each(ids)) for each in models]
    keys = [result.past_key_values.layers[0].keys for result, _ in results]
    torch.testing.assert_close(*keys, atol=0.05, rtol=0.02)
    assert results[1][1]["rope"] == 2
    compiled, operators = compiled_whole(models[1])
    assert_agree(compiled(ids).logits, models[0](ids).logits)
    assert operators["_surekern.rope"] == operators["_surekern.gated_activation"] == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_tables_whose_halves_differ_stay_with_the_model(in_place, device):
    def spoil(module, args, tables):
        cos = tables[0] if in_place else tables[0].clone()
        cos[..., 8:] *= 0.5
        return cos, tables[1]

    models = model_pair(CONFIGS["llama"](), device)
    for model in models:
        model.model.rotary_emb.register_forward_hook(spoil)
    assert_served(models, False, True)


def test_angles_that_are_learned_keep_their_gradient():
    models, found = model_pair(CONFIGS["llama"](), "cpu"), []
    for model in models:
        own, scale = model.model.rotary_emb, torch.ones((), requires_grad=True)
        own.register_forward_hook(lambda module, args, tables, scale=scale: (scale * tables[0], tables[1]))
        model(torch.tensor([[3, 4, 5]])).logits.square().sum().backward()
        found.append(scale.grad)
    assert_agree(*found)


@pytest.mark.parametrize("change", ["hook", "replaced"])
def test_an_activation_that_is_changed_later_is_called(change):
    models = model_pair(CONFIGS["llama"](), "cpu")
    for layer in (layer for model in models for layer in model.model.layers):
        if change == "hook":
            layer.mlp.act_fn.register_forward_hook(lambda module, args, result: 2 * result)
        else:
            layer.mlp.act_fn = nn.Tanh()
    assert_served(models, True, False)


LIMIT = None
FORWARDS = {
    "up first": (True, lambda self, x: self.down(self.b(x) * self.act(self.a(x)))),
    "gate second": (True, lambda self, x: self.down((y := self.both(x).chunk(2, -1))[0] * self.act(y[1]))),
    "one array twice": (False, lambda self, x: self.down(self.act(y := self.a(x)) * y)),
    "another input": (False, lambda self, x: self.down(self.act(y := self.a(x)) * self.b(y))),
    "two activations": (False, lambda self, x: self.down(self.act(self.a(x)) * self.act(self.b(x)))),
    "a side effect": (False, lambda self, x: (self.both(x), self.down(self.act(self.a(x)) * self.b(x)))[1]),
    "a global": (False, lambda self, x: self.down(self.act(self.a(x)) * self.b(x)) if LIMIT is None else x),
    "a mode": (
        False,
        lambda self, x: x if getattr(self, "training", False) else self.down(self.act(self.a(x)) * self.b(x)),
    ),
}


@pytest.mark.parametrize("form", FORWARDS)
def test_an_mlp_is_served_only_if_it_does_nothing_else(form):
    is_served, forward = FORWARDS[form]
    mlp, x = type("ToyMLP", (nn.Module,), {"forward": forward})(), torch.randn(3, 8)
    mlp.a, mlp.b, mlp.down, mlp.both, mlp.act = (
        *(nn.Linear(8, 8) for _ in range(3)),
        nn.Linear(8, 16),
        nn.SiLU(),
    )
    expected = mlp(x)
    assert patch(mlp) == ({"": "gated_activation"} if is_served else {})
    assert_agree(mlp(x=x), expected)
