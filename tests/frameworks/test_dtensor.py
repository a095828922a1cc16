"""Calls with DTensors give what the whole arrays give, and stay split where a function mixes nothing."""

import pytest
from torch.distributed.tensor import Partial, Replicate, Shard

from helpers import shardable_cases, sharded_calls
from helpers.both_passes import every_function
from helpers.cases import CASES

# For each function's rows in the table of cases: the axes of the first argument, or of the updated ones.
SPLIT_AXES = {
    "rms_norm": [[0, 1]] * 2,
    "layer_norm": [[0, 1]] * 2,
    "add_rms_norm": [[0, 1]] * 2,
    "add_layer_norm": [[0, 1]] * 2,
    "gated_rms_norm": [[0, 1]],  # five groups
    "gated_activation": [[0, 1, 2]] * 2,
    "rope": [[0, 1], [0]],  # five query heads
    "attention": [[0, 2], [0, 2], [0]],  # the last has dropout, with a seed a sequence
    "varlen_attention": [[]],  # dropout
    "paged_attention": [[0, 2], [1], [0, 2]],
    "append_kv": [[2]] * 2,
    "merge_attention": [[0, 1]],
    # These have slots, but for Mamba-1.
    "causal_conv1d": [[1], [1]],
    "causal_conv1d_update": [[1]],
    "selective_scan": [[1], [0, 2]],
    "selective_state_update": [[1]],
    "gated_delta_rule": [[1]],
    "gated_delta_update": [[1]],
    "sample": [[0], []],  # the last has one seed
    "filtered_probs": [[0]] * 2,
    "process_logits": [[0]],
    "top_logprobs": [[0, 1]],
    "token_logprobs": [[0, 1]],
    "verify_draft": [[0]],
}


@every_function
def test_each_axis_is_split_or_gathered(on_ranks, name):
    numbers = [number for number, case in enumerate(CASES) if case.name == name]
    found = [on_ranks(2, sharded_calls.axes_that_stay_split, name, number) for number in numbers]
    assert found == [[axes] * 2 for axes in SPLIT_AXES[name]]


@pytest.mark.parametrize(
    ("name", "build", "axes"),
    [
        ("causal_conv1d", "conv", [0, 1]),
        ("causal_conv1d_update", "conv_update", [0, 1]),
        ("selective_scan", "selective", [0, 2]),
        ("selective_state_update", "selective_update", [0, 1]),
        ("gated_delta_rule", "delta", [0, 2]),
        ("gated_delta_rule", "delta_with_three_key_heads", [0]),
        ("gated_delta_update", "delta_update", [0, 1]),
        ("gated_rms_norm", "gated_norm", [0, 1]),
        ("rope", "rope_with_one_key_head", [0, 1, 2]),
        ("attention", "attention_with_terms_a_head", [0, 2]),
        ("attention", "attention_with_one_seed", []),
        ("varlen_attention", "packed_attention", [1]),
        ("filtered_probs", "flat_settings", [0]),
        ("process_logits", "one_history_for_all", [0]),
        ("sample", "greedy", [0]),
    ],
)
def test_options_decide_which_axes_are_split(on_ranks, name, build, axes):
    assert (
        on_ranks(2, sharded_calls.axes_that_stay_split, name, getattr(shardable_cases, build)) == [axes] * 2
    )


@every_function
def test_any_placements_on_a_mesh_of_two_axes_are_right(on_ranks, name):
    splits = on_ranks(4, sharded_calls.under_random_placements, name, range(2))
    assert splits == splits[:1] * 4


def test_rows_and_heads_need_no_communication_and_shared_inputs_get_partial_gradients(on_ranks, device):
    expected = [[Shard(1), Partial()], [Shard(2), Partial(), Shard(0)]]
    assert on_ranks(2, sharded_calls.without_communication, device) == [expected] * 2


def test_no_group_of_heads_is_cut(on_ranks):
    both, first, neither = (Shard(2), Shard(2)), (Shard(2), Replicate()), (Replicate(), Replicate())
    expected = {(8, 4): both, (8, 2): first, (8, 1): both, (6, 3): neither, (6, 6): first}
    assert on_ranks(4, sharded_calls.grouped_heads) == [expected] * 4


@pytest.mark.parametrize("generators_agree", [False, True])
def test_without_a_seed_replicas_draw_alike_and_shards_differently(on_ranks, generators_agree):
    for left, right, left_replica, right_replica in zip(
        *on_ranks(4, sharded_calls.fresh_seeds, generators_agree), strict=True
    ):
        assert left == left_replica != right == right_replica


def test_results_may_be_written_in_place(on_ranks):
    assert on_ranks(2, sharded_calls.writing_in_place) == [(5, 8)] * 2


def test_lengths_and_tables_may_be_plain(on_ranks):
    assert on_ranks(2, sharded_calls.plain_companions) == [True] * 2


def test_a_mistake_raises_on_every_rank(on_ranks):
    expected = [
        "rms_norm: weight is a plain tensor",
        "rms_norm: x is a plain tensor",
        "rms_norm: out is a plain tensor",
        "rms_norm: weight is on another device mesh than x",
        "rms_norm: out has",
        "rms_norm: out has",
        "sample: top_p[3] is 7",
        "sample: top_p has shape (2,)",
        "Sampler.sample: a sampler changes its own state",
    ]
    assert on_ranks(2, sharded_calls.refusals) == [expected] * 2


def test_calls_compile_whole(on_ranks):
    assert on_ranks(2, sharded_calls.compiled) == [[Shard(1), Shard(0)]] * 2
