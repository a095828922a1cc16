// The recurrence and its reverse, a token at a time, in float32: for whatever no other kernel serves. See
// ../problem.h.
//
// A block takes a tile of one group's channels. A few lanes share a channel, and each has eight of its
// entries.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/cuda/shared.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/backward/tuning.h"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

struct Entries {
  float of[kGeneralEntries];
};

/// Of one channel and token. `step` is d or beta.
struct alignas(16) StagedScalars {
  float value, step;
  Decay<float> decay;
  /// dy; d's derivative; and what takes y to the gate's gradient.
  float change, slope, to_gate;
};

/// Of so many tokens.
template <int kSize, int kTokens>
struct Staged {
  /// q and then k, normalised.
  alignas(16) float keys[kTokens][2][kSize];
  StagedScalars scalars[kTokens][kGeneralThreads * kGeneralEntries / kSize];
};

template <Rule kRule, int kSize, int kTokens>
class ChannelTile {
 public:
  static constexpr int kLanes = kSize / kGeneralEntries, kChannels = kGeneralThreads / kLanes;

  SUREKERN_DEVICE ChannelTile(const GradientProblem& problem, int group, int tile,
                              Staged<kSize, kTokens>& staged)
      : problem_(problem), group_(group), staged_(staged) {
    const int channel = tile * kChannels + slot;
    is_live = channel < problem.group_channels();
    head = group * problem.group_heads + (is_live ? channel / problem.head_size : 0);
    column = channel % problem.head_size;
    if constexpr (kRule != Rule::delta) {
      const Entries given = load(problem.A, problem.A.offset(head));
#pragma unroll
      for (int i = 0; i < kGeneralEntries; ++i)
        rates.of[i] = finite_rate(kRule == Rule::by_entry ? given.of[i] : problem.A.real(head));
    }
  }

  /// Two quads, so that a warp's accesses are contiguous.
  SUREKERN_DEVICE int entry(int i) const { return 4 * (i / 4 * kLanes + lane) + i % 4; }

  /// The entries are the array's last axis. Zeros if it is absent.
  template <int kRank>
  SUREKERN_DEVICE Entries load(const Strided<kRank>& array, int64_t offset) const {
    Entries loaded;
#pragma unroll
    for (int i = 0; i < kGeneralEntries; i += 4) {
      float four[4];
      load_quad(place_in(array, offset, i), four);
#pragma unroll
      for (int own = 0; own < 4; ++own) loaded.of[i + own] = four[own];
    }
    return loaded;
  }
  SUREKERN_DEVICE Entries load_state(const Strided<4>& states, int64_t row, bool reads) const {
    return reads ? load(states, states.offset(row, head, column)) : Entries{};
  }
  SUREKERN_DEVICE void store_state(const Strided<4>& states, int64_t row, const Entries& state) const {
#pragma unroll
    for (int i = 0; i < kGeneralEntries; i += 4)
      Quad::store(place_in(states, states.offset(row, head, column), i),
                  {state.of[i], state.of[i + 1], state.of[i + 2], state.of[i + 3]});
  }

  /// Of `kSize` floats.
  SUREKERN_DEVICE Entries load_row(const float* row) const {
    const auto low = Pack<float, 4>::load(row + entry(0)), high = Pack<float, 4>::load(row + entry(4));
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
  }
  SUREKERN_DEVICE void store_row(float* row, const Entries& values) const {
#pragma unroll
    for (int i = 0; i < kGeneralEntries; i += 4)
      Pack<float, 4>::of([&](int own) { return values.of[i + own]; }).store_shared(row + entry(i));
  }
  SUREKERN_DEVICE float* kept(const Boundaries& boundaries, int64_t index, int64_t token) const {
    return reinterpret_cast<float*>(boundaries.inside(index, token, head)) + column * kSize;
  }

  SUREKERN_DEVICE Entries q(int token) const { return load_row(staged_.keys[token][0]); }
  SUREKERN_DEVICE Entries k(int token) const { return load_row(staged_.keys[token][1]); }
  SUREKERN_DEVICE StagedScalars& scalars(int token) const { return staged_.scalars[token][slot]; }

  /// By the block, between two barriers. A walk forward needs no q, and the selective scan's walk back no k.
  SUREKERN_DEVICE void stage(int64_t index, int64_t first, int count, bool with_q, bool with_k) const {
    __syncthreads();
#pragma unroll 1
    for (int side = !with_q; side <= with_k; ++side) stage_keys(side, index, first, count);
#pragma unroll 1
    for (int token = lane; token < count; token += kLanes)
      scalars(token) =
          is_live ? scalars_of(index, first + token, with_q) : StagedScalars{0, 0, {1, 0}, 0, 0, 0};
    __syncthreads();
    if (kRule == Rule::delta && problem_.l2_norm) normalise_keys(count, with_q);
  }

  SUREKERN_DEVICE void normalise_keys(int count, bool with_q) const {
#pragma unroll 1
    for (int start = 0; start < 2 * count; start += kChannels) {
      const int row = start + slot;
      const bool is_staged = row < 2 * count && (row % 2 || with_q);
      Entries key = is_staged ? load_row(staged_.keys[row / 2][row % 2]) : Entries{};
      const float factor = inverse_root(dot(key, key) + kNormEpsilon);
#pragma unroll
      for (int i = 0; i < kGeneralEntries; ++i) key.of[i] *= factor;
      if (is_staged) store_row(staged_.keys[row / 2][row % 2], key);
    }
    __syncthreads();
  }

