import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import surekern as sk
from helpers.arrays import LAYOUTS, randn, to_numpy
from helpers.checks import assert_close, assert_same_bits, reference, run

FILTERS = [
    {},
    {"top_k": 50},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"temperature": 0.0},
    {"temperature": 0.6, "top_k": 700, "top_p": 0.8, "min_p": 0.002},
]


def check_filters(logits, **settings):
    """The kept set lies between the reference's for top_p and min_p moved by 1e-5, and draws stay in it."""
    probs = run("filtered_probs", logits, **settings)
    top_p, min_p = (
        np.asarray(to_numpy(settings.get(name, none))) for name, none in [("top_p", 1), ("min_p", 0)]
    )

    def with_slack(slack):
        moved = {
            "top_p": np.where(top_p == 1, 1, top_p * (1 + slack)),
            "min_p": np.minimum(min_p * (1 - slack), 1),
        }
        return reference("filtered_probs", logits, **{**settings, **moved})

    kept, fewest, most = to_numpy(probs) > 0, with_slack(-1e-5), with_slack(1e-5)
    assert kept[fewest > 1e-30].all()
    assert not kept[most == 0].any()
    expected = np.where(kept, most, 0)
    assert_close(probs, expected / expected.sum(-1, keepdims=True), rtol=3e-5, atol=1e-30)
    for step in range(4):
        tokens = run("sample", logits, **settings, seed=1, step=step)
        assert (probs.gather(-1, tokens[..., None]) > 0).all()
    return probs


@pytest.mark.parametrize("settings", FILTERS, ids=lambda settings: "+".join(settings) or "none")
@pytest.mark.parametrize("vocabulary", [1, 2, 33, 1000, 50257, 151936])
def test_keeps_the_reference_set(settings, vocabulary, device, dtype):
    check_filters(randn(3, vocabulary, device=device, dtype=dtype, scale=3), **settings)


@pytest.mark.sanitize
@pytest.mark.parametrize("vocabulary", [1001, 40000])
def test_each_path_through_the_filters(vocabulary, device):
    logits = randn(5, vocabulary, device=device, dtype=torch.bfloat16)
    logits[4] = 0
    check_filters(logits, top_k=[700, 20, 0, 1, 20], top_p=0.8, min_p=0.002)


@pytest.mark.parametrize("top_k", [2, 255, 256, 257, 5000, 30000])
@pytest.mark.parametrize("rows", [1, 70])
def test_top_k_wherever_the_highest_lie(top_k, rows, device):
    """At random, in order, and in every 512th place, which defeat a guess from a sample in different ways."""
    falling = torch.linspace(3, -3, 2**17)
    for logits in (
        falling[torch.randperm(2**17)],
        falling,
        falling.view(512, -1).T.flatten(),
        falling.flip(0),
    ):
        probs = sk.filtered_probs(logits.to(device).expand(rows if device == "cuda" else 1, -1), top_k=top_k)
        assert probs[-1].nonzero().flatten().tolist() == sorted(logits.topk(top_k).indices.tolist())


def test_logits_that_are_a_view_of_longer_rows(device, dtype):
    logits = randn(4, 1024, device=device, dtype=dtype)
    logits[:, 1000:] = torch.nan
    view = logits[:, :1000]
    assert_same_bits(sk.sample(view, top_p=0.9, seed=1), sk.sample(view.contiguous(), top_p=0.9, seed=1))


def test_top_p_just_under_one(device):
    check_filters(randn(8, 70000, device=device), top_p=1 - 2**-24)


@pytest.mark.parametrize("vocabulary", [400000, 2**22 + 1])
def test_very_long_rows(vocabulary, device):
    check_filters(randn(1, vocabulary, device=device, scale=4), top_k=vocabulary // 2, top_p=0.95)


@given(
    vocabulary=st.integers(1, 3000),
    levels=st.sampled_from([1, 3, 50, 10000]),
    temperature=st.sampled_from([0.0, 1e-3, 0.5, 1.0, 30.0]),
    top_k=st.one_of(st.integers(-1, 40), st.integers(0, 3500)),
    top_p=st.sampled_from([0.0, 1e-6, 0.1, 0.5, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 1e-9, 0.3, 1.0]),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_settings_with_ties_and_layouts(
    vocabulary, levels, layout, temperature, top_k, top_p, min_p, device, dtype
):
    logits = (torch.randint(levels, (3, vocabulary)) * (8 / levels) - 4).to(device, dtype)
    logits[1, 1::3] = -torch.inf
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    probs = check_filters(logits, **settings)
    assert_same_bits(sk.filtered_probs(layout(logits), **settings, out=layout(probs * torch.nan)), probs)
    assert_same_bits(sk.sample(layout(logits), **settings, seed=3), sk.sample(logits, **settings, seed=3))


def test_top_p_applies_after_top_k_renormalises(device):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4], device=device).log()
    assert sk.filtered_probs(logits, top_k=2, top_p=0.5).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("vocabulary", [8, 131072])
