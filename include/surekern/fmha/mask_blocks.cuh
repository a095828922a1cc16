// A summary of a dense mask, block by block. Attention skips the blocks that it hides, and reads it only in
// those where it changes a score.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/fmha/mask_spans.cuh"

namespace surekern::detail::fmha {

enum MaskFlags : unsigned { kShowsAKey = 1, kChangesAScore = 2, kBothFlags = 3 };

/// A byte of flags for each block, as (batch, H, blocks of rows, blocks of keys), broadcast as the mask is.
struct MaskBlocks {
  Strided<4> flags;
  int64_t count = 0;
  int key_blocks = 0;
  /// Where all of a sequence's rows share the mask, as with padding, each sequence's span. Otherwise null.
  MaskSpan* spans = nullptr;

  MaskBlocks() = default;
  MaskBlocks(const AttentionProblem& problem, void* memory)
      : key_blocks(int(ceil_div<int64_t>(problem.k_length, kMaskBlockKeys))) {
    flags.data = static_cast<MaskSpan*>(memory) + problem.batch;
    if (problem.mask.strides[1] == 0 && problem.mask.strides[2] == 0) spans = static_cast<MaskSpan*>(memory);
    flags.strides[3] = 1;
    const int64_t row_blocks = ceil_div<int64_t>(problem.q_length, kMaskBlockRows);
    count = number_mask_places(problem.mask, {problem.batch, problem.heads, row_blocks}, key_blocks, flags);
  }

  /// By a whole warp, for up to 32 blocks. A lane looks at the first entries of each, which settles those of
  /// a bias.
  template <class Entry>
  SUREKERN_DEVICE void summarise(const AttentionProblem& problem, int64_t first, int blocks) const {
    const int lane = threadIdx.x % 32;
    const Corner<Entry> own = corner_of<Entry>(problem, first + lesser(lane, blocks - 1));
    unsigned found =
        blocks > 1 ? flags_of<Entry>(MaskChunk<Entry>::load(own.entry, problem.mask.strides[3], own.keys))
                   : 0;
    for (unsigned open = __ballot_sync(kWholeWarp, lane < blocks && found != kBothFlags); open;
         open &= open - 1) {
      const int other = __ffs(open) - 1;
      const unsigned its = read_block<Entry>(
          problem.mask, {from_lane(own.entry, other), __shfl_sync(kWholeWarp, own.rows, other),
                         __shfl_sync(kWholeWarp, own.keys, other)});
      if (lane == other) found = its;
    }
    if (lane < blocks) flags.at<uint8_t>()[first + lane] = uint8_t(found);
  }

  /// Over some rows of some heads, and some keys. None of them is empty.
  SUREKERN_DEVICE unsigned of(int index, Interval<int> heads, Interval<int> rows, Interval<int> keys) const {
    const unsigned first_row = unsigned(rows.begin) / kMaskBlockRows;
    const unsigned last_row = flags.strides[2] == 0 ? first_row : unsigned(rows.end - 1) / kMaskBlockRows;
    const unsigned first_key = unsigned(keys.begin) / kMaskBlockKeys,
                   last_key = unsigned(keys.end - 1) / kMaskBlockKeys;
    unsigned found = 0;
#pragma unroll 1
    for (int head = heads.begin; head < (flags.strides[1] == 0 ? heads.begin + 1 : heads.end); ++head) {
      const uint8_t* row = flags.at<const uint8_t>(index, head, first_row);
#pragma unroll 2
      for (unsigned block = first_row; block <= last_row; ++block, row += key_blocks)
        found |= row[first_key] | row[last_key];
    }
    return found;
  }

 private:
  /// A block's first entry, and its size.
  template <class Entry>
  struct Corner {
    const Entry* entry;
    int rows, keys;
  };

