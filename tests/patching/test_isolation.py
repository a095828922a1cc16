"""`patch` changes one model, which stays an ordinary one."""

import copy

import pytest
import torch

import surekern
from helpers.patched_models import (
    CONFIGS,
    assert_agree,
    functions_called,
    model_pair,
    padded_batch,
    patch,
    random_model,
    transformers,
)
from helpers.programs import run_python
from patching import toy


def replica_of(module):
    """As `DataParallel` makes one, with weights of its own."""
    replica = module._replicate_for_data_parallel()
    for name, weight in module.named_parameters(recurse=False):
        setattr(replica, name, weight.detach() * 2)
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child))
    return replica


@pytest.mark.parametrize("part", ["norm", "last_norm", "mixer", ""])
def test_a_replica_uses_its_own_weights(part, device):
    model = toy.random_model(device)
    x = torch.randn(2, 5, toy.WIDTH, device=device) if part else toy.ids(device)
    expected = replica_of(model.get_submodule(part))(x)
    patch(model)
    actual, called = functions_called(lambda: replica_of(model.get_submodule(part))(x))
    assert called
    assert_agree(actual, expected)


def test_a_norm_takes_its_arguments_by_keyword(device):
    model = toy.random_model(device)
    x, gate = torch.randn(2, 3, toy.WIDTH, device=device)

    def by_keyword():
        gated = model.mixer.norm
        plain = [model.norm(hidden_states=x), model.last_norm(input=x)]
        return [*plain, gated(x, gate=gate), gated(gate=gate, hidden_states=x)]

    expected = by_keyword()
    patch(model)
    actual, called = functions_called(by_keyword)
    assert called == {"rms_norm": 1, "layer_norm": 1, "gated_rms_norm": 2}
    assert_agree(actual, expected)
    with pytest.raises(TypeError, match="argument"):
        model.norm(rows=x)


def test_a_model_that_shares_the_config_is_untouched(device):
    first = random_model(CONFIGS["llama"](), device)
    second = transformers.LlamaForCausalLM(first.config).to(device)
    assert second.config is first.config
    before, ids = copy.deepcopy(vars(first.config)), padded_batch(None, device)[0]
    patch(first)
    assert not functions_called(lambda: second(ids))[1]
    assert vars(first.config) == before


def test_another_mamba_2_still_unpickles(tmp_path):
    """In a fresh process, where nothing has been patched before."""
    pytest.importorskip("kernels", reason="only with `kernels` does a layer's pickle name its functions")
    code = """
        import pickle
        from helpers.patched_models import *
        model, ids = random_model(CONFIGS["mamba2"](), "cpu"), padded_batch(None, "cpu")[0]
        stored, expected = pickle.dumps(model), model(ids).logits
        patch(model)
        actual, called = functions_called(lambda: pickle.loads(stored)(ids).logits)
        print(torch.equal(actual, expected), len(called))
    """
    assert run_python(code) == "True 0"


def test_no_module_or_class_of_transformers_changes():
    code = """
        import sys
        from helpers.patched_models import *
        models = [random_model(CONFIGS[name](), "cpu") for name in ("mamba2", "lfm2", "mistral")]
        ids, mask = padded_batch("left", "cpu")
        for model in models:
            model(ids, attention_mask=mask)
        kinds = {kind for model in models for module in model.modules() for kind in type(module).__mro__}
        owners = [*kinds, *(sys.modules[kind.__module__] for kind in kinds), transformers.masking_utils]
        before = [dict(vars(owner)) for owner in owners]
        for model in models:
            patch(model)
            model(ids, attention_mask=mask)
        pairs = zip(before, map(vars, owners))
        print([name for old, new in pairs for name in new if old.get(name) is not new[name]])
    """
    assert run_python(code) == "[]"


@pytest.mark.parametrize("name", ["gpt2", "lfm2"])
def test_it_saves_what_the_unpatched_model_saves(name, tmp_path):
    for folder, model in zip("ab", model_pair(CONFIGS[name](), "cpu"), strict=True):
        model.save_pretrained(tmp_path / folder)
    unpatched, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / each).iterdir()} for each in "ab"
    )
    assert b'"architectures"' in unpatched["config.json"]
    assert patched == unpatched


def test_hidden_states_are_recorded(device):
    ids, models = padded_batch(None, device)[0], model_pair(CONFIGS["lfm2"](), device)
    expected, actual = (model(ids, output_hidden_states=True).hidden_states for model in models)
    assert len(expected) == 3
    assert_agree(actual, expected)


@pytest.mark.parametrize("name", ["mistral", "gpt2", "mamba2", "lfm2"])
def test_unpatch_gives_the_model_back(name, device):
    model, (ids, mask) = random_model(CONFIGS[name](), device), padded_batch("left", device)
    expected = model(ids, attention_mask=mask).logits
    before = [(type(module), set(vars(module))) for module in model.modules()]
    replaced = patch(model)
    assert surekern.transformers.unpatch(model) == replaced
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    actual, called = functions_called(lambda: model(ids, attention_mask=mask).logits)
    assert not called
    assert torch.equal(actual, expected)
    assert surekern.transformers.unpatch(model) == {}
    assert patch(model) == replaced


def test_unpatch_names_what_another_library_has_wrapped_since():
    model = toy.random_model("cpu")
    patch(model)
    model.norm.forward = model.norm.forward
    torch.nn.utils.parametrize.register_parametrization(model.last_norm, "weight", torch.nn.Identity())
    assert patch(model) == {}
    with pytest.warns(UserWarning, match="unpatch left ParametrizedLayerNorm, ToyRMSNorm alone"):
        assert set(surekern.transformers.unpatch(model)) == {"mixer", "mixer.norm", "attention"}


@pytest.mark.parametrize("function", ["patch", "unpatch"])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match=f"^{function}: model is of type str, but must be a torch.nn.Module"):
        getattr(surekern.transformers, function)("gpt2")


def test_a_subclass_that_calls_its_parent_is_served():
    class LouderAttention(toy.ToyAttention):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    model, ids = toy.random_model("cpu"), toy.ids("cpu")
    model.attention = LouderAttention(model.config)
    expected = model(ids)
    patch(model)
    actual, called = functions_called(lambda: model(ids))
    assert called["attention"] == 1
    assert_agree(actual, expected)


def test_patching_again_takes_up_what_another_library_has_replaced(monkeypatch):
    model, patched = model_pair(CONFIGS["llama"](), "cpu")
    llama = transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))
    assert set(patch(patched).values()) == {"attention"}  # without rope
    ids, _ = padded_batch(None, "cpu")
    assert_agree(patched(ids).logits, model(ids).logits)


def test_it_patches_under_any_ambient_setting():
    with torch.device("meta"), torch.autocast("cpu"):
        assert len(patch(toy.ToyModel(toy.ToyConfig()))) == 5
