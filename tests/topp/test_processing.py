"""process_logits"""

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import surekern as sk
from helpers.arrays import Poisoned, is_poison, offset, randn
from helpers.checks import assert_close, assert_same_bits, check, reference

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.25, "frequency_penalty": 0.125}


def ids(vocabulary, *shape, device):
    return torch.randint(-1, vocabulary, shape).to(device)


def bitmask(rows, words, device):
    return torch.randint(-(2**31), 2**31, (rows, words), dtype=torch.int32).to(device)


def test_only_repetition_sees_the_prompt(device):
    logits, penalties = torch.full((3, 9), 2.0, device=device), dict.fromkeys(PENALTIES, 2.0)
    found = sk.process_logits(logits, tokens=[7, 7], prompt_lens=[2, 1, 0], **penalties)
    assert found[:, 7].tolist() == [1, -3, -5]
    assert (found[:, :7] == 2).all()


def test_the_order_is_bias_then_repetition_then_the_others_then_the_mask(device):
    logits = torch.tensor([1.0, 1.0, 1.0, 1.0], device=device)
    options = {"bias_ids": [0, 1, 3, 2], "bias_values": [-4.0, 3.0, torch.inf, 1.0], "tokens": [0, 1, 3]}
    allowed = torch.tensor([0b0111], dtype=torch.int32, device=device)
    found = sk.process_logits(logits, **options, repetition_penalty=2, presence_penalty=1, allowed=allowed)
    assert found.tolist() == [-7, 1, 2, -torch.inf]


@pytest.mark.sanitize
@pytest.mark.parametrize("apart", [1, 40, 300])
def test_repeated_bias_ids_add_up_in_order(apart, device):
    bias_ids, bias_values = torch.full((4 * apart,), -1), torch.zeros(4 * apart)
    bias_ids[::apart], bias_values[::apart] = 5, torch.tensor([1, 2.0**25, -(2.0**25), 3])
    found = sk.process_logits(
        torch.zeros(9, device=device), bias_ids=bias_ids.to(device), bias_values=bias_values.to(device)
    )
    assert found.tolist() == [0] * 5 + [3] + [0] * 3


