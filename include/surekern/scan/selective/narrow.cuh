// The selective scan of Mamba-1, whose heads are single channels with up to 16 entries.
//
// A block takes 32 channels through the tokens, 32 at a time. Each array goes through shared memory, read
// along whichever axis is contiguous. Four lanes share a channel, and the exponentials set the pace.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

/// 32 lines of up to 32 floats. Quads along either axis meet no bank conflict.
struct alignas(16) Panel {
  float cells[32 * 36 + 12];

  SUREKERN_DEVICE float& at(int line, int step) { return cells[36 * line + line / 8 * 4 + step]; }
  SUREKERN_DEVICE float4& quad_at(int line, int step) { return reinterpret_cast<float4&>(at(line, step)); }
};

/// A part of an array that moves to or from a panel of `kSteps`, by a whole block.
template <int kSteps>
struct PanelSource {
  static constexpr int kQuads = 32 * kSteps / 4 / kNarrowThreads;
  void* data;
  DType dtype;
  int64_t offset, line_stride, step_stride;
  int lines, steps;

  SUREKERN_DEVICE void load(Quad (&quads)[kQuads]) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) quads[quad] = Quad::load(place(quad));
  }

  /// Each cell becomes `transform(value, line)`, or 0 outside the array.
  template <class Transform>
  SUREKERN_DEVICE void fill(Panel& panel, const Quad (&quads)[kQuads], Transform transform) const {
    float values[4 * kQuads];
    convert_quads(quads, dtype, values);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [line, step] = cell(quad);
      float* const own = values + 4 * quad;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        own[i] = transform(own[i], runs_along_steps() ? line : line + i, i < place(quad).count);
      if (runs_along_steps()) {
        panel.quad_at(line, step) = {own[0], own[1], own[2], own[3]};
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) (&panel.at(line, step))[36 * i] = own[i];
      }
    }
  }

  SUREKERN_DEVICE void store(Panel& panel) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [line, step] = cell(quad);
      const float* const first = &panel.at(line, step);
      Quad::store(place(quad), runs_along_steps() ? panel.quad_at(line, step)
                                                  : float4{first[0], first[36], first[72], first[108]});
    }
  }

 private:
  struct Cell {
    int line, step;
  };

  SUREKERN_DEVICE bool runs_along_steps() const { return line_stride != 1; }

  SUREKERN_DEVICE Cell cell(int quad) const {
    const unsigned number = quad * kNarrowThreads + threadIdx.x;
    if (runs_along_steps()) return {int(number / (kSteps / 4)), int(number % (kSteps / 4) * 4)};
    return {int(number % 8 * 4), int(number / 8)};
  }

  SUREKERN_DEVICE QuadPlace place(int quad) const {
    const auto [line, step] = cell(quad);
    const int count =
        runs_along_steps() ? (line < lines ? steps - step : 0) : (step < steps ? lines - line : 0);
    return {data, dtype, offset + line * line_stride + step * step_stride,
            runs_along_steps() ? step_stride : 1, count};
  }
};

/// Unless `kIsExact`, a decay is one approximate float, which is enough for bfloat16.
template <bool kIsExact>
class NarrowBlock {
 public:
  struct Shared {
    /// A line for each channel, and then for each token.
    Panel x, steps, gates, y, B, C;
    float biases[kNarrowChannels];
    Piece piece;
  };

  SUREKERN_DEVICE NarrowBlock(const ScanParams& params, Shared& shared, int group, int first_head,
                              int channels)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        piece_(shared.piece),
        group_(group),
        first_head_(first_head),
        channels_(channels) {}

