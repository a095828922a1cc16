// A consumer: one multiplying warpgroup of the Hopper kernel, which owns 64 queries of each tile.
//
// Step j starts S_j = Q K_j^T and O += P_(j-1) V_(j-1), then finds P_j while another consumer's products are
// on the tensor cores (ping-pong). The steps go on from one run into the next. A step is one chain of
// dependent work, so every branch in it costs about a percent.
#pragma once

#include "surekern/fmha/hopper/scorer.cuh"

namespace surekern::detail::fmha {

template <class T, class Tiles>
class HopperConsumer {
 public:
  using Outputs = Accumulator<Tiles::kValueSize>;

  SUREKERN_DEVICE HopperConsumer(const HopperParams& params, HopperShared<Tiles>& shared, int number,
                                 WaitingSums<Outputs>& waiting)
      : params_(params),
        shared_(shared),
        scorer_(params, shared, number),
        turns_(number),
        waiting_(waiting) {}

  SUREKERN_DEVICE void run() {
    outputs_.clear();  // or ptxas before CUDA 12.9 serialises the products
    if (begin_run()) work_through_runs();
    turns_.finish();
  }

 private:
  using Weights = Operand16<T, Tiles::kKeys>;
  using WorkCursor = Cursor<HopperShared<Tiles>::kWorkStages>;

  SUREKERN_DEVICE void work_through_runs() {
    start_scores();
    turns_.pass();
    take_scores<0>();
    weigh(weights_);

    bool has_outputs = false;
    while (true) {
      const bool ends_run = tiles_left_ == 0;
      if (ends_run) {
        work_cursor_.advance();
        if (!begin_run()) break;
      }
      start_scores();
      start_outputs(has_outputs);
      turns_.pass();
      const RowEnds ends = ends_run ? scorer_.end_softmax(work_at(finished())) : RowEnds{};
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
      has_outputs = !ends_run;
      if (ends_run) {
        finish(ends);
      } else {
        rescale.apply(outputs_);
      }
    }
    start_outputs(has_outputs);
    const RowEnds ends = scorer_.end_softmax(work_at(finished()));
    take_outputs();
    finish(ends);
  }

  SUREKERN_DEVICE const QueryTile<Tiles>& work_at(WorkCursor cursor) const {
    return shared_.work[cursor.stage];
  }

  /// The run before the present one.
  SUREKERN_DEVICE WorkCursor finished() const {
    return {(work_cursor_.stage - 1) % HopperShared<Tiles>::kWorkStages};
  }

  /// False if there is none left.
  SUREKERN_DEVICE bool begin_run() {
    shared_.work_ring.wait_until_full(work_cursor_);
    tiles_left_ = uniform(work_at(work_cursor_).key_tiles);
    if (tiles_left_ == 0) return false;
    scorer_.begin_run(work_at(work_cursor_));
    return true;
  }

  SUREKERN_DEVICE void start_scores() {
    shared_.k_ring.wait_until_full(k_cursor_);
    turns_.wait();
    scorer_.start_scores(k_cursor_.stage);
  }

  template <int kLaterProducts>
  SUREKERN_DEVICE void take_scores() {
    scorer_.template wait_for_scores<kLaterProducts>();
    shared_.k_ring.release_for_warp(k_cursor_, stages_of<Tiles>(params_));
    if (--tiles_left_ == 0) scorer_.release_queries(work_at(work_cursor_));
  }

  SUREKERN_DEVICE Rescale weigh(Weights& weights) {
    return scorer_.weigh(work_at(work_cursor_), tiles_left_ == 0, weights);
  }

  SUREKERN_DEVICE void start_outputs(bool adds) {
    shared_.v_ring.wait_until_full(v_cursor_);
    start_product<T>(outputs_, weights_, shared_.stage(v_cursor_.stage).v, adds);
  }

  SUREKERN_DEVICE void take_outputs() {
    wait_for_products<0>();
    pin(outputs_);
    pin(weights_);
    shared_.v_ring.release_for_warp(v_cursor_, stages_of<Tiles>(params_));
  }

  SUREKERN_DEVICE void finish(RowEnds ends) {
    end_run<T>(params_.common, work_at(finished()), scorer_.first_row, 0, ends, outputs_, waiting_);
    shared_.work_ring.release(finished());
  }

  const HopperParams& params_;
  HopperShared<Tiles>& shared_;
  HopperScorer<T, Tiles> scorer_;
  Turns<Tiles::kConsumers> turns_;
  WaitingSums<Outputs>& waiting_;

  WorkCursor work_cursor_;
  Cursor<Tiles::kStages> k_cursor_, v_cursor_;
  int tiles_left_;

  Weights weights_;
  Outputs outputs_;
};

}  // namespace surekern::detail::fmha
