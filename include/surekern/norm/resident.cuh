// The norm kernel for rows of whole, aligned chunks. A thread keeps its chunks in registers between the
// passes.
//
// Spread, two threads share a lane's chunks and fetch the weights at once, so that few rows finish sooner.
#pragma once

#include "surekern/norm/passes.cuh"

namespace surekern::detail::norm {

/// A thread's chunks of a row.
template <class Types, class Weight, NormKernel kKernel>
class ResidentChunks {
 public:
  static constexpr bool kSpread = kKernel == NormKernel::spread, kInRounds = kKernel == NormKernel::in_rounds;
  static constexpr int kThreadsPerLane = kSpread ? 2 : 1, kChunks = kSpanChunks / kThreadsPerLane;
  using Chunk = NormChunk<Types, Weight>;

  SUREKERN_DEVICE ResidentChunks(const NormProblem& problem, const NormPlan& plan, const Cluster& cluster)
      : problem_(problem), plan_(plan), cluster_(cluster) {
    if constexpr (!kInRounds) find<true, true>(0);
  }

  SUREKERN_DEVICE void wait() const {
    kSpread ? wait_for_earlier_kernels_with(x_, second_, residual_out_, out_, weight_, bias_)
            : wait_for_earlier_kernels();
  }

  SUREKERN_DEVICE void turn_to(int round) { find<true, false>(round_ = round); }

  SUREKERN_DEVICE Moments load(int round) {
    typename Chunk::Inputs inputs[kChunks];
    typename Chunk::Seconds seconds[kChunks];
    if constexpr (kInRounds) {
      turn_to(round);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {  // or the last round's would stay alive
        chunks[chunk] = {};
        inputs[chunk] = {};
        seconds[chunk] = {};
      }
    }
    const bool has_second = Chunk::has_second(problem_);
    for_each_chunk([&](int chunk, int at) { inputs[chunk] = inputs[chunk].load(x_ + at); });
    if (has_second)
      for_each_chunk([&](int chunk, int at) { seconds[chunk] = seconds[chunk].load(second_ + at); });
    if constexpr (kSpread) {
      for_each_chunk([&](int chunk, int at) {
        weights_[chunk] = load_weights(at);
        biases_[chunk] = load_biases(at);
      });
    }
    return sum(
        [&](int chunk) { return chunks[chunk].fill(problem_, inputs[chunk], seconds[chunk], has_second); });
  }

  SUREKERN_DEVICE Moments centred_moments(const RowStatistics& row) const {
    return sum([&](int chunk) { return chunks[chunk].centred_moments(row); });
  }

  SUREKERN_DEVICE void store_totals() {
    if constexpr (kInRounds) find<false, true>(round_);
    if (!Types::kGates && problem_.adds)
      for_each_chunk([&](int chunk, int at) { chunks[chunk].totals().store(residual_out_ + at); });
    if constexpr (kWeightsFollowTotals)
      for_each_chunk([&](int chunk, int at) { weights_[chunk] = load_weights(at); });
    // Alone on its multiprocessor, the block would otherwise wait for each of these in turn.
    if constexpr (kInRounds) for_each_chunk([&](int chunk, int at) { biases_[chunk] = load_biases(at); });
  }

  SUREKERN_DEVICE void store_results(const RowStatistics& row, bool any_is_rough) const {
    Chunk::template dispatch_finish<true>(plan_, any_is_rough, [&](auto finish) {
      constexpr Finish kFinish = decltype(finish)::value;
      const float per_scale = kFinish == Finish::to_float8 ? Chunk::reciprocal_scale(problem_) : 1;
      for_each_chunk([&](int chunk, int at) {
        const Weights weights = kSpread || kWeightsFollowTotals ? weights_[chunk] : load_weights(at);
        const Weights biases = kFinish == Finish::scales ? Weights{}
                               : kSpread || kInRounds    ? biases_[chunk]
                                                         : load_biases(at);
        const auto results =
            chunks[chunk].template results<kFinish>(problem_, row, per_scale, weights, biases);
        results.store(static_cast<typename decltype(results)::Element*>(out_) + at);
      });
    });
  }

  Chunk chunks[kChunks];

 private:
  using T = typename Types::T;
  using Weights = typename Chunk::Weights;
  /// The second input's registers are free by then, and these loads finish under the sums.
  static constexpr bool kWeightsFollowTotals = !kSpread && sizeof(Weights) == 16;

  SUREKERN_DEVICE int step() const { return plan_.lanes * Chunk::kCount; }

