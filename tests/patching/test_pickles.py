"""Models that are pickled whole.

Each file in stored/ is `toy.store` of a release that changed the format, and must load in every later one.
"""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import surekern
from helpers.patched_models import (
    CONFIGS,
    assert_agree,
    compiled_whole,
    functions_called,
    model_pair,
    patch,
)
from helpers.programs import run_python
from patching import toy

STORED = Path(__file__).parent / "stored"
EVERY_FUNCTION = dict.fromkeys(["rms_norm", "layer_norm", "gated_rms_norm", "causal_conv1d", "attention"], 1)


def test_a_pickled_model_stays_patched_in_another_process(tmp_path):
    torch.save(model_pair(CONFIGS["lfm2"](), "cpu")[1], tmp_path / "model.pt")
    code = f"""
        import pytest, torch
        from helpers.checks import record_calls
        model = torch.load("{tmp_path}/model.pt", weights_only=False)
        calls = record_calls(pytest.MonkeyPatch(), ["attention", "causal_conv1d"])
        model(torch.ones(1, 3, dtype=torch.int64))
        print(*[name for name, _, _ in calls])
    """
    assert run_python(code) == "causal_conv1d attention"


@pytest.fixture(params=sorted(STORED.glob("*.pt")), ids=lambda path: path.stem)
def stored(request, device):
    """The model, an input, and what it gave when it was stored."""
    return torch.load(request.param, device, weights_only=False)


def test_a_stored_model_loads_whole_and_patched(stored):
    model, ids, expected = stored
    actual, called = functions_called(lambda: model(ids))
    assert called == EVERY_FUNCTION
    assert_agree(actual, expected)
    unpatched = toy.random_model(ids.device)
    unpatched.load_state_dict(model.state_dict())
    assert_agree(actual, unpatched(ids))


def test_a_stored_model_is_stored_again_in_todays_format(stored):
    model, ids, expected = stored
    model(ids)
    again = pickle.dumps(model)
    assert b"functools" not in again
    actual, called = functions_called(lambda: pickle.loads(again)(ids))
    assert called == EVERY_FUNCTION
    assert_agree(actual, expected)


def test_a_stored_model_compiles_before_its_first_call(stored):
    model, ids, expected = stored
    compiled, operators = compiled_whole(model)
    assert_agree(compiled(ids), expected)
    assert operators.total() == len(EVERY_FUNCTION)


def test_a_stored_norm_takes_keywords_at_its_first_call(stored):
    model, ids, _ = stored
    x = torch.randn(3, toy.WIDTH, device=ids.device)
    assert_agree(model.norm(hidden_states=x), toy.ToyRMSNorm.forward(model.norm, x))


def test_a_stored_model_is_unpatched(stored):
    model, ids, expected = stored
    model.set_attn_implementation("eager")
    assert set(surekern.transformers.unpatch(model)) >= {"norm", "last_norm", "mixer", "mixer.norm"}
    actual, called = functions_called(lambda: model(ids))
    assert not called
    assert_agree(actual, expected)


def test_unpatch_says_that_an_old_models_config_still_names_surekern():
    model, _, _ = torch.load(STORED / "forward_partials.pt", weights_only=False)
    with pytest.warns(UserWarning, match='left the attention alone: the config names "surekern"'):
        surekern.transformers.unpatch(model)


def test_a_pickle_names_one_function_of_ours():
    model = toy.random_model("cpu")
    patch(model)
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(model, 2)) if isinstance(text, str)}
    assert {text for text in texts if "surekern" in text} == {"surekern._transformers.patching load_patched"}
