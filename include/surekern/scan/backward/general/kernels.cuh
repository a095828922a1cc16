// The general kernels. The first walks each tile's sequences in both directions, and keeps what it has where
// spans meet. The second takes all spans at once, and finds their gradients.
#pragma once

#include "surekern/scan/backward/general/tile.cuh"

namespace surekern::detail::scan {

inline constexpr int kWalkedTokens = 32, kHeldTokens = 8;

template <Rule kRule, int kSize>
__global__ void __launch_bounds__(kGeneralThreads, 4)
    general_walks_kernel(const __grid_constant__ GradientParams params) {
  const GradientProblem& problem = params.problem;
  const unsigned tiles = general_tiles(problem, kSize), block = blockIdx.x / 2,
                 number = block / tiles / problem.groups;
  wait_for_earlier_kernels();
  const ScanSequence of = problem.sequence(number);
  if (of.is_blank) return;
  const ChannelTile<kRule, kSize, kWalkedTokens> tile(problem, block / tiles % problem.groups, block % tiles,
                                                      aligned_shared<Staged<kSize, kWalkedTokens>>());
  if (blockIdx.x % 2 == 0) {
    Entries state = tile.load_state(problem.state, of.row, of.reads_state);
#pragma unroll 1
    for (int64_t first = 0; first < ((of.length - 1) & -kGeneralSpan);) {
      tile.stage(of.index, of.first + first, kWalkedTokens, false, true);
#pragma unroll 4
      for (int token = 0; token < kWalkedTokens; ++token) tile.advance(state, token);
      first += kWalkedTokens;
      if (first % kGeneralSpan == 0 && tile.is_live)
        tile.store_row(tile.kept(params.states, of.index, of.first + first), state);
    }
    return;
  }
  Entries change = tile.load_state(problem.state_out, of.row_out, true);
#pragma unroll 1
  for (int64_t first = (of.length - 1) & -kWalkedTokens; first >= (params.shares.entering ? 0 : kGeneralSpan);
       first -= kWalkedTokens) {
    const int count = int(lesser<int64_t>(of.length - first, kWalkedTokens));
    tile.stage(of.index, of.first + first, count, true, kRule == Rule::delta);
#pragma unroll 2
    for (int token = count - 1; token >= 0; --token) {
      const StagedScalars own = tile.scalars(token);
      const Entries key = kRule == Rule::delta ? tile.k(token) : Entries{};
      tile.add_output(change, own, tile.q(token));
      tile.pass_back(change, own, key, kRule == Rule::delta ? tile.dot(change, key) : 0);
    }
    if (first % kGeneralSpan == 0 && first > 0 && tile.is_live)
      tile.store_row(tile.kept(params.changes, of.index, of.first + first), change);
  }
  tile.store_state(params.shares.entering, number, change);
}

template <int kSize>
struct GeneralSpanShared {
  static constexpr int kChannels = kGeneralThreads * kGeneralEntries / kSize;

  /// The states before each run of tokens; and a token's shares of q and k, in two buffers.
  alignas(16) float states[kGeneralSpan / kHeldTokens][kChannels][kSize], key_shares[2][kChannels][2][kSize];
  Staged<kSize, kHeldTokens> staged;
  Span span;
};

/// One tile in one span. Its states within a run of tokens are found again, and held in registers.
template <Rule kRule, int kSize>
class GeneralSpan {
 public:
  SUREKERN_DEVICE GeneralSpan(const GradientParams& params, GeneralSpanShared<kSize>& shared, int group,
                              int tile)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        span_(shared.span),
        tile_(params.problem, group, tile, shared.staged),
        group_(group),
        skip_(problem_.D ? problem_.D.real(tile_.head, tile_.column) : 0) {}

