// The norm kernel for any width, alignment and strides: the resident one, with its arrays moved through
// buffers.
//
// It has twice the instructions, so it avoids branches: what lies past a row's end is zeros, and is computed
// too. Its general variant has twice the registers, for what is rare here: float8, weights of another type or
// layout, and rows that a cluster cannot hold. Those go in rounds.
#pragma once

#include "surekern/cuda/bounce_buffer.cuh"
#include "surekern/norm/passes.cuh"

namespace surekern::detail::norm {

/// A chunk of weights or biases of any layout, and as floats of any type. Elements from `count` on are 0.
/// Out of line, because a kernel needs it in many places, and seldom.
template <class Weight, int kCount>
__device__ __noinline__ Pack<Weight, kCount> gather_columns(const void* data, DType dtype, int64_t stride,
                                                            int64_t first, int count) {
  const auto gather = [&](auto type) {
    using Entry = typename decltype(type)::type;
    const Entry* from = static_cast<const Entry*>(data) + first * stride;
    Entry entries[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i, from = computed_here(from + stride))
      entries[i] = i < count ? *from : Entry{};
    return Pack<Weight, kCount>::of([&](int i) { return to_float(entries[i]); });
  };
  if constexpr (std::is_same_v<Weight, float>) {
    if (dtype != DType::float32)
      return dtype == DType::float16 ? gather(Type<Float16>{}) : gather(Type<BFloat16>{});
  }
  return gather(Type<Weight>{});
}

/// A subwarp's span of a row. The whole warp calls each function.
template <class Types, class Weight, bool kGeneral>
class BufferedSpan {
 public:
  using Chunk = NormChunk<Types, Weight>;

  SUREKERN_DEVICE BufferedSpan(const NormProblem& problem, const NormPlan& plan, const Cluster& cluster,
                               unsigned char* memory)
      : problem_(problem),
        plan_(plan),
        cluster_(cluster),
        memory_(memory + thread() / 32 * plan.subwarps * plan.subwarp_bytes),
        x_buffer_(buffer(0)),
        second_buffer_(buffer(1)) {}

  SUREKERN_DEVICE void turn_to(int round) {
    reach_ = reach_of(round);
    if constexpr (kGeneral) BounceBuffer::finish_reads();  // of the last round's results
  }

  /// Into the registers. Returns the moments of the thread's chunks.
  SUREKERN_DEVICE Moments load(int round) {
    turn_to(round);
    const NormProblem::Place place = locate();
    start_load<T>(NormProblem::kX, place, x_buffer_);
    if (Chunk::has_second(problem_))
      start_load<typename Types::Second>(NormProblem::kSecond, place, second_buffer_);
    read_ahead(plan_);
    BounceBuffer::finish_loads();
    Moments parts[kSpanChunks];
    if constexpr (kGeneral) {  // or the last round's would stay alive
#pragma unroll
      for (Chunk& chunk : chunks) chunk = {};
    }
    const auto fill = [&](bool has_second) {
      for_each_chunk([&](int chunk) {
        const auto x = x_buffer_.read<typename Chunk::Inputs>(column_of(chunk));
        const auto second = has_second ? second_buffer_.read<typename Chunk::Seconds>(column_of(chunk))
                                       : typename Chunk::Seconds{};
        parts[chunk] = chunks[chunk].fill(problem_, x, second, has_second);
      });
    };
    Chunk::has_second(problem_) ? fill(true) : fill(false);
    BounceBuffer::finish_reads();
    return sum_in_pairs<kSpanChunks>([&](int chunk) { return parts[chunk]; });
  }

  SUREKERN_DEVICE Moments centred_moments(const RowStatistics& row) const {
    Moments parts[kSpanChunks];
    for_each_chunk([&](int chunk) {
      parts[chunk] = chunks[chunk].centred_moments(row, reach_.count - column_of(chunk));
    });
    return sum_in_pairs<kSpanChunks>([&](int chunk) { return parts[chunk]; });
  }

  SUREKERN_DEVICE void store_totals() {
    if (Types::kGates || !problem_.adds) return;
    store(1, NormProblem::kResidualOut, [&](int chunk) { return chunks[chunk].totals(); });
  }