  /// The addresses of the thread's first chunk, for what is loaded first and for the rest.
  template <bool kInputs, bool kRest>
  SUREKERN_DEVICE void find(int round) {
    using Column = std::conditional_t<kInRounds, int64_t, int>;
    const int64_t row = own_row(plan_);
    const NormProblem::Place place = problem_.locate<Types>(row);
    const int lane = threadIdx.x / kThreadsPerLane;
    const Column span = (Column(round) * cluster_.blocks + cluster_.rank) * plan_.spans + lane / 32;
    const Column first = (span * kSpanChunks + int(threadIdx.x % kThreadsPerLane) * kChunks) * step() +
                         lane % 32 * Chunk::kCount;
    const auto set = [&](auto*& pointer, const Strided<1>& array, int64_t offset, int element_bytes) {
      void* address = static_cast<char*>(array.data) + (offset + place.first_column + first) * element_bytes;
      pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(computed_here(address));
    };
    const auto set_row = [&](auto*& pointer, int array, int element_bytes) {
      set(pointer, problem_.arrays[array], place.offsets.of[array], element_bytes);
    };
    if constexpr (kInputs) {
      const Column left = Column(problem_.width) - first;
      columns_ = row < plan_.rows ? int(kInRounds ? lesser<Column>(left, kSpanChunks * step()) : left) : 0;
      set_row(x_, NormProblem::kX, sizeof *x_);
      set_row(second_, NormProblem::kSecond, sizeof *second_);
    }
    if constexpr (kRest) {
      set_row(residual_out_, NormProblem::kResidualOut, sizeof *residual_out_);
      set_row(out_, NormProblem::kOut, problem_.quantises() ? 1 : sizeof(T));
      set(weight_, problem_.weight, 0, sizeof(Weight));
      set(bias_, problem_.bias, 0, sizeof(Weight));
    }
  }

  template <class Visit>
  SUREKERN_DEVICE void for_each_chunk(Visit visit) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (chunk * step() < columns_) visit(chunk, chunk * step());
    }
  }

  template <class MomentsOf>
  SUREKERN_DEVICE Moments sum(MomentsOf moments_of) const {
    Moments parts[kChunks];
    for_each_chunk([&](int chunk, int) { parts[chunk] = moments_of(chunk); });
    return sum_in_pairs<kChunks>([&](int chunk) { return parts[chunk]; });
  }

  SUREKERN_DEVICE Weights load_weights(int at) const {
    return problem_.weight ? Weights::load(weight_ + at) : Weights::ones();
  }
  SUREKERN_DEVICE Weights load_biases(int at) const {
    return !Types::kGates && problem_.bias ? Weights::load(bias_ + at) : Weights::negative_zeros();
  }

  const NormProblem& problem_;
  const NormPlan& plan_;
  const Cluster& cluster_;
  int round_, columns_;  // from the thread's first to the row's end
  const T* x_;
  const typename Types::Second* second_;
  typename Types::Total* residual_out_;
  void* out_;
  const Weight *weight_, *bias_;
  Weights weights_[kChunks], biases_[kChunks];
};

/// Two blocks on a multiprocessor leave 64 registers.
template <class Types, class Weight, NormKernel kKernel>
inline constexpr bool kFitsTwice =
    Types::kWidening == 1 && (kKernel == NormKernel::resident ||
                              (kKernel == NormKernel::spread && sizeof(Weight) == sizeof(typename Types::T)));

template <class Types, class Weight, NormKernel kKernel>
__global__ void __launch_bounds__(kNormMaxThreads, kFitsTwice<Types, Weight, kKernel> ? 2 : 1)
    norm_resident_kernel(const __grid_constant__ NormProblem problem, const __grid_constant__ NormPlan plan) {
  const Cluster cluster(kKernel == NormKernel::spread ? 1 : plan.blocks_per_row);
  ResidentChunks<Types, Weight, kKernel> chunks(problem, plan, cluster);
  chunks.wait();
  if constexpr (kKernel == NormKernel::resident) read_ahead(plan);
  if constexpr (kKernel == NormKernel::in_rounds) __builtin_assume(plan.rounds > 1);
  normalise<Types>(problem, plan, cluster, kKernel == NormKernel::in_rounds ? plan.rounds : 1, chunks);
}

/// The facts from which either norm kernel is planned.
template <class T>
Status resident_facts(const NormProblem& problem, KernelFacts& facts) {
  return dispatch_kernel_types<T>(problem, [&](auto types, auto weight) {
    using Weight = typename decltype(weight)::type;
    return kernel_facts<norm_resident_kernel<decltype(types), Weight, NormKernel::resident>>(facts);
  });
}

template <class T>
Status launch_resident(const NormProblem& problem, const NormPlan& plan, Cuda cuda) {
  return dispatch_kernel_types<T>(problem, [&](auto types, auto weight) {
    using Types = decltype(types);
    using Weight = typename decltype(weight)::type;
    if (plan.kernel == NormKernel::in_rounds)
      return launch_norm<norm_resident_kernel<Types, T, NormKernel::in_rounds>>(problem, plan, cuda);
    if (plan.kernel == NormKernel::spread)
      return launch_norm<norm_resident_kernel<Types, Weight, NormKernel::spread>>(problem, plan, cuda);
    return launch_norm<norm_resident_kernel<Types, Weight, NormKernel::resident>>(problem, plan, cuda);
  });
}

}  // namespace surekern::detail::norm
