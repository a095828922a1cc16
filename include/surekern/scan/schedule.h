// How a GPU divides a scan's sequences into items, and the scratch memory that this takes.
//
// An item is a whole sequence, or a part of one that is too long to fill the GPU by itself. Then there are
// three steps. Each part first finds its transition: the state that it makes from zeros, and what it does to
// a state that it is given. A join turns those into the state before each part. Last, the parts run as whole
// sequences do.
#pragma once

#include "surekern/core/device.h"
#include "surekern/scan/problem.h"

namespace surekern::detail::scan {

/// The tokens that the tensor cores take at once. Parts are multiples of it.
inline constexpr int kChunkTokens = 32;
/// The channels of one warp on the tensor cores.
inline constexpr int kSliceChannels = 16;

/// The scratch is sized for these, because it must not depend on the device.
inline constexpr int64_t kMostChannelsAtOnce = 160 * 256, kShortestPart = 256;
inline constexpr int kFewestParts = 3;

struct Item {
  /// Negative if there is no such item. The parts of a sequence are neighbours, and all parts come first.
  int sequence;
  int part, parts;
};

/// Of a head, while it finds a transition. The selective scan's is a decay. The delta rule's is a matrix,
/// which is the state of further channels that have no values, and start as the identity.
SUREKERN_HOST_DEVICE int first_transition_column(const ScanProblem& problem) {
  return round_up(problem.head_size, kSliceChannels);
}
SUREKERN_HOST_DEVICE int transition_columns(const ScanProblem& problem) {
  return problem.rule == Rule::delta ? first_transition_column(problem) + problem.state_size
                                     : problem.head_size;
}

/// With parts of this length, all the tokens keep `channels_at_once` busy.
inline int64_t part_length_to_fill(const ScanProblem& problem, int64_t channels_at_once) {
  const double work =
      double(problem.batch) * double(problem.length) * problem.heads * transition_columns(problem);
  return greater(int64_t(lesser(work / double(channels_at_once), 0x1p56)) + 1, kShortestPart);
}

/// The delta rule's matrix takes at most this many floats of scratch for each token of its part.
inline constexpr int kMostMatrixEntriesAToken = 8;

inline int64_t part_length_within_memory(const ScanProblem& problem, int64_t channels_at_once) {
  const int entries = (transition_columns(problem) - problem.head_size) * problem.state_size;
  return greater<int64_t>(part_length_to_fill(problem, channels_at_once),
                          ceil_div(entries, kMostMatrixEntriesAToken));
}

/// The list of items, for packed sequences; then for each part its state, and each head's sum of steps.
struct ScratchLayout {
  int64_t most_parts = 0;
  int64_t state_strides[4];
  size_t states_offset, sums_offset, bytes;

  explicit ScratchLayout(const ScanProblem& problem) {
    const int64_t parts = problem.length / part_length_within_memory(problem, kMostChannelsAtOnce);
    if (!problem.is_invariant && problem.heads > 0 && parts >= kFewestParts)
      most_parts = problem.batch * parts;
    state_strides[3] = 1;
    state_strides[2] = problem.state_size;
    state_strides[1] = state_strides[2] * transition_columns(problem);
    state_strides[0] = state_strides[1] * problem.heads;
    const size_t items = problem.packing ? size_t(most_parts + problem.sequence_count()) : 0;
    states_offset = round_up<size_t>(sizeof(Item) * items, 16);
    sums_offset = states_offset + sizeof(float) * size_t(most_parts * state_strides[0]);
    bytes = sums_offset + sizeof(float) * size_t(most_parts * problem.heads);
  }
};

struct Schedule {
  /// From `shortest_split` tokens on, a sequence has a part for each `part_length` that it holds.
  int64_t part_length, shortest_split;
  /// At most, for packed sequences.
  int64_t parts, items;
  /// Of each sequence of a padded batch.
  int parts_each;
  /// Parts begin at multiples of this many tokens.
  int granule = kChunkTokens;
  Item* list;
  /// (part, head, column, entry) and (part, head)
  Strided<4> part_states;
  float* step_sums;

  Schedule(const ScanProblem& problem, int64_t channels_at_once, int fewest_parts, void* scratch) {
    const ScratchLayout layout(problem);
    channels_at_once = lesser(channels_at_once, kMostChannelsAtOnce);
    part_length = part_length_within_memory(problem, channels_at_once);
    shortest_split =
        greater(fewest_parts * part_length_to_fill(problem, channels_at_once), kFewestParts * part_length);
    if (layout.most_parts == 0) shortest_split = INT64_MAX;
    parts_each = parts_of(problem.length);
    parts = parts_each > 1 ? problem.batch * parts_each : 0;
    items = problem.packing ? parts + problem.sequence_count() : problem.batch * parts_each;
    char* const memory = static_cast<char*>(scratch);
    list = problem.packing ? reinterpret_cast<Item*>(memory) : nullptr;
    part_states.data = parts ? memory + layout.states_offset : nullptr;
    for (int axis = 0; axis < 4; ++axis) part_states.strides[axis] = layout.state_strides[axis];
    step_sums = parts ? reinterpret_cast<float*>(memory + layout.sums_offset) : nullptr;
  }

  SUREKERN_HOST_DEVICE int parts_of(int64_t length) const {
    return length >= shortest_split ? int(divide(length, part_length).quotient) : 1;
  }

  SUREKERN_HOST_DEVICE Item item(int64_t number) const {
    if (list) return list[number];
    if (parts_each == 1) return {int(number), 0, 1};
    return {int(number) / parts_each, int(number) % parts_each, parts_each};
  }
};

}  // namespace surekern::detail::scan