  /// Its shares of q and k start that part, or are added to it.
  SUREKERN_DEVICE void run(int64_t number, int part, bool starts_part) {
    Entries state = span_.is_first ? tile_.load_state(problem_.state, span_.row, span_.reads_state)
                                   : kept(params_.states, 0);
    change_ = span_.is_last ? tile_.load_state(problem_.state_out, span_.row_out, true)
                            : kept(params_.changes, span_.tokens);
    int first = 0;
#pragma unroll 1
    for (; first + kHeldTokens < span_.tokens; first += kHeldTokens) {
      tile_.stage(span_.index, span_.first + first, kHeldTokens, false, true);
      tile_.store_row(state_before(first), state);
#pragma unroll 2
      for (int token = 0; token < kHeldTokens; ++token) tile_.advance(state, token);
    }
#pragma unroll 1
    for (; first >= 0; first -= kHeldTokens) {
      const int count = lesser(span_.tokens - first, kHeldTokens);
      tile_.stage(span_.index, span_.first + first, count, true, true);
      walk_back(state, first, count);
      store_key_shares(first, count, part, starts_part);
      if (first > 0) state = tile_.load_row(state_before(first - kHeldTokens));
    }
    if (kRule == Rule::delta || !tile_.is_live) return;
    const Shares& shares = params_.shares;
    if (kRule == Rule::by_entry) tile_.store_state(shares.A.shares, number, rate_sums_);
    if (tile_.lane > 0) return;
    if (kRule == Rule::selective)
      *shares.A.shares.template at<float>(number, tile_.head, tile_.column) = rate_sums_.of[0];
    *shares.D.shares.template at<float>(number, tile_.head, tile_.column) = skip_sum_;
    *shares.bias.shares.template at<float>(number, tile_.head, tile_.column) = bias_sum_;
  }

 private:
  using Tile = ChannelTile<kRule, kSize, kHeldTokens>;

  SUREKERN_DEVICE Entries kept(const Boundaries& boundaries, int token) const {
    return tile_.is_live ? tile_.load_row(tile_.kept(boundaries, span_.index, span_.first + token))
                         : Entries{};
  }
  SUREKERN_DEVICE float* state_before(int token) const {
    return shared_.states[token / kHeldTokens][tile_.slot];
  }

  SUREKERN_DEVICE void walk_back(Entries state, int first, int count) {
    Entries states[kHeldTokens + 1];
    float errors[kHeldTokens];
    states[0] = state;
#pragma unroll
    for (int token = 0; token < kHeldTokens; ++token) {
      if (token < count) errors[token] = tile_.advance(state, token);
      states[token + 1] = state;
    }
#pragma unroll
    for (int token = kHeldTokens - 1; token >= 0; --token) {
      if (token < count) step_back(token, states[token], states[token + 1], errors[token]);
    }
    __syncthreads();
    store_channels(first, count);
  }