  SUREKERN_DEVICE void store_results(const RowStatistics& row, bool any_is_rough) {
    const Columns weights = columns_of(problem_.weight, Weights::ones());
    typename Chunk::Inputs results[kSpanChunks];
    Chunk::template dispatch_finish<kGeneral>(plan_, any_is_rough, [&](auto finish) {
      constexpr Finish kFinish = decltype(finish)::value;
      constexpr bool kShifts = kFinish != Finish::scales && !Types::kGates;
      const Columns biases = kShifts ? columns_of(problem_.bias, Weights::negative_zeros()) : Columns{};
      const float per_scale = kFinish == Finish::to_float8 ? Chunk::reciprocal_scale(problem_) : 1;
      const auto result = [&](int chunk) {
        return chunks[chunk].template results<kFinish>(problem_, row, per_scale, chunk_of(weights, chunk),
                                                       kShifts ? chunk_of(biases, chunk) : Weights{});
      };
      if constexpr (kFinish == Finish::to_float8) {
        store(0, NormProblem::kOut, result);
      } else {
        for_each_chunk([&](int chunk) { results[chunk] = result(chunk); });
      }
    });
    if (!kGeneral || plan_.finish != Finish::to_float8)
      store(0, NormProblem::kOut, [&](int chunk) { return results[chunk]; });
  }

  Chunk chunks[kSpanChunks];

 private:
  using T = typename Types::T;
  using Weights = typename Chunk::Weights;
  static constexpr int kCount = Chunk::kCount, kSpan = 32 * kSpanChunks * kCount;

  /// The span's columns, of which a subwarp without a row has none.
  struct Reach {
    std::conditional_t<kGeneral, int64_t, int> first;
    int count;
    /// Within a lane's first chunk, as a width just past a whole span leaves it. The warp agrees on this.
    bool is_short;
  };

  static SUREKERN_DEVICE int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  /// In the warp.
  SUREKERN_DEVICE int subwarp() const { return threadIdx.y & (plan_.subwarps - 1); }
  SUREKERN_DEVICE int column_of(int chunk) const { return (chunk * plan_.lanes + threadIdx.x % 32) * kCount; }

  SUREKERN_DEVICE Reach reach_of(int round) const {
    using Column = decltype(Reach::first);
    const Column first =
        ((Column(round) * cluster_.blocks + cluster_.rank) * plan_.spans + Column(threadIdx.x / 32)) * kSpan;
    const int count = int(greater<Column>(lesser<Column>(Column(problem_.width) - first, kSpan), 0));
    return {first, row() < plan_.rows ? count : 0, count <= plan_.lanes * kCount};
  }

  SUREKERN_DEVICE int64_t row() const { return own_row(plan_); }
  SUREKERN_DEVICE NormProblem::Place locate() const { return problem_.locate<Types>(row()); }

  template <class Visit>
  SUREKERN_DEVICE void for_each_chunk(Visit visit) const {
    visit(0);
    if (reach_.is_short) return;
#pragma unroll
    for (int chunk = 1; chunk < kSpanChunks; ++chunk) visit(chunk);
  }

  /// A warp's buffers for x come first, and then those for the second input.
  SUREKERN_DEVICE BounceBuffer buffer(int input) const {
    return {memory_ + input * plan_.subwarps * plan_.buffer_bytes[0] + subwarp() * plan_.buffer_bytes[input],
            int(threadIdx.x % 32), plan_.lanes};
  }

  template <class Element>
  SUREKERN_DEVICE void start_load(int array, const NormProblem::Place& place, BounceBuffer& buffer) {
    buffer.start_load<kCount>(problem_.at<const Element>(array, place, reach_.first),
                              problem_.arrays[array].strides[0], reach_.count, problem_.extents[array],
                              reach_.is_short);
  }

  /// The weight or the bias, from the thread's first column on.
  struct Columns {
    const Strided<1>* array;
    int64_t first;
    int count;
    /// For each chunk that is not whole. Only one of them has any columns.
    Weights rest;
  };

