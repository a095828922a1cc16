// The passes of filters.h on a GPU.
//
// A cluster shares a row. Each block reads its slice into shared memory once, and each thread owns a run of
// consecutive ids in it, so that a prefix sum over threads is a prefix sum over ids.
#pragma once

#include "surekern/cuda/cluster.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/cuda/shared.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/topp/tuning.h"

namespace surekern::detail {

inline constexpr int kSamplingWarps = kSamplingThreads / 32;

struct SamplingShared {
  /// A value from every warp of the cluster. Exchanges alternate between the two sets: by the time that one
  /// is written again, the barrier of the exchange in between has seen all its readers finish.
  uint64_t exchanged[2][kSamplingMaxBlocks * kSamplingWarps];
  uint32_t bin_counts[kBins];
  /// In two words, because shared memory has no 64-bit atomic addition of its own.
  uint32_t bin_masses_low[kBins], bin_masses_high[kBins];
  uint64_t warp_measures[kSamplingWarps];
  Bin found;
};

template <class T, bool kCached>
class GpuRow {
 public:
  Ranking ranking;
  int32_t vocabulary;

  SUREKERN_DEVICE GpuRow(const T* logits, int64_t stride, int32_t size, const SamplingPlan& plan,
                         SamplingShared& shared, T* slice)
      : vocabulary(size),
        logits_(logits),
        stride_(stride),
        is_aligned_(stride == 1 && reinterpret_cast<uintptr_t>(logits) % 16 == 0),
        cluster_(plan.blocks_per_row),
        run_(plan.thread_chunks * kCount),
        slice_first_(cluster_.rank * kSamplingThreads * run_),
        shared_(shared),
        slice_(slice) {}

  /// Reads the row, and returns its highest logit, or NaN if it holds one.
  SUREKERN_DEVICE float load() {
    if constexpr (kCached) fill_slice();
    cluster_.sync();  // the slice is whole, and every block has started, so it can be written to
    float highest = -kInfinity;
    for_each_chunk([&](const Chunk& chunk, int32_t) { highest = max_or_nan(highest, highest_of(chunk)); });
    highest = warp_reduce(highest, 32, max_or_nan);
    const uint64_t* of_warps = exchange(true, warp_in_cluster(), __float_as_uint(highest));
#pragma unroll 1
    for (int warp = lane(); warp < warps(); warp += 32) {
      highest = max_or_nan(highest, __uint_as_float(uint32_t(of_warps[warp])));
    }
    return warp_reduce(highest, 32, max_or_nan);
  }

