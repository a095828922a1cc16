// The gradients that are sums over several owners. Each owner leaves its share in scratch memory, and a last
// step adds the shares in a fixed order.
#pragma once

#include "surekern/core/part_sums.h"
#include "surekern/scan/backward/problem.h"

namespace surekern::detail::scan {

/// Hands out scratch memory. Without any, it only counts.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<char*>(memory)) {}

  /// Null if there are none.
  template <class T>
  T* take(int64_t count) {
    const size_t start = bytes_;
    bytes_ += round_up<size_t>(size_t(count) * sizeof(T), 256);
    return memory_ && count > 0 ? reinterpret_cast<T*>(memory_ + start) : nullptr;
  }

  template <int kRank, class T = float>
  Strided<kRank> take_array(const Dims& shape) {
    return Strided<kRank>(AnyOutput{take<T>(count_of(shape)), shape});
  }

  size_t bytes() const { return bytes_; }

 private:
  char* memory_;
  size_t bytes_ = 0;
};

/// Of A, D or dt_bias.
struct ParameterShares {
  /// The axis that the parameter has besides the heads.
  enum class Kept { none, columns, entries };

  /// (owner, head, column, entry)
  Strided<4> shares;
  PartSums sums;

  ParameterShares() = default;

  ParameterShares(Arena& arena, const Dims& shape, Kept kept, const Strided<2>& total) {
    const int64_t owners = shape[0], heads = shape[1], columns = shape[2], entries = shape[3];
    const int64_t row = kept == Kept::columns ? columns : kept == Kept::entries ? entries : 1;
    sums = {arena.take<float>(count_of(shape)),
            owners * columns * entries / row,
            heads * row,
            1,
            {},
            row,
            total.strides[0]};
    sums.totals[0].data = total.data;
    sums.totals[0].dtype = total.dtype;
    sums.totals[0].strides[0] = total.strides[1];
    shares.data = sums.data;
    shares.strides[0] = heads * columns * entries;
    shares.strides[1] = row;
    shares.strides[2] = kept == Kept::columns ? 1 : heads * entries;
    shares.strides[3] = kept == Kept::entries ? 1 : sums.columns;
  }
};

/// How a kernel divides the sums.
struct ShareCounts {
  /// Of the parameters' sums over tokens.
  int64_t owners;
  /// Of the sums over a group's channels. 0 if the kernel writes the gradients of q and k itself.
  int key_parts;
  /// Each channel leaves its own share of whatever belongs to its head.
  bool by_channel;
  /// Each entry leaves its own share of A, even if they have one decay.
  bool by_entry;
  /// The room for a share of q or k, if that is more than its entries.
  int least_key_entries = 0;
};

struct Shares {
  /// They start as zeros, and lie together at the start of the scratch.
  ParameterShares A, D, bias;
  size_t parameter_bytes;
  /// (token, group, part, q or k, entry). Under `l2_norm`, these are for the normalised q and k.
  float* keys;
  int key_parts, key_entries;
  /// (batch, token, head, column), of `step` and `beta`.
  Strided<4> steps, betas;
  /// (sequence, head, column, entry): the gradient of the state that a sequence starts from.
  Strided<4> entering;

  Shares() = default;

  /// Also places the problem's readers.
  Shares(Arena& arena, GradientProblem& problem, ShareCounts counts)
      : key_parts(counts.key_parts), key_entries(greater(problem.state_size, counts.least_key_entries)) {
    using Kept = ParameterShares::Kept;
    const int64_t heads = problem.heads, size = problem.head_size, entries = problem.state_size;
    const int64_t owners = counts.owners, columns = counts.by_channel ? size : 1;
    if (problem.rule != Rule::delta) {
      const bool is_by_entry = problem.rule == Rule::by_entry, is_by_column = problem.given.column_skips;
      A = {arena,
           {owners, heads, columns, is_by_entry || counts.by_entry ? entries : 1},
           is_by_entry ? Kept::entries : Kept::none,
           problem.grad_A};
      D = {arena,
           {owners, heads, is_by_column ? size : columns, 1},
           is_by_column ? Kept::columns : Kept::none,
           problem.grad_D};
      bias = {arena, {owners, heads, columns, 1}, Kept::none, problem.grad_bias};
    }
    parameter_bytes = arena.bytes();
    keys = arena.take<float>(problem.tokens() * problem.groups * key_parts * 2 * key_entries);
    const Dims by_channel{problem.batch, problem.length, heads, size};
    if (counts.by_channel) steps = arena.take_array<4>(by_channel);
    if (counts.by_channel && problem.rule == Rule::delta) betas = arena.take_array<4>(by_channel);
    entering = problem.gathers_states() ? arena.take_array<4>({problem.sequences, heads, size, entries})
                                        : problem.grad_state;
    if (!problem.gathers_states() || !problem.given.slots) return;
    if (char* const memory =
            arena.take<char>(int64_t(StateReaders::bytes(problem.slots.rows, problem.sequences))))
      problem.readers = {memory, problem.slots.rows};
  }

  /// `token` counts through the whole batch.
  SUREKERN_HOST_DEVICE float* keys_at(const GradientProblem& problem, int64_t token, int group,
                                      int part) const {
    return keys + ((token * problem.groups + group) * key_parts + part) * 2 * key_entries;
  }
};

}  // namespace surekern::detail::scan
