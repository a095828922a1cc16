// The chunked kernel: a block walks an item's chunks on the tensor cores, and its states never leave
// registers.
//
// Each warp owns 16 channels. With one barrier a chunk, three chunks are in the works:
//
//   chunk i + 2 or i + 3    is being copied, and one warp finds its decays
//   chunk i + 1             a few warps find the matrices over its pairs of tokens, which all channels share
//   chunk i                 every warp finds its outputs, and advances its state
#pragma once

#include "surekern/cuda/accumulator_rows.cuh"
#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/quad.cuh"
#include "surekern/scan/delta/chunk.cuh"
#include "surekern/scan/selective/chunk.cuh"

namespace surekern::detail::scan {

/// What a block works on. It stays in shared memory, to spare registers.
struct ChunkedWork : Piece {
  int item, chunks;
  int first_head, heads, first_column, columns;
  /// Of the first token: in q, k, and for each half of the warps in v.
  int64_t q_offset, k_offset, v_offsets[2];
  int value_columns[2];

  SUREKERN_DEVICE bool find(const ScanParams& params, const ChunkedPlan& plan) {
    const ScanProblem& problem = params.problem;
    const int in_group = blockIdx.x % plan.blocks_a_group,
              group = blockIdx.x / plan.blocks_a_group % problem.groups;
    item = blockIdx.x / plan.blocks_a_group / problem.groups;
    if (!Piece::find(params, item)) return false;
    const int head_in_group = in_group / plan.blocks_a_head * plan.block_heads;
    chunks = int(ceil_div<int64_t>(length, kChunkTokens));
    first_head = group * problem.group_heads + head_in_group;
    heads = lesser(problem.group_heads - head_in_group, plan.block_heads);
    first_column = in_group % plan.blocks_a_head * plan.block_columns;
    columns = lesser(params.columns() - first_column, plan.block_columns);
    q_offset = problem.q.offset(index, first, group);
    k_offset = problem.k.offset(index, first, group);
    for (int half = 0; half < 2; ++half) {
      const int head = plan.block_heads == 2 ? half : 0, column = plan.block_heads == 2 ? 0 : 64 * half;
      v_offsets[half] = problem.v.offset(index, first, first_head + head, first_column + column);
      value_columns[half] = head < heads ? lesser(problem.head_size - first_column, columns) - column : 0;
    }
    return true;
  }

  SUREKERN_DEVICE int tokens_in(int chunk) const {
    return chunk + 1 < chunks ? kChunkTokens : int(length - int64_t{chunk} * kChunkTokens);
  }
};

template <class Chunk>
struct ChunkedShared {
  ChunkedWork work;
  ChunkDecays decays[kMostStages][Chunk::kMostHeads];
  typename Chunk::Prepared prepared[2];
  typename Chunk::Scratch scratch;
  /// For each head A, dt_bias and the sum of its steps; and for each channel D.
  float rates[Chunk::kMostHeads], biases[Chunk::kMostHeads], step_sums[Chunk::kMostHeads];
  alignas(8) float skips[kChunkedWarps * kSliceChannels];
  /// Only the plan's stages exist.
  ChunkTiles<Chunk::kEntries> stages[kMostStages];

  static constexpr int bytes(int stages) {
    return aligned_shared_bytes<ChunkedShared>() -
           (kMostStages - stages) * sizeof(ChunkTiles<Chunk::kEntries>);
  }
};

template <class Chunk>
class ChunkedBlock {
 public:
  SUREKERN_DEVICE ChunkedBlock(const ScanParams& params, const ChunkedPlan& plan,
                               ChunkedShared<Chunk>& shared)
      : params_(params),
        problem_(params.problem),
        plan_(plan),
        shared_(shared),
        work_(shared.work),
        warp_(uniform(threadIdx.x / 32)) {}

