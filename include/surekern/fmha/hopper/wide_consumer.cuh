// The consumers for heads over 256, whose outputs fill the registers of two warpgroups.
//
// Both have the same 64 queries, and half of the columns each. The first finds the weights, and relays them:
//
//   first    S_j = Q K_j^T   P_j   O_left += P_j V_j   S_(j+1) ...
//   second                               O_right += P_j V_j
//
// Shared memory holds only two tiles of the cache. One is loaded while the other goes through all of this.
#pragma once

#include "surekern/fmha/hopper/scorer.cuh"

namespace surekern::detail::fmha {

template <class T, class Tiles>
class WideConsumer {
 public:
  using Outputs = Accumulator<Tiles::kValueSize / 2>;

  SUREKERN_DEVICE WideConsumer(const HopperParams& params, HopperShared<Tiles>& shared, int number,
                               WaitingSums<Outputs>& waiting)
      : params_(params), shared_(shared), scorer_(params, shared, 0), waiting_(waiting), number_(number) {}

  SUREKERN_DEVICE void run() {
    outputs_.clear();  // or ptxas before CUDA 12.9 serialises the products
    for (Cursor<HopperShared<Tiles>::kWorkStages> cursor;; cursor.advance()) {
      shared_.work_ring.wait_until_full(cursor);
      const QueryTile<Tiles>& work = shared_.work[cursor.stage];
      const int tiles = uniform(work.key_tiles);
      if (tiles == 0) break;
      if (number_ == 0) scorer_.begin_run(work);
#pragma unroll 1
      for (int left = tiles; left > 0; --left) {
        const Rescale rescale = number_ == 0 ? find_weights(work, left == 1) : receive_weights();
        rescale.apply(outputs_);
        start_outputs(left < tiles);
        if (number_ == 0) send_weights(rescale);
        take_outputs();
      }
      end_run<T>(params_.common, work, scorer_.first_row, number_ * Outputs::kColumns, ends_, outputs_,
                 waiting_);
      shared_.work_ring.release(cursor);
    }
  }

 private:
  static constexpr int kChunks = Tiles::kKeys / 16;

  SUREKERN_DEVICE Rescale find_weights(const QueryTile<Tiles>& work, bool is_last_tile) {
    shared_.k_ring.wait_until_full(cursor_);
    scorer_.start_scores(cursor_.stage);
    scorer_.template wait_for_scores<0>();
    if (!Tiles::kIsLatent && leads_warp()) shared_.k_ring.release(cursor_);
    if (is_last_tile) scorer_.release_queries(work);
    const Rescale rescale = scorer_.weigh(work, is_last_tile, weights_);
    ends_ = is_last_tile ? scorer_.end_softmax(work) : RowEnds{};
    return rescale;
  }

  SUREKERN_DEVICE void send_weights(const Rescale& rescale) {
    Barrier& sent = shared_.relay_ring.claim(relay_cursor_);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t* const words = weights_.words + 4 * chunk;
      shared_.relay().weights[chunk][threadIdx.x % 128] = {words[0], words[1], words[2], words[3]};
    }
    shared_.relay().factor_and_ends[threadIdx.x % 128] = {
        threadIdx.x % 2 ? rescale.factors[1] : rescale.factors[0], ends_.kept};
    sent.arrive();
    relay_cursor_.advance();
  }

  SUREKERN_DEVICE Rescale receive_weights() {
    shared_.relay_ring.wait_until_full(relay_cursor_);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 words = shared_.relay().weights[chunk][threadIdx.x % 128];
      __builtin_memcpy(weights_.words + 4 * chunk, &words, sizeof words);
    }
    const float2 rest = shared_.relay().factor_and_ends[threadIdx.x % 128];
    shared_.relay_ring.release(relay_cursor_);
    relay_cursor_.advance();
    ends_ = {rest.y};
    return {bool(__any_sync(kWholeWarp, rest.x != 1)),
            {__shfl_sync(kWholeWarp, rest.x, 0, 2), __shfl_sync(kWholeWarp, rest.x, 1, 2)}};
  }

  SUREKERN_DEVICE auto& value_ring() const { return Tiles::kIsLatent ? shared_.k_ring : shared_.v_ring; }

  SUREKERN_DEVICE void start_outputs(bool adds) {
    value_ring().wait_until_full(cursor_);
    start_product<T>(outputs_, weights_,
                     values().template columns<Outputs::kColumns>(number_ * Outputs::kColumns), adds);
  }

  SUREKERN_DEVICE void take_outputs() {
    wait_for_products<0>();
    pin(outputs_);
    pin(weights_);
    value_ring().release_for_warp(cursor_);
  }

  SUREKERN_DEVICE auto& values() const {
    if constexpr (Tiles::kIsLatent) {
      return shared_.stage(cursor_.stage).k;
    } else {
      return shared_.stage(cursor_.stage).v;
    }
  }

  const HopperParams& params_;
  HopperShared<Tiles>& shared_;
  HopperScorer<T, Tiles> scorer_;
  WaitingSums<Outputs>& waiting_;
  int number_;

  Cursor<Tiles::kStages> cursor_;
  Cursor<1> relay_cursor_;
  Operand16<T, Tiles::kKeys> weights_;
  Outputs outputs_;
  RowEnds ends_;
};

}  // namespace surekern::detail::fmha