  template <class Entry>
  SUREKERN_DEVICE Corner<Entry> corner_of(const AttentionProblem& problem, int64_t number) const {
    const MaskPlace place = mask_place_of(flags, number);
    const int row = int(place.of[2]) * kMaskBlockRows, key = int(place.rest) * kMaskBlockKeys;
    return {problem.mask.at<const Entry>(place.of[0], place.of[1], row, key),
            problem.mask.strides[2] == 0 ? 1 : lesser(int(problem.q_length) - row, kMaskBlockRows),
            lesser(int(problem.k_length) - key, kMaskBlockKeys)};
  }

  /// By a whole warp. Lanes past the edge read again what others do.
  template <class Entry>
  static SUREKERN_DEVICE unsigned read_block(const Strided<4>& mask, Corner<Entry> block) {
    constexpr int kCount = 16 / sizeof(Entry), kRowLanes = kMaskBlockKeys / kCount, kInFlight = 8;
    const int lane = threadIdx.x % 32,
              key = lane % kRowLanes * kCount < block.keys ? lane % kRowLanes * kCount : 0;
    unsigned found = 0;
#pragma unroll 1
    for (int first = 0; first < block.rows && found != kBothFlags; first += kInFlight * 32 / kRowLanes) {
      const auto chunk = [&](int i) {
        return block.entry +
               mask.offset(0, 0, lesser(first + (32 * i + lane) / kRowLanes, block.rows - 1), key);
      };
      if (MaskChunk<Entry>::is_whole(chunk(0), mask.strides[3], block.keys - key) &&
          mask.strides[2] % kCount == 0) {
        uint4 chunks[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) chunks[i] = *reinterpret_cast<const uint4*>(chunk(i));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) found |= flags_of<Entry>(chunks[i]);
      } else {
#pragma unroll 2
        for (int i = 0; i < kInFlight; ++i)
          found |= flags_of<Entry>(MaskChunk<Entry>::load(chunk(i), mask.strides[3], block.keys - key));
      }
      found = __reduce_or_sync(kWholeWarp, found);
    }
    return found;
  }

  template <class Entry>
  static SUREKERN_DEVICE unsigned flags_of(uint4 words) {
    const auto chunk = bit_cast<MaskChunk<Entry>>(words);
    bool shows = false, changes = false;
#pragma unroll
    for (int i = 0; i < 16 / int(sizeof(Entry)); ++i) {
      const float term = ScoreRule::mask_term(chunk.entries[i]);
      shows |= term != -kInfinity;
      changes |= term != 0;
    }
    return shows * kShowsAKey | changes * kChangesAScore;
  }
};

/// Each warp takes `blocks_each` blocks, or after those a span. A template only so that several units may
/// define it.
template <int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 6)
    summarise_mask_kernel(const __grid_constant__ AttentionProblem problem,
                          const __grid_constant__ MaskBlocks blocks, int blocks_each, int64_t block_warps,
                          int* counter) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32, first = warp * blocks_each;
  const int64_t span = warp - block_warps;
  wait_for_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x == 0) *counter = 0;
  dispatch_mask(problem.mask.dtype, [&](auto type) {
    using Entry = typename decltype(type)::type;
    if (span < 0)
      return blocks.summarise<Entry>(problem, first, int(lesser<int64_t>(blocks.count - first, blocks_each)));
    if (!blocks.spans || span >= problem.batch) return;
    const MaskSpan found = summarise_mask_row(problem.mask.at<const Entry>(span), problem.mask.strides[3],
                                              int(problem.k_length));
    if (threadIdx.x % 32 == 0) blocks.spans[span] = found;
  });
}

template <int kWarps = 4>
Status summarise_mask(const AttentionProblem& problem, const MaskBlocks& blocks, int* counter,
                      const GpuFacts& gpu, Cuda cuda) {
  const int blocks_each = int(lesser<int64_t>(blocks.count / (48 * gpu.multiprocessors) + 1, 32));
  const int64_t block_warps = ceil_div<int64_t>(blocks.count, blocks_each),
                warps = block_warps + (blocks.spans ? problem.batch : 0);
  return launch<summarise_mask_kernel<kWarps>>({ceil_div<int64_t>(warps, kWarps), 32 * kWarps}, cuda, problem,
                                               blocks, blocks_each, block_warps, counter);
}

}  // namespace surekern::detail::fmha