def test_equal_logits_rank_by_lower_id(vocabulary, device):
    logits = torch.zeros(vocabulary, device=device)
    logits[::2] = -0.0
    for settings, kept in [({"top_k": 5}, 5), ({"top_p": 0.5}, vocabulary // 2), ({"top_p": 0}, 1)]:
        assert sk.filtered_probs(logits, **settings).nonzero().flatten().tolist() == list(range(kept))


def test_rows_without_a_token_leave_the_others_alone(device, dtype):
    logits = randn(5, 3000, device=device, dtype=dtype)
    expected = sk.sample(logits, top_p=0.9, seed=2)
    logits[0], logits[2, 2999], logits[3] = torch.nan, torch.nan, -torch.inf
    expected[[0, 2, 3]] = -1
    assert_same_bits(run("sample", logits, top_p=0.9, seed=2), expected)
    assert run("filtered_probs", logits).isnan().all(-1).tolist() == [True, False, True, True, False]


def test_infinite_and_extreme_logits(device):
    logits = torch.full((4, 5000), -torch.inf, device=device)
    logits[0, 4321] = -1e30
    logits[1, [10, 20, 30]] = torch.tensor([torch.inf, 3e38, torch.inf], device=device)
    logits[2, [1, 2]] = torch.tensor([3e38, -3e38], device=device)
    logits[3, [7, 9]] = torch.tensor([1e-30, 0], device=device)
    for settings in [{}, {"top_k": 1}, {"top_k": 2**30}, {"top_k": 99, "min_p": 0.1}]:
        for temperature in (1e-40, 1.0, 3e38):
            check_filters(logits, temperature=temperature, **settings)


@pytest.mark.parametrize("shape", [(6,), (2, 3)], ids=str)
def test_each_row_may_have_its_own_settings(shape, device):
    logits = randn(2, 3, 500, device=device, scale=2)
    settings = {
        "temperature": [0.0, 0.5, 1, 1, 2, 1],
        "top_k": [0, 5, -1, 100, 20, 0],
        "top_p": [1, 0.9, 0.25, 0.5, 1, 0],
        "min_p": [0, 0, 0, 0.125, 0.25, 0],
    }
    arrays = {name: torch.tensor(values, device=device).view(shape) for name, values in settings.items()}
    arrays["min_p"] = arrays["min_p"].half()
    probs = check_filters(logits, **arrays)
    assert_same_bits(sk.filtered_probs(logits, **{name: a.tolist() for name, a in arrays.items()}), probs)
    for row in range(6):
        alone = sk.filtered_probs(
            logits.view(6, -1)[row], **{name: values[row] for name, values in settings.items()}
        )
        assert_same_bits(alone, probs.view(6, -1)[row])


def test_empty_arrays(device):
    assert sk.sample(torch.empty(0, 10, device=device), top_p=[], seed=[]).shape == (0,)
    assert sk.sample(torch.empty(2, 0, device=device)).tolist() == [-1, -1]
    assert sk.filtered_probs(torch.empty(2, 0, device=device)).shape == (2, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1.0), ("temperature", np.inf), ("top_p", 1.5), ("top_p", np.nan), ("min_p", -0.5)],
)
def test_a_setting_out_of_range(name, value, device):
    logits, out = randn(2, 50, device=device), torch.full((2,), 7, device=device)
    for setting, label in [(value, name), ([0.5, value], rf"{name}\[1\]")]:
        with pytest.raises(ValueError, match=f"^sample: {label} is .*, but must be"):
            sk.sample(logits, **{name: setting}, out=out)
    assert out.tolist() == [7, 7]

    in_array = {name: torch.tensor([0.5, value], device=device)}
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"{name}\[1\]"):
            sk.sample(logits, **in_array)
    else:
        assert sk.sample(logits, **in_array, seed=1).tolist() == [
            sk.sample(logits[0], **{name: 0.5}, seed=1),
            -1,
        ]
        assert sk.filtered_probs(logits, **in_array).isnan().all(-1).tolist() == [False, True]


def test_refusals_name_the_cause(device):
    logits = randn(4, 50, device=device)
    with pytest.raises(
        ValueError, match=r"top_p has shape \(3,\), but must be one number or one a row, \(4,\)"
    ):
        sk.sample(logits, top_p=[0.5, 0.5, 0.5])
    with pytest.raises(TypeError, match="top_k is of type float, but must be an integer"):
        sk.sample(logits, top_k=2.5)
    with pytest.raises(TypeError, match="top_k holds a value of type float, but must hold integers"):
        sk.sample(logits, top_k=[1, 2, 3, 4.5])
    for seed in (2**64, [1, 2, 3, 2**64]):
        with pytest.raises(ValueError, match=r"seed .* fit in 64 bits"):
            sk.sample(logits, seed=seed)

    doubles = torch.full((4,), 0.5, dtype=torch.float64, device=device)
    if device == "cpu":
        assert_same_bits(sk.filtered_probs(logits, top_p=doubles), sk.filtered_probs(logits, top_p=0.5))
    else:
        with pytest.raises(TypeError, match="top_p is float64"):
            sk.filtered_probs(logits, top_p=doubles)
