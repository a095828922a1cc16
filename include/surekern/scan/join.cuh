// Joins the parts of a split sequence, in order: see schedule.h.
//
// Each part's state from zeros is replaced by the state before the part, and the last state is stored.
#pragma once

#include "surekern/cuda/quad.cuh"
#include "surekern/scan/piece.cuh"

namespace surekern::detail::scan {

inline constexpr int kJoinThreads = 256;

/// Of one channel.
class JoinedParts {
 public:
  SUREKERN_DEVICE JoinedParts(const ScanParams& params, int64_t first_part, int channel)
      : problem_(params.problem),
        states_(params.schedule.part_states),
        first_part_(first_part),
        head(channel / problem_.head_size),
        column(channel % problem_.head_size) {
    const Item item = params.schedule.item(first_part);
    if (item.parts < 2 || item.part != 0 || head >= problem_.heads) return;
    sequence_ = problem_.sequence(item.sequence);
    count = sequence_.is_blank ? 0 : item.parts;
  }

  SUREKERN_DEVICE float4 initial(int entry) const {
    float values[4] = {};
    if (sequence_.reads_state) load_quad(place_in(problem_.state, sequence_.row, entry), values);
    return {values[0], values[1], values[2], values[3]};
  }

  SUREKERN_DEVICE void store_last(int entry, float4 values) const {
    if (problem_.state_out) Quad::store(place_in(problem_.state_out, sequence_.row_out, entry), values);
  }

  SUREKERN_DEVICE float4 of_part(int part, int entry) const {
    return bit_cast<float4>(Quad::load(place_in(states_, first_part_ + part, entry)));
  }
  SUREKERN_DEVICE void replace(int part, int entry, float4 values) const {
    Quad::store(place_in(states_, first_part_ + part, entry), values);
  }

  /// The delta rule's matrix, row by row.
  SUREKERN_DEVICE const float* transition(int part) const {
    return states_.at<const float>(first_part_ + part, head, first_transition_column(problem_));
  }

 private:
  SUREKERN_DEVICE QuadPlace place_in(const Strided<4>& states, int64_t row, int entry) const {
    return {states.data, states.dtype, states.offset(row, head, column, entry), states.strides[3],
            problem_.state_size - entry};
  }

  const ScanProblem& problem_;
  const Strided<4>& states_;
  int64_t first_part_;
  ScanSequence sequence_;