  /// Over the whole channel.
  SUREKERN_DEVICE float dot(const Entries& first, const Entries& second) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kGeneralEntries; ++i) sum = fmaf(first.of[i], second.of[i], sum);
    return warp_sum(sum, kLanes);
  }

  SUREKERN_DEVICE Decay<float> decay(const StagedScalars& own, int i) const {
    return kRule == Rule::by_entry ? Decay<float>::of<GpuMath>(own.step * rates.of[i]) : own.decay;
  }

  /// Returns what `step` multiplies: v, or the error.
  SUREKERN_DEVICE float advance(Entries& state, int token) const {
    const StagedScalars own = scalars(token);
    const Entries key = k(token);
    const float value =
        kRule == Rule::delta ? own.value - own.decay.times<GpuMath>(dot(state, key)) : own.value;
#pragma unroll
    for (int i = 0; i < kGeneralEntries; ++i)
      state.of[i] = decay(own, i).template apply<GpuMath>(state.of[i], own.step * value * key.of[i]);
    return value;
  }

  /// The first half of a step back.
  SUREKERN_DEVICE void add_output(Entries& change, const StagedScalars& own, const Entries& query) const {
#pragma unroll
    for (int i = 0; i < kGeneralEntries; ++i) change.of[i] = fmaf(own.change, query.of[i], change.of[i]);
  }

  /// The second. `key` and `du` count only in the delta rule.
  SUREKERN_DEVICE void pass_back(Entries& change, const StagedScalars& own, const Entries& key,
                                 float du) const {
#pragma unroll
    for (int i = 0; i < kGeneralEntries; ++i) {
      if constexpr (kRule == Rule::delta) change.of[i] = fmaf(-own.step * du, key.of[i], change.of[i]);
      change.of[i] = decay(own, i).template times<GpuMath>(change.of[i]);
    }
  }

  const int lane = threadIdx.x % kLanes, slot = threadIdx.x / kLanes;
  int head, column;
  bool is_live;
  Entries rates;

 private:
  template <int kRank>
  SUREKERN_DEVICE QuadPlace place_in(const Strided<kRank>& array, int64_t offset, int i) const {
    const int64_t stride = array.strides[kRank - 1];
    return {array.data, array.dtype, offset + entry(i) * stride, stride,
            array && is_live ? problem_.state_size - entry(i) : 0};
  }

  /// A thread takes four entries of every few tokens.
  SUREKERN_DEVICE void stage_keys(int side, int64_t index, int64_t first, int count) const {
    constexpr int kStep = 4 * kGeneralThreads / kSize, kEach = ceil_div(kTokens, kStep),
                  kInFlight = lesser(kEach, 4);
    const Strided<4>& array = side ? problem_.k : problem_.q;
    const int entry = threadIdx.x % (kSize / 4) * 4;
    int token = threadIdx.x / (kSize / 4);
    QuadPlace place{array.data, array.dtype, array.offset(index, first + token, group_, entry),
                    array.strides[3], 0};
#pragma unroll 1
    for (; token < count; token += kInFlight * kStep) {
      Quad loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, place.offset += kStep * array.strides[1]) {
        place.count = token + i * kStep < count ? problem_.state_size - entry : 0;
        loaded[i] = Quad::load(place);
      }
      dispatch_on_device(array.dtype, [&](auto element) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const uint4 words = loaded[i].words;
          const Pack<decltype(element), kChunk<decltype(element)>> four{{words.x, words.y, words.z, words.w}};
          if (token + i * kStep < count)
            Pack<float, 4>::of([&](int own) {
              return four[own];
            }).store_shared(staged_.keys[token + i * kStep][side] + entry);
        }
      });
    }
  }

  SUREKERN_DEVICE StagedScalars scalars_of(int64_t index, int64_t token, bool with_change) const {
    const auto start_load = [](bool reads, const auto& array, auto... indices) {
      return reads && array ? Unconverted::load(array.data, array.dtype, array.offset(indices...))
                            : Unconverted{};
    };
    const DType type = problem_.v.dtype;
    const Unconverted value = start_load(true, problem_.v, index, token, head, column),
                      change = start_load(with_change, problem_.grad_out, index, token, head, column),
                      step = start_load(true, problem_.step, index, token, head);
    if constexpr (kRule == Rule::delta) {
      const float beta = problem_.beta.real(index, token, head);
      return {value.value(type),
              beta,
              Decay<float>::of<GpuMath>(step.value(problem_.step.dtype)),
              change.value(type) * problem_.scale,
              0,
              0};
    } else {
      const Unconverted gate = start_load(with_change, problem_.gate, index, token, head, column),
                        bias = start_load(true, problem_.dt_bias, head);
      const bool resets = kRule == Rule::selective && problem_.reset_at(index, token);
      const auto d = SlopedStep<float>::of<GpuMath>(
          problem_, step.value(problem_.step.dtype) + bias.value(problem_.dt_bias.dtype));
      return {value.value(type),
              d.size,
              resets ? Decay<float>{} : Decay<float>::of<GpuMath>(d.size * rates.of[0]),
              change.value(type) * (problem_.gate ? silu(gate.value(type)) : 1),
              d.slope,
              change.value(type) * silu_slope(gate.value(type))};
    }
  }

  const GradientProblem& problem_;
  const int group_;
  Staged<kSize, kTokens>& staged_;
};

}  // namespace surekern::detail::scan