  SUREKERN_DEVICE void run(int64_t item) {
    Inputs inputs;
    load(inputs, 0);
    load_channel();
    float step_sum = 0;
#pragma unroll 1
    for (int64_t first = 0; first < piece_.length; first += kChunkTokens) {
      fill_panels(inputs, first);
      __syncthreads();
      load(inputs, first + kChunkTokens);
      step_sum += scan_panels(tokens_from(first));
      __syncthreads();
      if (!params_.finds_transitions) by_channel(problem_.out, first).store(shared_.y);
    }
    if (channel() >= channels_) return;
    if (piece_.to)
      Quad::store(entries_of(*piece_.to, piece_.to->offset(piece_.row_out, head())),
                  {state_[0], state_[1], state_[2], state_[3]});
    if (params_.finds_transitions && entry() == 0)
      params_.schedule.step_sums[item * problem_.heads + head()] = step_sum;
  }

 private:
  using ByChannel = PanelSource<kChunkTokens>;
  using ByEntry = PanelSource<kNarrowEntries>;

  struct Inputs {
    Quad x[ByChannel::kQuads], steps[ByChannel::kQuads], gates[ByChannel::kQuads];
    Quad B[ByEntry::kQuads], C[ByEntry::kQuads];
  };

  static SUREKERN_DEVICE int channel() { return threadIdx.x / 4; }
  static SUREKERN_DEVICE int entry() { return threadIdx.x % 4 * 4; }
  SUREKERN_DEVICE int head() const { return first_head_ + lesser(channel(), channels_ - 1); }
  SUREKERN_DEVICE int tokens_from(int64_t first) const {
    return int(lesser<int64_t>(piece_.length - first, kChunkTokens));
  }

  template <int kRank>
  SUREKERN_DEVICE ByChannel by_channel(const Strided<kRank>& array, int64_t first) const {
    return {
        array.data,        array.dtype,      array.offset(piece_.index, piece_.first + first, first_head_),
        array.strides[2],  array.strides[1], channels_,
        tokens_from(first)};
  }

  SUREKERN_DEVICE ByEntry by_token(const Strided<4>& array, int64_t first) const {
    return {array.data,         array.dtype,      array.offset(piece_.index, piece_.first + first, group_),
            array.strides[1],   array.strides[3], tokens_from(first),
            problem_.state_size};
  }

  template <int kRank>
  SUREKERN_DEVICE QuadPlace entries_of(const Strided<kRank>& array, int64_t offset) const {
    const int64_t stride = array.strides[kRank - 1];
    return {array.data, array.dtype, offset + entry() * stride, stride, problem_.state_size - entry()};
  }

  SUREKERN_DEVICE void load_channel() {
    load_quad(entries_of(problem_.A, problem_.A.offset(head())), rates_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rates_[i] = finite_rate(rates_[i] * (kIsExact ? 1 : kLog2E));
      state_[i] = 0;
    }
    if (piece_.from) load_quad(entries_of(*piece_.from, piece_.from->offset(piece_.row, head())), state_);
    skip_ = problem_.D ? problem_.D.real(head()) : 0;
    if (entry() == 0) shared_.biases[channel()] = problem_.dt_bias ? problem_.dt_bias.real(head()) : 0;
    __syncthreads();
  }

  SUREKERN_DEVICE void load(Inputs& inputs, int64_t first) const {
    by_channel(problem_.v, first).load(inputs.x);
    by_channel(problem_.step, first).load(inputs.steps);
    if (problem_.gate) by_channel(problem_.gate, first).load(inputs.gates);
    by_token(problem_.k, first).load(inputs.B);
    by_token(problem_.q, first).load(inputs.C);
  }

  SUREKERN_DEVICE void fill_panels(const Inputs& inputs, int64_t first) const {
    const auto unchanged = [](float value, int, bool) { return value; };
    by_channel(problem_.v, first).fill(shared_.x, inputs.x, unchanged);
    by_channel(problem_.step, first)
        .fill(shared_.steps, inputs.steps, [&](float dt, int line, bool is_token) {
          return is_token ? step_size<GpuMath>(problem_, dt + shared_.biases[line]) : 0;
        });
    if (problem_.gate)
      by_channel(problem_.gate, first).fill(shared_.gates, inputs.gates, [](float gate, int, bool) {
        return silu(gate);
      });
    by_token(problem_.k, first).fill(shared_.B, inputs.B, unchanged);
    by_token(problem_.q, first).fill(shared_.C, inputs.C, unchanged);
  }