  SUREKERN_DEVICE Columns columns_of(const Strided<1>& array, const Weights& absent) const {
    Columns columns{&array, reach_.first + column_of(0) + (Types::kGates ? locate().first_column : 0),
                    array ? reach_.count - column_of(0) : 0, absent};
    const int step = plan_.lanes * kCount, left = columns.count & (step - 1);
    if (!kGeneral && columns.count > 0 && left > 0 && left < kCount) {
      const Weight* from = computed_here(array.at<const Weight>() + columns.first + (columns.count - left));
      columns.rest = Weights::of_elements([&](int i) { return i < left ? from[i] : Weight{}; });
    }
    return columns;
  }

  SUREKERN_DEVICE Weights chunk_of(const Columns& columns, int chunk) const {
    const Strided<1>& array = *columns.array;
    const int column = chunk * plan_.lanes * kCount, count = columns.count - column;
    Weights loaded = columns.rest;
    if (count >= kCount && (!kGeneral || plan_.has_aligned_columns)) {
      loaded = Weights::load(array.at<const Weight>() + columns.first + column);
    } else if (kGeneral && count > 0) {
      loaded = gather_columns<Weight, kCount>(array.data, array.dtype, array.strides[0],
                                              columns.first + column, count);
    }
    return loaded;
  }

  template <class Values>
  SUREKERN_DEVICE void store(int input, int array, Values values) {
    using Element = typename decltype(values(0))::Element;
    Element* first = problem_.at<Element>(array, locate(), reach_.first);
    BounceBuffer to = buffer(input);
    int count = reach_.count;
    decltype(values(0)) packs[kSpanChunks];
    for_each_chunk([&](int chunk) { packs[chunk] = values(chunk); });
    if (!kGeneral && plan_.joins_rows) {
      const int width = int(problem_.width);
      to = BounceBuffer(memory_ + input * plan_.subwarps * plan_.buffer_bytes[0], thread() % 32, 32);
      for_each_chunk([&](int chunk) {
        to.write_anywhere(subwarp() * width + column_of(chunk), packs[chunk], count - column_of(chunk));
      });
      first = problem_.arrays[array].at<Element>() + (row() - subwarp()) * width;
      count =
          int(greater<int64_t>(lesser<int64_t>(plan_.rows - (row() - subwarp()), plan_.subwarps), 0)) * width;
    } else {
      for_each_chunk([&](int chunk) { to.write(column_of(chunk), packs[chunk]); });
    }
    to.store<kCount>(first, problem_.arrays[array].strides[0], count, reach_.is_short);
  }

  const NormProblem& problem_;
  const NormPlan& plan_;
  const Cluster& cluster_;
  unsigned char* memory_;  // the warp's
  BounceBuffer x_buffer_, second_buffer_;
  Reach reach_;  // of what is in the registers
};

/// Wide totals take more than 64 registers, and their blocks are half the size.
template <class Types, class Weight, bool kGeneral>
__global__ void __launch_bounds__(kNormMaxThreads / Types::kWidening, kGeneral ? 1
                                                                      : Types::kWidening > 1 && Types::kGates
                                                                          ? 3
                                                                          : 2)
    norm_buffered_kernel(const __grid_constant__ NormProblem problem, const __grid_constant__ NormPlan plan) {
  alignas(16) extern __shared__ unsigned char norm_memory[];
  const Cluster cluster(plan.blocks_per_row);
  BufferedSpan<Types, Weight, kGeneral> span(problem, plan, cluster, norm_memory);
  wait_for_earlier_kernels();
  normalise<Types>(problem, plan, cluster, kGeneral ? plan.rounds : 1, span);
}

template <class T>
Status launch_buffered(const NormProblem& problem, const NormPlan& plan, Cuda cuda) {
  return dispatch_kernel_types<T>(problem, [&](auto types, auto weight) {
    using Types = decltype(types);
    using Weight = typename decltype(weight)::type;
    return plan.kernel == NormKernel::general
               ? launch_norm<norm_buffered_kernel<Types, Weight, true>>(problem, plan, cuda)
               : launch_norm<norm_buffered_kernel<Types, T, false>>(problem, plan, cuda);
  });
}

}  // namespace surekern::detail::norm
