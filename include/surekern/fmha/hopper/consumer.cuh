// A consumer: one multiplying warpgroup of the Hopper kernel, which owns 64 queries of each item.
//
// Step j starts S_j = Q K_j^T and O += P_(j-1) V_(j-1), then finds P_j while another consumer's products are
// on the tensor cores (ping-pong). The steps run on from one item into the next. A step is one chain of
// dependent work, so every branch in it costs about a percent.
#pragma once

#include "surekern/cuda/wgmma.cuh"
#include "surekern/fmha/epilogue.cuh"
#include "surekern/fmha/hopper/shared.cuh"
#include "surekern/fmha/scores.cuh"

namespace surekern::detail::fmha {

template <class T, class Tiles>
class HopperConsumer {
 public:
  using Runs = EarlierRuns<Accumulator<Tiles::kValueSize>>;

  SUREKERN_DEVICE HopperConsumer(const HopperParams& params, HopperShared<Tiles>& shared, int number,
                                 typename Runs::Memory& runs)
      : params_(params.common),
        cap_series_(params.cap_series),
        shared_(shared),
        number_(number),
        first_row_(uniform(64 * number + int(threadIdx.x) % 128 / 32 * 16)),
        turns_(number),
        earlier_runs_(runs) {}

  SUREKERN_DEVICE void run() {
    outputs_.clear();  // or ptxas before CUDA 12.9 serialises the products
    if (begin_item()) work_through_items();
    turns_.finish();
  }

 private:
  using Weights = Operand16<T, Tiles::kKeys>;
  using WorkCursor = Cursor<HopperShared<Tiles>::kWorkStages>;

  SUREKERN_DEVICE void work_through_items() {
    start_scores();
    turns_.pass();
    take_scores<0>();
    weigh(weights_);

    WorkCursor finished;
    RowEnds ends;
    bool has_outputs = false;
    while (true) {
      const bool ends_item = tiles_left_ == 0;
      if (ends_item) {
        finished = work_cursor_;
        work_cursor_.advance();
        if (!begin_item()) break;
      }
      start_scores();
      start_outputs(has_outputs);
      turns_.pass();
      if (ends_item) ends = end_softmax(finished);
      take_scores<1>();
      Rescale rescale;
      if constexpr (Tiles::kOverlapsSoftmax) {
        Weights next;
        rescale = weigh(next);
        take_outputs();
        weights_ = next;
      } else {
        take_outputs();
        rescale = weigh(weights_);
      }
      has_outputs = !ends_item;
      if (ends_item) {
        end_item(finished, ends);
      } else {
        prepare_outputs(rescale);
      }
    }
    start_outputs(has_outputs);
    ends = end_softmax(finished);
    take_outputs();
    end_item(finished, ends);
  }

  /// False if there is none left.
  SUREKERN_DEVICE bool begin_item() {
    shared_.work_ring.wait_until_full(work_cursor_);
    const QueryTile& work = shared_.work[work_cursor_.stage];
    tiles_left_ = uniform(work.key_tiles);
    if (tiles_left_ == 0) return false;
    first_key_ = uniform(work.last_tile_key);
    open_ = uniform(work.visible_to_all(first_row_, 16));
    if constexpr (Tiles::kOptions) {
      // What padding holds must not decide how its neighbours round.
      const bool may_use_series = cap_series_.applies() && uniform(work.queries) >= first_row_ + 16;
      by_series_ = may_use_series ? open_.within(uniform(work.clear)) : Interval<int>{};
    }
    shared_.q_rings[number_].wait_until_full(q_cursor_);
    return true;
  }

  SUREKERN_DEVICE void start_scores() {
    shared_.k_ring.wait_until_full(k_cursor_);
    turns_.wait();
    start_product_transposed<T>(scores_, shared_.q[number_][q_cursor_.stage], shared_.k[k_cursor_.stage]);
  }