  SUREKERN_DEVICE void run() {
    const bool has_channels = own_head() < work_.heads && own_column() < work_.first_column + work_.columns;
    Scalars next = load_scalars(0);
    if constexpr (kIsSelective) load_parameters(has_channels);
    if (has_channels) load_state();
    const int stages = plan_.stages;
    // The stage of the chunk before, which the new one takes.
    int free_stage = 0;
#pragma unroll 1
    for (int chunk = 1 - stages; chunk < work_.chunks; ++chunk) {
      stages == kMostStages ? finish_copy_groups<kMostStages - 3>() : finish_copy_groups<kFewestStages - 3>();
      __syncthreads();
      const auto after = [&](int stage) { return stage + 1 == stages ? 0 : stage + 1; };
      const int stage = after(free_stage), newest = chunk + stages - 1;
      if (newest < work_.chunks) {
        start_copies(shared_.stages[free_stage], newest);
        find_decays(shared_.decays[free_stage], next, newest);
        next = load_scalars(newest + 1);
      }
      end_copy_group();
      if (chunk + 1 >= 0 && chunk + 1 < work_.chunks) {
        Chunk::prepare(shared_.prepared[(chunk + 1) % 2], shared_.scratch, shared_.stages[after(stage)],
                       shared_.decays[after(stage)], work_.heads, params_, warp_);
      }
      if (chunk >= 0 && has_channels) advance(stage, chunk);
      free_stage = stage;
    }
    if (has_channels) store_state();
  }

 private:
  using T = typename Chunk::T;
  using Tiles = ChunkTiles<Chunk::kEntries>;
  static constexpr bool kIsSelective = Chunk::kRule == Rule::selective;

  /// Of a lane's token, read a chunk early.
  struct Scalars {
    Unconverted step, beta;
  };

  /// A chunk of an array, for tile.cuh.
  struct Source {
    const Strided<4>& array;
    int64_t offset;

    SUREKERN_DEVICE const T* row(int token) const {
      return static_cast<const T*>(array.data) + (offset + token * row_stride());
    }
    SUREKERN_DEVICE int64_t row_stride() const { return array.strides[1]; }
    SUREKERN_DEVICE int64_t column_stride() const { return array.strides[3]; }
  };

  SUREKERN_DEVICE bool pairs_heads() const { return kIsSelective && plan_.block_heads == 2; }
  SUREKERN_DEVICE int own_head() const { return pairs_heads() ? warp_ / 4 : 0; }
  SUREKERN_DEVICE int own_column() const {
    return work_.first_column + kSliceChannels * (pairs_heads() ? warp_ % 4 : warp_);
  }
  SUREKERN_DEVICE bool finds_decays() const {
    return unsigned(Chunk::head_of_decays(warp_)) < unsigned(work_.heads);
  }

  /// Each warp reads only what it has written itself.
  SUREKERN_DEVICE void load_parameters(bool has_channels) const {
    const int lane = threadIdx.x % 32, head = Chunk::head_of_decays(warp_), column = own_column() + lane;
    if (finds_decays() && lane == 0) {
      shared_.rates[head] = finite_rate(problem_.A.real(work_.first_head + head));
      shared_.biases[head] = problem_.dt_bias ? problem_.dt_bias.real(work_.first_head + head) : 0;
      shared_.step_sums[head] = 0;
    }
    if (problem_.D && has_channels && lane < kSliceChannels) {
      shared_.skips[kSliceChannels * warp_ + lane] =
          column < problem_.head_size ? problem_.D.real(work_.first_head + own_head(), column) : 0;
    }
  }

  SUREKERN_DEVICE void load_state() {
    const int column = own_column();
#pragma unroll
    for (int i = 0; i < slice_.state.kCount; ++i) {
      slice_.state.values[i] = kIsSelective ? 0
                                            : empty_state(problem_, column + Block::row(Block::half_of(i)),
                                                          Block::column_of(i) + Block::first_column());
    }
    if (!work_.from) return;
    slice_.load(*work_.from, work_.from->offset(work_.row, work_.first_head + own_head(), column),
                problem_.head_size - column, problem_.state_size);
  }

