"""verify_draft"""

import numpy as np
import pytest
import torch

import surekern as sk
from helpers.arrays import FLOATS, randn, to_numpy
from helpers.checks import assert_possible_verdict, assert_same_bits, reference, run
from helpers.draws import FILTERS, fits

DRAFTS, VOCABULARY, SEQUENCES = 3, 64, 100_000


def models(device, settings, is_certain, vocabulary=VOCABULARY):
    """The target's logits, each position's distribution, and the draft's."""
    logits = randn(DRAFTS + 1, vocabulary, device=device, scale=2)
    logits[:, 5] = logits.max(-1).values + 0.5  # so that a certain draft is often accepted
    guesses = logits[:-1] if is_certain else logits[:-1] + randn(DRAFTS, vocabulary, device=device)
    draft_probs = sk.filtered_probs(guesses, top_k=1 if is_certain else vocabulary // 2)
    return logits, reference("filtered_probs", logits, **settings), draft_probs


def verified(logits, draft_probs, told, sequences=SEQUENCES, **settings):
    """Drafts are drawn from `draft_probs`, and verify_draft is `told` others, or None."""
    draft = torch.multinomial(draft_probs.cpu(), sequences, replacement=True).T.to(logits.device)
    told = None if told is None else told.expand(sequences, -1, -1)
    return sk.verify_draft(logits.expand(sequences, -1, -1), draft, told, **settings, seed=11)


def fit_at_each_position(tokens, targets):
    reached = [column[column >= 0] for column in tokens.T]
    assert len(reached[-1]) > 500
    return [fits(column, target) for column, target in zip(reached, targets, strict=True)]


@pytest.mark.parametrize("is_certain", [False, True], ids=["drawn", "certain"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_every_position_has_the_targets_distribution(settings, is_certain, device):
    logits, targets, draft_probs = models(device, settings, is_certain)
    tokens, counts = verified(logits, draft_probs, None if is_certain else draft_probs, **settings)
    assert all(fit_at_each_position(tokens, targets))
    # No exact sampler accepts more.
    accepted = np.minimum(targets[:-1], to_numpy(draft_probs)).sum(-1).cumprod()
    assert fits(counts - 1, -np.diff([1, *accepted, 0]))


@pytest.mark.parametrize("is_certain", [False, True], ids=["drawn", "certain"])
@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_that_test_fails_if_acceptance_is_off_by_3_percent(factor, is_certain, device):
    """Scaling what verify_draft is told of the drafts scales each acceptance."""
    logits, targets, draft_probs = models(device, {}, is_certain)
    if is_certain and factor > 1:  # no probability is over 1, so the target is changed instead
        share = targets[:, 5]
        logits[:, 5] += torch.tensor(np.log(0.97 * (1 - share) / (1 - 0.97 * share)), device=device)
        factor = 1
    tokens, counts = verified(logits, draft_probs, factor * draft_probs, sequences=4 * SEQUENCES)
    accepted = np.minimum(targets[:-1], to_numpy(draft_probs)).sum(-1).cumprod()
    assert not fits(counts[:SEQUENCES] - 1, -np.diff([1, *accepted, 0]))
    assert not fit_at_each_position(tokens, targets)[0]


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 400}, {"min_p": 0.01}], ids=str)
def test_drafts_on_a_real_sized_vocabulary(settings, device):
    zipf = (-1.5 * torch.arange(1, 128257).log())[torch.randperm(128256)].to(device)
    logits, draft_probs = zipf.expand(2, -1), (zipf + randn(1, 128256, device=device)).softmax(-1)
    tokens, _ = verified(logits, draft_probs, draft_probs, 20_000 if device == "cuda" else 2000, **settings)
    assert all(fit_at_each_position(tokens, reference("filtered_probs", logits, **settings)))


@pytest.mark.parametrize("draft_probs", [None, [1.0, 0, 0], [0.5, 0.3, 0.2]], ids=str)
def test_acceptance_and_replacement_use_separate_random_numbers(draft_probs, device):
    target = np.array([0.2, 0.4, 0.4])
    logits = torch.tensor(target, dtype=torch.float32, device=device).log().expand(2, -1)
    drawn_from = torch.tensor([draft_probs or [1.0, 0, 0]], device=device)
    tokens, _ = verified(logits, drawn_from, draft_probs and drawn_from)
    assert all(fit_at_each_position(tokens, [target] * 2))


def test_drafts_that_were_drawn_with_a_top_k_of_3(device):
    logits, targets, _ = models(device, {}, False, vocabulary=12)
    draft_probs = sk.filtered_probs(logits[:-1], top_k=3)
    assert all(fit_at_each_position(verified(logits, draft_probs, draft_probs)[0], targets))