  /// Returns this lane's part of s . C.
  SUREKERN_DEVICE float advance(float step, float x, float4 B, float4 C) {
    const float weight = step * x, keys[] = {B.x, B.y, B.z, B.w}, queries[] = {C.x, C.y, C.z, C.w};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float exponent = step * rates_[i], added = weight * keys[i];
      state_[i] = kIsExact ? Decay<float>::of<GpuMath>(exponent).apply<GpuMath>(state_[i], added)
                           : fmaf(fast_exp2(exponent), state_[i], added);
      sum = i == 0 ? state_[i] * queries[i] : fmaf(state_[i], queries[i], sum);
    }
    return sum;
  }

  /// Of each pair of sums, a lane keeps one and sends the other to the lane `distance` away.
  static SUREKERN_DEVICE float exchange(float first, float second, int distance) {
    const bool keeps_second = threadIdx.x & distance;
    return (keeps_second ? second : first) +
           __shfl_xor_sync(kWholeWarp, keeps_second ? first : second, distance);
  }

  /// Returns the sum of the steps.
  SUREKERN_DEVICE float scan_panels(int tokens) {
    float step_sum = 0;
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 4) {
      if (token % 16 == 0 && token >= tokens) break;
      const float4 steps = shared_.steps.quad_at(channel(), token), x = shared_.x.quad_at(channel(), token);
      const auto part = [&](int i, float step, float value) {
        return advance(step, value, shared_.B.quad_at(token + i, entry()),
                       shared_.C.quad_at(token + i, entry()));
      };
      const float sums[] = {part(0, steps.x, x.x), part(1, steps.y, x.y), part(2, steps.z, x.z),
                            part(3, steps.w, x.w)};
      const int own = token + threadIdx.x % 4;
      float y = exchange(exchange(sums[0], sums[1], 1), exchange(sums[2], sums[3], 1), 2);
      if (problem_.D) y = fmaf(skip_, shared_.x.at(channel(), own), y);
      shared_.y.at(channel(), own) = problem_.gate ? y * shared_.gates.at(channel(), own) : y;
    }
    if (!params_.finds_transitions) return 0;
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 4)
      step_sum += shared_.steps.at(channel(), token + threadIdx.x % 4);
    return warp_sum(step_sum, 4);
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  Shared& shared_;
  const Piece& piece_;
  int group_, first_head_, channels_;
  float state_[4], rates_[4], skip_;
};

template <bool kIsExact>
__global__ void __launch_bounds__(kNarrowThreads, kIsExact ? 4 : 5)
    narrow_scan_kernel(const __grid_constant__ ScanParams params, int blocks_a_group) {
  __shared__ typename NarrowBlock<kIsExact>::Shared shared;
  const ScanProblem& problem = params.problem;
  const int first = blockIdx.x % blocks_a_group * kNarrowChannels,
            group = blockIdx.x / blocks_a_group % problem.groups;
  const int item = blockIdx.x / blocks_a_group / problem.groups;
  const int first_head = group * problem.group_heads + first,
            channels = lesser(problem.group_heads - first, kNarrowChannels);
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.piece.find(params, item))) return;
  if (shared.piece.is_blank) return shared.piece.fill_outputs(problem, first_head, channels, kNarrowThreads);
  NarrowBlock<kIsExact>(params, shared, group, first_head, channels).run(item);
}

template <bool kIsExact>
Status launch_narrow(const ScanParams& params, Cuda cuda) {
  const int blocks_a_group = ceil_div(params.problem.group_heads, kNarrowChannels);
  return launch<narrow_scan_kernel<kIsExact>>(
      {params.items() * params.problem.groups * blocks_a_group, kNarrowThreads}, cuda, params,
      blocks_a_group);
}

}  // namespace surekern::detail::scan