  /// Leaves the sums for q and k in their place, and those of each channel in its scalars.
  SUREKERN_DEVICE void step_back(int token, const Entries& old_state, const Entries& new_state, float error) {
    const StagedScalars own = tile_.scalars(token);
    const float value = kRule == Rule::delta ? error : own.value;
    const Entries query = tile_.q(token), key = tile_.k(token);
    tile_.add_output(change_, own, query);
    const float du = tile_.dot(change_, key),
                y = kRule != Rule::delta && problem_.gate ? tile_.dot(new_state, query) : 0;
    Entries dq, dk, terms;
#pragma unroll
    for (int i = 0; i < kGeneralEntries; ++i) {
      dq.of[i] = own.change * new_state.of[i];
      dk.of[i] = own.step * value * change_.of[i];
      if constexpr (kRule == Rule::delta)
        dk.of[i] = fmaf(-own.step * du, own.decay.template times<GpuMath>(old_state.of[i]), dk.of[i]);
    }
    auto& shares = shared_.key_shares[token % 2];
    tile_.store_row(shares[tile_.slot][0], dq);
    tile_.store_row(shares[tile_.slot][1], dk);
    tile_.pass_back(change_, own, key, du);
#pragma unroll
    for (int i = 0; kRule == Rule::by_entry && i < kGeneralEntries; ++i) {
      terms.of[i] = change_.of[i] * old_state.of[i];
      rate_sums_.of[i] = fmaf(terms.of[i], own.step, rate_sums_.of[i]);
    }
    float through_decay =
        kRule == Rule::by_entry ? tile_.dot(terms, tile_.rates) : tile_.dot(change_, old_state);
    Found found{own.step * du, through_decay, value * du};
    if constexpr (kRule != Rule::delta) {
      if constexpr (kRule == Rule::selective) {
        rate_sums_.of[0] = fmaf(through_decay, own.step, rate_sums_.of[0]);
        through_decay *= tile_.rates.of[0];
      }
      found = {fmaf(skip_, own.change, found.value), fmaf(value, du, through_decay) * own.slope,
               fmaf(skip_, value, y) * own.to_gate};
      skip_sum_ = fmaf(own.change, value, skip_sum_);
      bias_sum_ += found.step;
    }
    __syncthreads();  // the shares are written, and this token's inputs have been read
    if (tile_.lane == 0) reinterpret_cast<Found&>(tile_.scalars(token)) = found;
    if (threadIdx.x >= kSize / 2) return;
    float4 sum{};
#pragma unroll 8
    for (int slot = 0; slot < Tile::kChannels; ++slot) {
      const float4 more = reinterpret_cast<const float4*>(shares[slot])[threadIdx.x];
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    reinterpret_cast<float4*>(shared_.staged.keys[token])[threadIdx.x] = sum;
  }

  SUREKERN_DEVICE void store_channels(int first, int count) const {
#pragma unroll 1
    for (int token = tile_.lane; token < count && tile_.is_live; token += Tile::kLanes) {
      const Found found = reinterpret_cast<const Found&>(tile_.scalars(token));
      const auto store = [&](const Strided<4>& array, float value) {
        if (array) array.set_real(value, span_.index, span_.first + first + token, tile_.head, tile_.column);
      };
      store(problem_.out, found.value);
      store(params_.shares.steps, found.step);
      store(kRule == Rule::delta ? params_.shares.betas : problem_.grad_gate, found.extra);
    }
  }

  /// Each cell has the same thread in every tile.
  SUREKERN_DEVICE void store_key_shares(int first, int count, int part, bool starts_part) const {
    const int size = problem_.state_size;
    float* const shares =
        params_.shares.keys_at(problem_, span_.index * problem_.length + span_.first + first, group_, part);
    const int64_t stride = params_.shares.keys_at(problem_, 1, 0, 0) - params_.shares.keys;
    constexpr int kEach = ceil_div(2 * kSize, kGeneralThreads);
    const auto for_each_cell = [&](auto body) {
#pragma unroll
      for (int own = 0; own < kEach; ++own) {
        const int cell = own * kGeneralThreads + threadIdx.x, side = cell / kSize, entry = cell % kSize;
        float* share = shares + side * size + entry;
#pragma unroll
        for (int token = 0; token < kHeldTokens; ++token, share += stride) {
          if (side < 2 && entry < size && token < count)
            body(*share, shared_.staged.keys[token][side][entry], own * kHeldTokens + token);
        }
      }
    };
    float sums[kEach * kHeldTokens] = {};
    if (!starts_part) for_each_cell([&](float share, float, int i) { sums[i] = share; });
    for_each_cell([&](float& share, float found, int i) { share = sums[i] + found; });
  }

  /// The gradients of v, of `step`, and of the gate or beta.
  struct Found {
    float value, step, extra;
  };

  const GradientParams& params_;
  const GradientProblem& problem_;
  GeneralSpanShared<kSize>& shared_;
  const Span& span_;
  const Tile tile_;
  const int group_;
  const float skip_;
  Entries change_, rate_sums_{};
  float skip_sum_ = 0, bias_sum_ = 0;
};

template <Rule kRule, int kSize>
__global__ void __launch_bounds__(kGeneralThreads, kRule == Rule::by_entry ? 2 : 3)
    general_spans_kernel(const __grid_constant__ GradientParams params) {
  auto& shared = aligned_shared<GeneralSpanShared<kSize>>();
  const GradientProblem& problem = params.problem;
  const unsigned parts = params.shares.key_parts, part = blockIdx.x % parts,
                 number = blockIdx.x / parts / problem.groups;
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.span.find(problem, number, kGeneralSpan))) return;
  const auto start = [&](int of) {
    return int(divide(int64_t{general_tiles(problem, kSize)} * of, parts).quotient);
  };
  const int first = start(part), end = start(part + 1);
#pragma unroll 1
  for (int tile = first; tile < end; ++tile)
    GeneralSpan<kRule, kSize>(params, shared, blockIdx.x / parts % problem.groups, tile)
        .run(number, part, tile == first);
}

template <Rule kRule>
Status launch_general_gradients(const GradientParams& params, Cuda cuda) {
  const GradientProblem& problem = params.problem;
  return dispatch_general_size(problem.state_size, [&](auto size) -> Status {
    constexpr int kSize = decltype(size)::value;
    SUREKERN_TRY(launch<general_walks_kernel<kRule, kSize>>(
        {2 * problem.sequences * problem.groups * general_tiles(problem, kSize), kGeneralThreads,
         aligned_shared_bytes<Staged<kSize, kWalkedTokens>>()},
        cuda, params));
    return launch<general_spans_kernel<kRule, kSize>>(
        {params.spans * problem.groups * params.shares.key_parts, kGeneralThreads,
         aligned_shared_bytes<GeneralSpanShared<kSize>>()},
        cuda, params);
  });
}

}  // namespace surekern::detail::scan