@pytest.mark.parametrize("drafted", [None, 0.0, 1e-30, 1.0])
@pytest.mark.parametrize(("logit", "settings"), [(-torch.inf, {}), (-1e3, {}), (0.9, {"top_k": 2})])
def test_a_draft_of_probability_0_is_never_accepted(logit, settings, drafted, device):
    """With a draft's probability of next to 0, every random word acts as a word of 0."""
    logits = torch.tensor([logit, 1, 1], device=device).expand(5000, 2, -1)
    draft_probs = (
        None if drafted is None else torch.tensor([drafted, 0.5, 0.5], device=device).expand(5000, 1, -1)
    )
    tokens, counts = sk.verify_draft(
        logits, torch.zeros_like(logits[:, :1, 0]).long(), draft_probs, **settings, seed=0
    )
    assert set(tokens[:, 0].tolist()) == {1, 2}
    assert (counts == 1).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("seed", [5, list(range(7))], ids=["one seed", "a seed each"])
def test_certain_drafts_give_the_tokens_that_sample_gives(seed, device, dtype):
    logits = randn(7, 5, 40000, device=device, dtype=dtype, scale=3)
    settings = {"top_p": [0.9, 1, 0.5, 0, 0.9, 0.99, 1], "top_k": [0, 0, 30, 0, 900, 0, 0], "seed": seed}
    drawn = torch.stack([sk.sample(logits[:, i], **settings, step=9 + i) for i in range(5)], 1)
    draft = drawn[:, :4].clone()
    draft[1, 0], draft[2, 2], draft[3, 3], draft[4, 1] = (drawn[1, 0] + 1) % 40000, 39999, 39999, -1
    tokens, counts = run("verify_draft", logits, draft, draft_lens=[4, 4, 4, 4, 4, 2, 0], **settings, step=9)
    assert counts.tolist() == [5, 1, 3, 4, 2, 3, 1]
    assert_same_bits(tokens, torch.where(torch.arange(5, device=device) < counts[:, None], drawn, -1))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.9}, {"top_k": 20}, {"top_k": 900}, {"temperature": 0}], ids=str
)
@pytest.mark.parametrize("probs_type", FLOATS, ids=str)
def test_a_sequence_gets_the_same_tokens_alone(settings, probs_type, device):
    logits = randn(9, 3, 40000, device=device, dtype=torch.bfloat16, scale=3)
    draft_probs = (logits[:, :2] + randn(9, 2, 40000, device=device)).softmax(-1).to(probs_type)
    arrays = logits, draft_probs.argmax(-1), draft_probs
    found = run("verify_draft", *arrays, **settings, seed=list(range(9)))
    assert_possible_verdict(found, *arrays, **settings, seed=None)
    alone = sk.verify_draft(*(array[8:] for array in arrays), **settings, seed=[8])
    assert_same_bits(alone, tuple(result[8:] for result in found))


def test_the_reference_has_the_targets_distribution():
    logits, targets, draft_probs = models("cpu", {}, False, vocabulary=6)
    draft = torch.multinomial(draft_probs, 3000, replacement=True).T
    tokens, _ = reference(
        "verify_draft", logits.expand(3000, -1, -1), draft, draft_probs.expand(3000, -1, -1), seed=1
    )
    assert all(fit_at_each_position(tokens, targets))


def test_a_sequence_ends_before_a_row_without_a_token(device):
    logits = randn(3, 3, 50, device=device)
    draft = logits[:, :2].argmax(-1)
    logits[0, 0, 9], logits[1, 1] = torch.nan, -torch.inf
    found = run("verify_draft", logits, draft, temperature=0)
    assert found[1].tolist() == [0, 1, 3]
    assert found[0].tolist() == reference("verify_draft", logits, draft, temperature=0)[0].tolist()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("draft", [[1], [50]], r"draft\[1, 0\] is 50, but must be under the vocabulary's size, 50"),
        ("draft_lens", [1, 2], r"draft_lens\[1\] is 2, but must be from 0 to 1"),
        ("top_p", [0.5, 1.5], r"top_p\[1\] is 1.5, but must be from 0 to 1"),
    ],
)
def test_a_value_out_of_range(name, values, message, device):
    logits, options = randn(2, 2, 50, device=device), {"draft": [[1], [2]], "seed": 1}
    with pytest.raises(ValueError, match=f"^verify_draft: {message}"):
        sk.verify_draft(logits, **options | {name: values})
    if device == "cuda":
        tokens, counts = sk.verify_draft(logits, **options | {name: torch.tensor(values, device=device)})
        assert (tokens[1].tolist(), int(counts[1])) == ([-1, -1], 0)
        assert counts[0] > 0
