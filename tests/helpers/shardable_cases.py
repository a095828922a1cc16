"""Calls that split along other axes than those in cases.py, and are built in the same way."""


def conv(values, array):
    options = {"state": values(3, 5, 4), "has_state": array([True, False, True]), "rewind": array([1, 0, 0])}
    return (values(3, 5, 7), values(5, 1, 4), values(5)), options | {"return_state": True}


def conv_update(values, array):
    return (values(4, 6), values(4, 6, 3), values(6, 4)), {"return_state": True}


def selective(values, array):
    keys = values(2, 5, 2, 4), values(2, 5, 2, 4)
    arrays = values(2, 5, 4, 3), values(2, 5, 4).abs(), -values(4).abs(), *keys, values(4)
    return arrays, {"resets": values(2, 5) > 0.5, "state": values(2, 4, 3, 4), "return_state": True}


def selective_update(values, array):
    arrays = values(2, 4, 3), values(2, 4, 3, 4), values(2, 4).abs(), -values(4, 4).abs()
    return (*arrays, values(2, 1, 4), values(2, 1, 4)), {"return_state": True}


def _delta(values, tokens, key_heads):
    keys = values(*tokens, key_heads, 4), values(*tokens, key_heads, 4)
    return *keys, values(*tokens, 6, 2), -values(*tokens, 6).abs(), values(*tokens, 6).sigmoid()


def delta(values, array):
    return _delta(values, (2, 5), 2), {"l2_norm": True, "return_state": True}


def delta_with_three_key_heads(values, array):
    return _delta(values, (2, 5), 3), {"l2_norm": True}


def delta_update(values, array):
    return (*_delta(values, (2, 3), 2), values(2, 6, 4, 2)), {"l2_norm": True, "return_state": True}


def gated_norm(values, array):
    return (values(3, 24), values(3, 24), values(24)), {"group_size": 6}


def rope_with_one_key_head(values, array):
    options = {"cos": values(2, 1, 4), "sin": values(2, 1, 4), "q_weight": values(8), "k_weight": values(8)}
    return (values(2, 4, 2, 8), values(2, 4, 1, 8)), options


def _heads(values):
    return values(2, 5, 4, 8), values(2, 7, 2, 8), values(2, 7, 2, 8)


def attention_with_terms_a_head(values, array):
    return _heads(values), {"mask": values(4, 1, 7), "alibi_slopes": values(2, 4).abs(), "sinks": values(4)}


def attention_with_one_seed(values, array):
    return _heads(values), {"dropout": 0.5, "seed": 3, "step": array([1, 2])}


def packed_attention(values, array):
    options = {"cu_seqlens_q": array([0, 2, 6]), "alibi_slopes": values(2, 4).abs(), "sinks": values(4)}
    return (values(6, 4, 8), values(6, 2, 8), values(6, 2, 8)), options


def flat_settings(values, array):
    return (values(2, 3, 50),), {"top_k": array([1, 2, 3, 4, 5, 6]), "top_p": 0.9}


def one_history_for_all(values, array):
    return (values(4, 50),), {"tokens": array([7, 8, 9, 7]), "presence_penalty": array([1.0, 2.0, 3.0, 4.0])}


def greedy(values, array):
    return (values(4, 50),), {"temperature": 0.0, "logprobs": "filtered"}