  SUREKERN_DEVICE void store_state() {
    const int head = work_.first_head + own_head(), column = own_column();
    if (work_.to)
      slice_.store(*work_.to, work_.to->offset(work_.row_out, head, column), params_.columns() - column,
                   problem_.state_size);
    if (kIsSelective && params_.finds_transitions && column == 0 && threadIdx.x % 32 == 0) {
      params_.schedule.step_sums[int64_t{work_.item} * problem_.heads + head] = shared_.step_sums[own_head()];
    }
  }

  SUREKERN_DEVICE Scalars load_scalars(int chunk) const {
    const int64_t token = int64_t{chunk} * kChunkTokens + threadIdx.x % 32;
    if (!finds_decays() || token >= work_.length) return {};
    const auto element = [&](const Strided<3>& array) {
      const int64_t offset =
          array.offset(work_.index, work_.first + token, work_.first_head + Chunk::head_of_decays(warp_));
      return array ? Unconverted::load(array.data, array.dtype, offset) : Unconverted{};
    };
    return {element(problem_.step), kIsSelective ? Unconverted{} : element(problem_.beta)};
  }

  SUREKERN_DEVICE void find_decays(ChunkDecays* decays, Scalars scalars, int chunk) const {
    if (!finds_decays()) return;
    const int head = Chunk::head_of_decays(warp_), lane = threadIdx.x % 32;
    float step = scalars.step.value(problem_.step.dtype);
    if constexpr (kIsSelective) {
      step = lane < work_.tokens_in(chunk) ? step_size<GpuMath>(problem_, step + shared_.biases[head]) : 0;
      decays[head].fill(step * shared_.rates[head], step);
      if (!params_.finds_transitions) return;
      const float sum = warp_sum(step);
      if (lane == 0) shared_.step_sums[head] += sum;
    } else {
      decays[head].fill(step, scalars.beta.value(problem_.beta.dtype));
    }
  }

  SUREKERN_DEVICE void start_copies(Tiles& tiles, int chunk) const {
    const int tokens = work_.tokens_in(chunk);
    const auto fill = [&](auto& tile, const Strided<4>& array, int64_t offset, int columns, bool copies) {
      const Source source{array, offset + int64_t{chunk} * kChunkTokens * array.strides[1]};
      copies ? start_copying_rows<kChunkedThreads, true>(tile, source, 0, {0, tokens, columns}, threadIdx.x)
             : gather_rows<kChunkedThreads, T>(tile, source, 0, {0, tokens, columns}, threadIdx.x);
    };
    fill(tiles.k, problem_.k, work_.k_offset, problem_.state_size, plan_.copies_k);
    if (!params_.finds_transitions)
      fill(tiles.q, problem_.q, work_.q_offset, problem_.state_size, plan_.copies_q);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      fill(tiles.v[half], problem_.v, work_.v_offsets[half], work_.value_columns[half], plan_.copies_v);
    if (kIsSelective && problem_.gate && int(threadIdx.x % 32) < tokens && own_head() < work_.heads &&
        own_column() < problem_.head_size)
      prefetch_to_l2(first_of<const T>(problem_.gate, chunk) + threadIdx.x % 32 * problem_.gate.strides[1]);
  }

  /// The warp's first channel, at the chunk's first token.
  template <class Element>
  SUREKERN_DEVICE Element* first_of(const Strided<4>& array, int chunk) const {
    return array.at<Element>(work_.index, work_.first + int64_t{chunk} * kChunkTokens,
                             work_.first_head + own_head(), own_column());
  }

  SUREKERN_DEVICE void advance(int stage, int chunk) {
    Tiles& tiles = shared_.stages[stage];
    auto& v = tiles.v[warp_ / 4];
    const int column = warp_ % 4 * kSliceChannels;
    Chunk::advance(slice_, shared_.prepared[chunk % 2], tiles, v, column, shared_.decays[stage][own_head()],
                   own_head(), params_, [&](Block(&y)[kHalves]) {
                     if (kIsSelective && problem_.D) add_skips(y, v, column);
                     if (kIsSelective && problem_.gate) apply_gates(y, chunk);
                     store_outputs(y, chunk);
                   });
  }

