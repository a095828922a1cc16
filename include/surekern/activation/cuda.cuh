// gated_activation and its gradients on a GPU.
#pragma once

#include "surekern/activation/tuning.h"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/piece.cuh"

namespace surekern::detail::activation {

struct FastMath {
  static SUREKERN_DEVICE float exp2(float x) { return fast_exp2(x); }
  static SUREKERN_DEVICE float reciprocal(float x) { return fast_reciprocal(x); }
  static SUREKERN_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
};

/// One thread's place in all the arrays.
template <class T, bool kAligned>
class GatedPiece {
 public:
  static constexpr int kCount = kChunk<T>;

  SUREKERN_DEVICE GatedPiece(const GatedProblem& problem, Division place)
      : problem_(problem), offsets_(problem.rows.locate(place.quotient)), piece_{0, problem.width} {
    if constexpr (!kAligned) {
      const int bytes = size_of(problem.arrays[GatedProblem::kOut].dtype);
      const char* const out = problem.arrays[GatedProblem::kOut].at<char>();
      piece_ = piece_.first_of(out + offsets_.of[GatedProblem::kOut] * bytes, bytes, problem.width);
    }
    piece_ = piece_.later(place.remainder);
  }

  SUREKERN_DEVICE PieceInput<T, kCount, kAligned> load(int array) const {
    return {piece_, problem_.row<const T>(array, offsets_), problem_.stride(array)};
  }

  template <class Out, class Value>
  SUREKERN_DEVICE void store(int array, Value value) const {
    piece_.template store<kAligned>(Pack<Out, kCount>::of(value), problem_.row<Out>(array, offsets_),
                                    problem_.stride(array));
  }

 private:
  const GatedProblem& problem_;
  GatedProblem::Offsets offsets_;
  Piece<kCount> piece_;
};

template <class T, bool kBackward, bool kAligned>
__global__ void __launch_bounds__(kGatedThreads)
    gated_activation_kernel(const __grid_constant__ GatedProblem problem,
                            const __grid_constant__ GatedPlan plan) {
  const int64_t number = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const GatedPiece<T, kAligned> piece(problem, divide(number, plan.pieces_per_row));
  wait_for_earlier_kernels();
  if (number >= plan.pieces) return;
  const auto loaded_gates = piece.load(GatedProblem::kGate), loaded_ups = piece.load(GatedProblem::kUp);
  const auto loaded_changes = kBackward ? piece.load(GatedProblem::kGradOut) : loaded_ups;
  const auto gates = loaded_gates.values(), ups = loaded_ups.values(), changes = loaded_changes.values();

  Activated<float> found[kChunk<T>];
  dispatch_activation(problem.activation, [&](auto kind) {
#pragma unroll
    for (int i = 0; i < kChunk<T>; ++i)
      found[i] = Functions<FastMath, float>::at<decltype(kind)::value>(gates[i]);
  });
  if constexpr (kBackward) {
    piece.template store<T>(GatedProblem::kOut, [&](int i) { return found[i].slope * ups[i] * changes[i]; });
    piece.template store<T>(GatedProblem::kGradUp, [&](int i) { return found[i].value * changes[i]; });
  } else if (problem.quantises()) {
    const float per_scale = fast_reciprocal(problem.out_scale.at(0));
    piece.template store<Float8>(GatedProblem::kOut,
                                 [&](int i) { return found[i].value * ups[i] * per_scale; });
  } else {
    piece.template store<T>(GatedProblem::kOut, [&](int i) { return found[i].value * ups[i]; });
  }
}

template <bool kBackward, class Args>
Status activate(const Args& args, Cuda cuda) {
  return run_checked<kBackward>(args, cuda, [cuda](const GatedProblem& problem, auto type) {
    using T = typename decltype(type)::type;
    const GatedPlan plan = plan_gated(problem);
    const Grid grid{ceil_div<int64_t>(plan.pieces, kGatedThreads), kGatedThreads};
    return plan.is_aligned ? launch<gated_activation_kernel<T, kBackward, true>>(grid, cuda, problem, plan)
                           : launch<gated_activation_kernel<T, kBackward, false>>(grid, cuda, problem, plan);
  });
}

}  // namespace surekern::detail::activation