@pytest.mark.parametrize("penalty", [0.7, 1.1, 1.3])
def test_the_repetition_penalty_is_transformers(penalty, device):
    logits, tokens = randn(5, 49152, device="cpu", scale=4), torch.randint(49152, (5, 3000))
    expected = RepetitionPenaltyLogitsProcessor(penalty)(tokens, logits.clone())
    found = sk.process_logits(logits.to(device), tokens=tokens.to(device), repetition_penalty=penalty)
    assert_same_bits(found.cpu(), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    ("rows", "vocabulary", "history"),
    [(3, 50257, 700), (2, 151936, 4096), (2, 5000, 40000), (2, 7, 50), (1, 31, 0)],
)
def test_new_and_in_place(rows, vocabulary, history, has_mask, device, dtype):
    logits = offset(randn(rows, vocabulary, device=device, dtype=dtype, scale=4))
    options = PENALTIES | {
        "tokens": ids(vocabulary, rows, history, device=device),
        "prompt_lens": history // 3,
    }
    options |= {
        "bias_ids": ids(vocabulary, rows, 300, device=device),
        "bias_values": (8 * randn(rows, 300, device=device)).round() / 8,
    }
    options |= {"allowed": bitmask(rows, -(-vocabulary // 32), device)} if has_mask else {}
    expected = check("process_logits", logits, **options).to(dtype)
    assert_same_bits(sk.process_logits(logits, **options, out=Poisoned(logits).array), expected)
    assert_same_bits(sk.process_logits(logits.clone(), **options).to(dtype), expected)  # aligned
    assert sk.process_logits(logits, **options, out=logits) is logits
    assert_same_bits(logits, expected)


@pytest.mark.parametrize("has_mask", [False, True])
def test_many_rows_whose_every_token_is_mentioned(has_mask, device):
    """Slices are then at their longest, and take many windows."""
    rows, vocabulary = 1100 if device == "cuda" else 3, 131072
    logits, tokens = (
        randn(vocabulary, device=device, dtype=torch.bfloat16),
        torch.randperm(vocabulary + 999).to(device) % vocabulary,
    )
    options = PENALTIES | {"tokens": tokens} | ({"allowed": bitmask(1, 4096, device)} if has_mask else {})
    expected, all_rows = check("process_logits", logits, **options).bfloat16(), logits.repeat(rows, 1)
    assert_same_bits(sk.process_logits(all_rows, **options, out=all_rows), expected.expand(rows, -1))


def test_a_token_may_be_generated_more_than_65535_times(device):
    tokens = torch.full((70000,), 2, device=device)
    assert sk.process_logits(torch.zeros(3, device=device), tokens=tokens, frequency_penalty=1).tolist() == [
        0,
        0,
        -70000,
    ]


def test_the_positions_of_drafts_may_share_a_history(device):
    logits, tokens = randn(3, 4, 500, device=device), ids(500, 3, 1, 30, device=device)
    lens = torch.tensor([[9], [20], [26]], device=device) + torch.arange(4, device=device)
    check("process_logits", logits, tokens=tokens.expand(-1, 4, -1), token_lens=lens, **PENALTIES)


def test_no_id_past_the_mask_is_drawn(device):
    logits = torch.zeros(64, 151936, device=device, dtype=torch.bfloat16)
    logits[:, 151669:] = 50
    allowed = torch.full((64, 4740), -1, dtype=torch.int32, device=device)
    allowed[:, -1] = (1 << 151669 % 32) - 1
    processed = sk.process_logits(logits, allowed=allowed)
    assert (processed[:, :151669] == 0).all()
    assert (processed[:, 151669:] == -torch.inf).all()
    assert 0 <= sk.sample(processed, seed=1).max() < 151669


def test_a_bitmask_of_xgrammar(device):
    xgrammar = pytest.importorskip("xgrammar", reason="xgrammar is not installed")
    vocabulary = [*(chr(code) for code in range(32, 127)), "true", "false", '{"', '":', "12", "</s>"]
    tokenizer = xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[len(vocabulary) - 1])
    matcher = xgrammar.GrammarMatcher(
        xgrammar.GrammarCompiler(tokenizer).compile_regex(r'\{"[a-c]{2}":(true|false)\}')
    )
    allowed, text = xgrammar.allocate_token_bitmask(1, len(vocabulary)), ""
    for step in range(99):
        logits = randn(1, len(vocabulary), device="cpu")
        matcher.fill_next_token_bitmask(allowed)
        found = sk.process_logits(logits.to(device), allowed=allowed.to(device))
        xgrammar.apply_token_bitmask_inplace(logits, allowed)
        assert_same_bits(found.cpu(), logits)
        token = int(sk.sample(found, seed=3, step=step))
        assert matcher.accept_token(token)
        if matcher.is_terminated():
            break
        text += vocabulary[token]
    assert text[:2] + text[4:] in ('{"":true}', '{"":false}')


BAD_VALUES = [
    (
        "tokens",
        [[1, 2], [3, 9000], [4, 5]],
        r"tokens\[1, 1\] is 9000, but must be under the vocabulary's size",
    ),
    ("bias_ids", [[1], [2**33], [2]], r"bias_ids\[1\] is 8589934592, but must be under"),
    ("token_lens", [2, 3, 0], r"token_lens\[1\] is 3, but must be from 0 to 2"),
    ("prompt_lens", [2, -1, 0], r"prompt_lens\[1\] is -1, but must be from 0 to 2"),
    ("repetition_penalty", [1.0, 0.0, 2.0], r"repetition_penalty\[1\] is 0, but must be finite and over 0"),
    ("presence_penalty", [1.0, np.inf, 2.0], r"presence_penalty\[1\] is inf, but must be finite"),
    ("frequency_penalty", [1.0, np.nan, 2.0], r"frequency_penalty\[1\] is nan, but must be finite"),
]


@pytest.mark.parametrize(("name", "values", "message"), BAD_VALUES, ids=[name for name, *_ in BAD_VALUES])
def test_a_value_out_of_range(name, values, message, device):
    logits = randn(3, 9000, device=device)
    options = PENALTIES | {"tokens": [[1, 2]] * 3, "bias_ids": [[3]] * 3, "bias_values": [[1.0]] * 3}
    out = Poisoned(logits).array
    with pytest.raises(ValueError, match=f"^process_logits: {message}"):
        sk.process_logits(logits, **options | {name: values}, out=out)
    assert is_poison(out)
    if device == "cuda":
        expected = reference("process_logits", logits, **options | {name: [values[0], values[0], values[2]]})
        for out in (None, logits):
            found = sk.process_logits(
                logits, **options | {name: torch.tensor(values, device=device)}, out=out
            )
            assert is_poison(found[1])
            assert_close(found[::2], expected[::2])


def test_what_lies_past_a_history_is_not_read(device):
    logits, tokens = randn(2, 9, device=device), torch.tensor([[1, 2**40], [2, 3]], device=device)
    check("process_logits", logits, tokens=tokens, token_lens=[1, 2], **PENALTIES)
    with pytest.raises(ValueError, match=r"^process_logits: token_lens is given, but there are no tokens"):
        sk.process_logits(logits, token_lens=[0, 0])