  SUREKERN_DEVICE Mass weigh(Depth cut) {
    cut_ = cut;
    own_mass_ = 0;
    if (cut == kKeepAll) {
      for_each_chunk([&](const Chunk& chunk, int32_t) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) own_mass_ += weight(chunk[i]);
      });
    } else {
      const float lowest = ranking.lowest_logit(cut);
      for_each_chunk([&](const Chunk& chunk, int32_t id) {
        if (highest_of(chunk) < lowest) return;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          own_mass_ += ranking.depth(chunk[i], id + i) < cut ? weight(chunk[i]) : 0;
      });
    }
    const Mass through_own = warp_inclusive_sum(own_mass_, lane());
    const Mass* of_warps = exchange(true, warp_in_cluster(), __shfl_sync(kWholeWarp, through_own, 31));
    Mass total = 0, before_warp = 0;
#pragma unroll 1
    for (int warp = lane(); warp < warps(); warp += 32) {
      total += of_warps[warp];
      if (warp < warp_in_cluster()) before_warp += of_warps[warp];
    }
    mass_before_ = warp_sum(before_warp) + through_own - own_mass_;
    return warp_sum(total);
  }

  SUREKERN_DEVICE Depth pick(Mass position) {
    // Unsigned, so a position before this thread's run wraps and fails the test too.
    const unsigned owners = __ballot_sync(kWholeWarp, position - mass_before_ < own_mass_);
    Depth token = 0;
    if (owners != 0) {
      // The owner's warp goes through the owner's run, 32 tokens at a time.
      const int owner = __ffs(owners) - 1;
      position -= __shfl_sync(kWholeWarp, mass_before_, owner);
      const int32_t run_first = own_first() + (owner - lane()) * run_;
      for (int32_t done = 0; done < run_; done += 32) {
        const int32_t id = run_first + done + lane();
        const float logit = done + lane() < run_ ? logit_at(id) : -kInfinity;
        const Depth depth = ranking.depth(logit, id);
        const Mass through = warp_inclusive_sum(depth < cut_ ? weight(logit) : 0, lane());
        if (const unsigned past = __ballot_sync(kWholeWarp, position < through)) {
          token = __shfl_sync(kWholeWarp, depth, __ffs(past) - 1);
          break;
        }
        position -= __shfl_sync(kWholeWarp, through, 31);
      }
    }
    return exchange(owners != 0, 0, token)[0];
  }

  SUREKERN_DEVICE Bin find_bin(const BinQuery& query) {
    const int own_bin = threadIdx.x;
    shared_.bin_counts[own_bin] = shared_.bin_masses_low[own_bin] = shared_.bin_masses_high[own_bin] = 0;
    __syncthreads();  // the bins are empty
    fill_bins(query);
    cluster_.sync();  // every block's bins are full

    uint32_t count = 0;
    Mass mass = 0;
    for (int block = 0; block < cluster_.blocks; ++block) {
      const SamplingShared& theirs = cluster_.in_block(block, shared_);
      count += theirs.bin_counts[own_bin];
      if (query.by_mass) mass += Mass{theirs.bin_masses_high[own_bin]} << 32 | theirs.bin_masses_low[own_bin];
    }
    const uint64_t measure = query.by_mass ? mass : count;
    uint64_t through = warp_inclusive_sum(measure, lane());
    if (lane() == 31) shared_.warp_measures[own_bin / 32] = through;
    __syncthreads();  // every warp's measure is written
    through += warp_sum(lane() < own_bin / 32 ? shared_.warp_measures[lane()] : 0);
    if (through >= query.target && through - measure < query.target) {
      shared_.found = {uint32_t(own_bin), count, through - measure};
    }
    cluster_.sync();  // the answer is written, and no block still reads this one's bins
    return shared_.found;
  }

  /// Writes this block's slice of the probabilities: `scale` times the highest token's, 0 outside the cut.
  SUREKERN_DEVICE void write_probabilities(float* out, int64_t stride, Depth cut, float scale) const {
    const int32_t end = lesser(slice_first_ + kSamplingThreads * run_, vocabulary);
    for (int32_t id = slice_first_ + threadIdx.x; id < end; id += kSamplingThreads) {
      const float logit = logit_at(id);
      out[id * stride] = (ranking.depth(logit, id) < cut ? probability(logit) : 0.0f) * scale;
    }
  }

  SUREKERN_DEVICE bool is_first_thread() const { return cluster_.rank == 0 && threadIdx.x == 0; }

 private:
  static constexpr int kCount = kChunk<T>;
  using Chunk = Pack<T, kCount>;

  static SUREKERN_DEVICE int lane() { return threadIdx.x % 32; }
  SUREKERN_DEVICE int warps() const { return cluster_.blocks * kSamplingWarps; }
  SUREKERN_DEVICE int warp_in_cluster() const { return cluster_.rank * kSamplingWarps + threadIdx.x / 32; }
  SUREKERN_DEVICE int32_t own_first() const { return slice_first_ + threadIdx.x * run_; }

  /// Relative to the highest token's. Where +inf meets a highest logit of +inf, the minimum turns NaN into 0.
  SUREKERN_DEVICE float probability(float logit) const {
    return fast_exp2(fminf(fmaf(logit, 0.5f, -0.5f * ranking.highest) * ranking.exponent_scale, 0.0f));
  }

  SUREKERN_DEVICE Mass weight(float logit) const { return __float2ull_rn(probability(logit) * ranking.unit); }

  static SUREKERN_DEVICE float highest_of(const Chunk& chunk) {
    float highest = chunk[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) highest = max_or_nan(highest, chunk[i]);
    return highest;
  }

  /// Ids past the vocabulary are -inf, which has no weight and ranks last.
  SUREKERN_DEVICE float read_logit(int32_t id) const {
    return id < vocabulary ? to_float(logits_[id * stride_]) : -kInfinity;
  }

  SUREKERN_DEVICE float logit_at(int32_t id) const {
    return kCached ? to_float(slice_[id - slice_first_]) : read_logit(id);
  }

  SUREKERN_DEVICE void fill_slice() {
    const int32_t size = kSamplingThreads * run_;
    const int32_t whole =
        is_aligned_ ? lesser(greater(vocabulary - slice_first_, 0) / kCount * kCount, size) : 0;
    for (int32_t first = threadIdx.x * kCount; first < whole; first += kSamplingThreads * kCount) {
      start_copy(slice_ + first, logits_ + slice_first_ + first);
    }
    constexpr int kInFlight = 8;
    for (int32_t first = whole + threadIdx.x; first < size; first += kSamplingThreads * kInFlight) {
      float logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) logits[i] = read_logit(slice_first_ + first + i * kSamplingThreads);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kSamplingThreads < size)
          slice_[first + i * kSamplingThreads] = from_float<T>(logits[i]);
      }
    }
    finish_copies();
  }

  /// Calls `visit(chunk, its first id)` over this thread's run.
  template <class Visit>
  SUREKERN_DEVICE void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (int32_t id = own_first(); id < own_first() + run_; id += kCount) {
      if constexpr (kCached) {
        visit(Chunk::load(slice_ + (id - slice_first_)), id);
      } else {
        const bool is_whole = is_aligned_ && id + kCount <= vocabulary;
        visit(is_whole ? Chunk::load(logits_ + id) : Chunk::of([&](int i) { return read_logit(id + i); }),
              id);
      }
    }
  }

  SUREKERN_DEVICE void fill_bins(const BinQuery& query) {
    // Neighbours that share a bin are added together, which spares rows full of ties most of their atomics.
    uint32_t bin = 0, count = 0;
    Mass mass = 0;
    const auto flush = [&] {
      if (count != 0) atomicAdd(shared_.bin_counts + bin, count);
      if (mass != 0) {
        const uint32_t low = uint32_t(mass);
        const uint32_t carry = atomicAdd(shared_.bin_masses_low + bin, low) + low < low;
        if (const uint32_t high = uint32_t(mass >> 32) + carry)
          atomicAdd(shared_.bin_masses_high + bin, high);
      }
      count = 0;
      mass = 0;
    };
    const float lowest = ranking.lowest_logit(query.last);
    for_each_chunk([&](const Chunk& chunk, int32_t id) {
      if (highest_of(chunk) < lowest) return;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Depth depth = ranking.depth(chunk[i], id + i);
        if (depth < query.first || depth > query.last) continue;
        const uint32_t next_bin = uint32_t((depth - query.first) >> query.shift);
        if (next_bin != bin) flush();
        bin = next_bin;
        ++count;
        if (query.by_mass) mass += weight(chunk[i]);
      }
    });
    flush();
  }

  /// Each warp that `sends` puts a value in one slot of every block. Returns this block's slots.
  SUREKERN_DEVICE const uint64_t* exchange(bool sends, int slot, uint64_t value) {
    set_ ^= 1;
    if (sends && lane() < cluster_.blocks) cluster_.in_block(lane(), shared_.exchanged[set_][slot]) = value;
    cluster_.sync();  // all values have arrived
    return shared_.exchanged[set_];
  }

  const T* logits_;
  int64_t stride_;
  bool is_aligned_;
  Cluster cluster_;
  int32_t run_, slice_first_;
  SamplingShared& shared_;
  T* slice_;
  int set_ = 0;
  // Of the last weighing.
  Depth cut_;
  Mass mass_before_, own_mass_;
};

}  // namespace surekern::detail