  template <class ValueTile>
  SUREKERN_DEVICE void add_skips(Block (&y)[kHalves], ValueTile& v, int column) const {
    const float* const skips = shared_.skips + kSliceChannels * warp_ + Block::first_column();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto x = Fragment<T>::load(v, 16 * half, column);
      y[half] = block_of([&](int i) { return fmaf(skips[Block::column_of(i)], x[i], y[half].values[i]); });
    }
  }

  SUREKERN_DEVICE void apply_gates(Block (&y)[kHalves], int chunk) const {
    const Strided<4>& gate = problem_.gate;
    const T* const first =
        first_of<const T>(gate, chunk) + gate.offset(0, Block::row(0), 0, Block::first_column());
    const int tokens = work_.tokens_in(chunk) - Block::row(0),
              columns = problem_.head_size - own_column() - Block::first_column();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      y[half] =
          y[half] * block_of([&](int i) {
            const int token = 16 * half + 8 * Block::half_of(i), column = Block::column_of(i);
            return silu(token < tokens && column < columns ? to_float(first[gate.offset(0, token, 0, column)])
                                                           : 0);
          });
    }
  }

  SUREKERN_DEVICE void store_outputs(const Block (&y)[kHalves], int chunk) const {
    const Strided<4>& out = problem_.out;
    T* const first = first_of<T>(out, chunk) + Block::row(0) * out.strides[1];
    const int tokens = work_.tokens_in(chunk) - Block::row(0), columns = problem_.head_size - own_column();
    const auto for_each_row = [&](auto store) {
#pragma unroll
      for (int row = 0; row < 2 * kHalves; ++row) {
        store(first + 8 * row * out.strides[1], 8 * row < tokens ? columns : 0, [&](int eight) {
          const float* const pair = y[row / 2].values + 4 * eight + row % 2 * 2;
          return pack_pair<T>(pair[0], pair[1]);
        });
      }
    };
    if (plan_.stores_wide) {
      for_each_row([&](T* to, int count, auto word) { store_row_wide<kSliceChannels>(to, count, word); });
    } else {
      for_each_row([&](T* to, int count, auto word) {
        store_row_narrow<kSliceChannels>(to, out.strides[3], count, word);
      });
    }
  }

  const ScanParams& params_;
  const ScanProblem& problem_;
  const ChunkedPlan& plan_;
  ChunkedShared<Chunk>& shared_;
  const ChunkedWork& work_;
  const int warp_;
  StateSlice<T, Chunk::kEntries> slice_;
};

template <class Chunk>
__global__ void __launch_bounds__(kChunkedThreads, Chunk::kResidentBlocks)
    chunked_scan_kernel(const __grid_constant__ ScanParams params, const __grid_constant__ ChunkedPlan plan) {
  auto& shared = aligned_shared<ChunkedShared<Chunk>>();
  const ChunkedWork& work = shared.work;
  wait_for_earlier_kernels();
  if (!__syncthreads_or(threadIdx.x == 0 && shared.work.find(params, plan))) return;
  if (!work.is_blank) return ChunkedBlock<Chunk>(params, plan, shared).run();
  work.fill_outputs(params.problem, work.first_head * params.problem.head_size + work.first_column,
                    work.heads * work.columns, kChunkedThreads);
}

template <template <class, int> class Chunk, class T>
Status launch_chunked(const ScanParams& params, Cuda cuda) {
  return dispatch_chunked_size(params.problem.state_size, [&](auto entries) -> Status {
    using Sized = Chunk<T, decltype(entries)::value>;
    using Shared = ChunkedShared<Sized>;
    static_assert(Shared::bytes(kFewestStages) <= chunked_shared_bytes(Sized::kEntries, kFewestStages));
    KernelFacts facts;
    SUREKERN_TRY(kernel_facts<chunked_scan_kernel<Sized>>(facts));
    const ChunkedPlan plan = plan_chunked(params, facts.gpu, Sized::kResidentBlocks, Shared::bytes);
    return launch<chunked_scan_kernel<Sized>>({plan.blocks, kChunkedThreads, Shared::bytes(plan.stages)},
                                              cuda, params, plan);
  });
}

}  // namespace surekern::detail::scan