 public:
  const int head, column;
  /// 0 if there is nothing to join here.
  int count = 0;
};

/// A thread takes four entries: s = exp(A * the part's sum of steps) * s + the part's state.
SUREKERN_DEVICE void join_by_decays(const ScanParams& params, int64_t first_part, int64_t thread) {
  constexpr int kInFlight = 8;
  const ScanProblem& problem = params.problem;
  const Division place = divide(thread, ceil_div(problem.state_size, 4));
  const JoinedParts parts(params, first_part, int(place.quotient));
  if (parts.count == 0) return;
  const int entry = 4 * int(place.remainder);
  float rates[4];
  load_quad({problem.A.data, problem.A.dtype, problem.A.offset(parts.head, entry), problem.A.strides[1],
             problem.state_size - entry},
            rates);
  float4 state = parts.initial(entry);
#pragma unroll 1
  for (int first = 0; first < parts.count; first += kInFlight) {
    float4 added[kInFlight];
    float steps[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int part = lesser(first + i, parts.count - 1);
      added[i] = parts.of_part(part, entry);
      steps[i] = params.schedule.step_sums[(first_part + part) * problem.heads + parts.head];
    }
#pragma unroll
    for (int i = 0; i < kInFlight && first + i < parts.count; ++i) {
      const auto next = [&](int own, float old, float more) {
        const float log_decay = steps[i] == kResetSteps ? -kInfinity : steps[i] * finite_rate(rates[own]);
        return Decay<float>::of<GpuMath>(log_decay).apply<GpuMath>(old, more);
      };
      parts.replace(first + i, entry, state);
      state = {next(0, state.x, added[i].x), next(1, state.y, added[i].y), next(2, state.z, added[i].z),
               next(3, state.w, added[i].w)};
    }
  }
  parts.store_last(entry, state);
}

/// A warp takes a channel: s = s times the part's transition + the part's state.
SUREKERN_DEVICE void join_by_matrices(const ScanParams& params, int64_t first_part, int64_t thread) {
  __shared__ float4 states[kJoinThreads / 32][2][kMostSize / 4];
  const JoinedParts parts(params, first_part, int(thread / 32));
  if (parts.count == 0) return;
  const int size = params.problem.state_size;
  auto& own = states[threadIdx.x / 32];
  const auto for_each_entry = [&](auto body) {
#pragma unroll 1
    for (int entry = threadIdx.x % 32 * 4; entry < size; entry += 128) body(entry);
    __syncwarp();
  };
  for_each_entry([&](int entry) { own[0][entry / 4] = parts.initial(entry); });
#pragma unroll 1
  for (int part = 0; part < parts.count; ++part) {
    for_each_entry([&](int entry) {
      float4 sum = parts.of_part(part, entry);
      const float* const rows = parts.transition(part) + entry;
      const auto add_rows = [&](auto load_row) {
#pragma unroll 32
        for (int other = 0; other < size; ++other) {
          const float old = reinterpret_cast<const float*>(own[part % 2])[other];
          const float4 row = load_row(rows + other * size);
          sum = {fmaf(old, row.x, sum.x), fmaf(old, row.y, sum.y), fmaf(old, row.z, sum.z),
                 fmaf(old, row.w, sum.w)};
        }
      };
      if (size % 4 == 0) {
        add_rows([](const float* row) { return *reinterpret_cast<const float4*>(row); });
      } else {
        const int last = size - 1 - entry;
        add_rows([=](const float* row) {
          return float4{row[0], row[lesser(1, last)], row[lesser(2, last)], row[lesser(3, last)]};
        });
      }
      parts.replace(part, entry, own[part % 2][entry / 4]);
      own[1 - part % 2][entry / 4] = sum;
    });
  }
  for_each_entry([&](int entry) { parts.store_last(entry, own[parts.count % 2][entry / 4]); });
}

template <bool kByMatrices>
__global__ void __launch_bounds__(kJoinThreads)
    join_kernel(const __grid_constant__ ScanParams params, int blocks_each, int parts_apart) {
  const int64_t first_part = int64_t{blockIdx.x / blocks_each} * parts_apart,
                thread = int64_t{blockIdx.x % blocks_each} * kJoinThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if constexpr (kByMatrices) {
    join_by_matrices(params, first_part, thread);
  } else {
    join_by_decays(params, first_part, thread);
  }
}

template <bool kByMatrices>
Status launch_join(const ScanParams& params, Cuda cuda) {
  const int64_t threads =
      int64_t{params.problem.channels()} * (kByMatrices ? 32 : ceil_div(params.problem.state_size, 4));
  const int blocks_each = int(ceil_div<int64_t>(threads, kJoinThreads));
  // Any listed part may be a sequence's first.
  const int parts_apart = params.schedule.list ? 1 : params.schedule.parts_each;
  return launch<join_kernel<kByMatrices>>({params.schedule.parts / parts_apart * blocks_each, kJoinThreads},
                                          cuda, params, blocks_each, parts_apart);
}

/// The steps of schedule.h, once the items are listed. `launch_pass(params)` runs the first and the last.
template <Rule kRule, class LaunchPass>
Status run_schedule(ScanParams params, Cuda cuda, LaunchPass launch_pass) {
  params.finds_transitions = true;
  if (params.schedule.parts > 0) {
    SUREKERN_TRY(launch_pass(params));
    SUREKERN_TRY(launch_join<kRule == Rule::delta>(params, cuda));
  }
  params.finds_transitions = false;
  return launch_pass(params);
}

}  // namespace surekern::detail::scan