  template <int kLaterProducts>
  SUREKERN_DEVICE void take_scores() {
    wait_for_products<kLaterProducts>();
    pin(scores_);
    shared_.k_ring.release_for_warp(k_cursor_);
    if (--tiles_left_ == 0) shared_.q_rings[number_].release_for_warp(q_cursor_);
  }

  SUREKERN_DEVICE Rescale weigh(Weights& weights) {
    const int first_key = first_key_;
    first_key_ -= Tiles::kKeys;
    if constexpr (Tiles::kOptions) {
      if (by_series_.covers({first_key, first_key + Tiles::kKeys}) && softmax_.is_settled()) {
        if (cap_series_.try_weighing(scores_, softmax_, weights)) return {};
        by_series_ = {};  // the item's other tiles would probably fail too
      }
    }
    finish_scores<Tiles::kOptions>(scores_, params_, shared_.work[work_cursor_.stage], first_row_, first_key,
                                   open_);
    return softmax_.weigh(scores_, unit(), weights);
  }

  /// For the tile that has just been weighed.
  SUREKERN_DEVICE void prepare_outputs(Rescale rescale) {
    const KeyRuns<T, Tiles> runs(shared_.work[work_cursor_.stage]);
    const bool starts_run = runs.starts_at(tiles_left_);
    rescale.is_needed |= starts_run;  // so that one branch skips both
    if (!rescale.is_needed) return;
    rescale.apply(outputs_);
    if (!starts_run) return;
    softmax_.lead(earlier_runs_, unit());
    earlier_runs_.take(outputs_, runs.is_in_first(tiles_left_ + 1));
  }

  SUREKERN_DEVICE bool has_earlier_runs(WorkCursor cursor) const {
    return KeyRuns<T, Tiles>(shared_.work[cursor.stage]).are_several();
  }

  SUREKERN_DEVICE void start_outputs(bool adds) {
    shared_.v_ring.wait_until_full(v_cursor_);
    start_product<T>(outputs_, weights_, shared_.v[v_cursor_.stage], adds);
  }

  SUREKERN_DEVICE void take_outputs() {
    wait_for_products<0>();
    pin(outputs_);
    pin(weights_);
    shared_.v_ring.release_for_warp(v_cursor_);
  }

  SUREKERN_DEVICE RowEnds end_softmax(WorkCursor cursor) {
    const RowEnds ends(softmax_, unit(), params_, shared_.work[cursor.stage]);
    if (has_earlier_runs(cursor)) softmax_.lead(earlier_runs_, unit());
    softmax_ = {};
    return ends;
  }

  SUREKERN_DEVICE void end_item(WorkCursor cursor, RowEnds ends) {
    if (has_earlier_runs(cursor)) earlier_runs_.give_back(outputs_);
    store_results<T, Tiles::kOptions>(params_, shared_.work[cursor.stage], first_row_, ends, outputs_);
    shared_.work_ring.release(cursor);
  }

  SUREKERN_DEVICE float unit() const {
    return Tiles::kOptions ? params_.softmax_unit() : params_.problem.score.unit;
  }

  const TensorCoreParams& params_;
  const CapSeries& cap_series_;
  HopperShared<Tiles>& shared_;
  int number_;
  int first_row_;  // this warp's, in the item
  Turns<Tiles::kConsumers> turns_;

  WorkCursor work_cursor_;
  Cursor<Tiles::kQueryStages> q_cursor_;
  Cursor<Tiles::kStages> k_cursor_, v_cursor_;
  int tiles_left_, first_key_;
  Interval<int> open_;       // all of the warp's queries see these keys
  Interval<int> by_series_;  // and these may be soft-capped by the polynomial

  Accumulator<Tiles::kKeys> scores_;
  Weights weights_;
  Accumulator<Tiles::kValueSize> outputs_;
  Runs earlier_runs_;
  OnlineSoftmax softmax_;
};

}  // namespace surekern::detail::fmha
