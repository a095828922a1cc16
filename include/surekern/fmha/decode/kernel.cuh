// The attention kernel for a few queries a sequence, on every GPU from sm_80 on. See shape.h for who does
// what.
//
// Its speed is that of reading the cache. Each warp copies its own tiles a few steps ahead, and works on
// those of its whole team; a team of one, as in plain decoding, waits for nobody.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/fmha/decode/loader.cuh"
#include "surekern/fmha/decode/merge.cuh"
#include "surekern/fmha/decode/products.cuh"
#include "surekern/fmha/means.cuh"
#include "surekern/fmha/scores.cuh"

namespace surekern::detail::fmha {

/// One warp's work on one sequence.
template <class T, class Tiles>
class DecodingWarp {
  using Products = DecodingProducts<T, Tiles>;
  using Scores = typename Products::Scores;

 public:
  using Stages = KeysAndValues<typename Products::Tile>[Tiles::kStages];
  using Runs = EarlierRuns<typename Products::Outputs>;

  SUREKERN_DEVICE DecodingWarp(const DecodingParams& params, const Sequence& sequence, int kv_head,
                               int first_row, typename Runs::Memory& runs)
      : params_(params),
        problem_(params.problem),
        shape_(params.plan.shape),
        sequence_(sequence),
        kv_head_(kv_head),
        first_row_(first_row),
        earlier_runs_(runs) {}

  /// Brings 32 of the first keys and values into L2. A step is left out between tiles, so that memory is not
  /// idle while they are copied.
  SUREKERN_DEVICE void prefetch(int first_key, int steps) const {
    const int lane = threadIdx.x % 32, step = lane / Tiles::kKeys * 2;
    const int key = first_key + (step * shape_.team_warps + member()) * Tiles::kKeys + lane % Tiles::kKeys;
    if (step >= steps || key >= int(sequence_.keys.end)) return;
    const PageTable& table = problem_.pages;
    const Divisor& by_size = params_.plan.by_page_size;
    const int64_t page =
        table ? load_index(table.entries, table.entries.offset(sequence_.index, by_size.quotient(key)))
              : sequence_.index;
    if (table && !table.is_page(page)) return;
    for (const Strided<4>* cache : {&problem_.k, &problem_.v}) {
      prefetch_to_l2(cache->at<const typename Tiles::Stored>(page, by_size.remainder(key), kv_head_),
                     Tiles::kRowBytes, evict_first());
    }
  }

  /// `steps` stays in shared memory, to spare a register.
  SUREKERN_DEVICE void attend(Stages* stages, int first_key, const int& steps) {
    const int step_keys = shape_.team_warps * Tiles::kKeys, warp = threadIdx.x / 32;
    Loader loader = loader_from(first_key);
    load_queries();  // while the first table entries come
    finish_copies();
#pragma unroll 1
    for (int step = 0; step < Tiles::kStages - 1; ++step) {
      if (step < steps) loader.start_next(stages[warp][step]);
      end_copy_group();
    }
    outputs_.clear();

    const bool has_queries = first_row_ < int(sequence_.queries) * shape_.group;
    int stage = 0, free_stage = Tiles::kStages - 1;
#pragma unroll 1
    for (int left = steps; left > 0; --left, first_key += step_keys) {
      if constexpr (Tiles::kStages > 1) finish_copy_groups<Tiles::kStages - 2>();
      for_any_of_team(false);  // the last step's tiles have been read, and this one's are whole if begun
      if (left >= Tiles::kStages) loader.start_next(stages[warp][free_stage]);
      end_copy_group();
      if constexpr (Tiles::kStages == 1) {
        finish_copies();
        for_any_of_team(false);  // they are whole
      }
#pragma unroll 1
      for (int other = 0, key = first_key;
           has_queries && other < shape_.team_warps && key < int(sequence_.keys.end);
           ++other, key += Tiles::kKeys) {
        add_tile(stages[warp - member() + other][stage], key);
      }
      if (unsigned(left) % kRunSteps == 0) {
        softmax_.lead(earlier_runs_, 1);
        earlier_runs_.take(outputs_, left + kRunSteps > steps);
      }
      free_stage = stage;
      stage = stage + 1 == Tiles::kStages ? 0 : stage + 1;
    }
    if (steps >= kRunSteps) {
      softmax_.lead(earlier_runs_, 1);
      earlier_runs_.give_back(outputs_);
    }
    is_valid_ = !for_any_of_team(loader.met_bad_page()) && sequence_.valid;  // and the stages are free again
  }

  SUREKERN_DEVICE void store_results() {
    for_each_row([&](int half, Row row, RowTotal total) {
      if (Tiles::kOptions && problem_.sinks && row.query < int(sequence_.queries))
        total.add_sink(problem_.sink(row.head));
      const float factor = total.factor() == 0 ? 0 : total.factor() * problem_.v_scale.at(kv_head_);
      T* out = problem_.out.at<T>(sequence_.index, sequence_.first_row + row.query, row.head);
      const int64_t stride = problem_.out.strides[3];
      Products::for_each_output(
          outputs_, half, problem_.value_size, [&](int column, float first, float second) {
            const Pack<T, 2> pair{{factor == 0 ? 0 : pack_means<T>(first * factor, second * factor)}};
            if constexpr (!Tiles::kOptions) return pair.store(out + column);
            out[column * stride] = pair.element(0);
            out[(column + 1) * stride] = pair.element(1);
          });
      if (problem_.lse && threadIdx.x % 4 == 0)
        *problem_.lse.at<float>(sequence_.index, sequence_.first_row + row.query, row.head) = total.lse();
    });
  }

  SUREKERN_DEVICE void store_part(int part) {
    for_each_row([&](int half, Row, RowTotal total) {
      const int64_t place = part * shape_.part_rows + kv_head_ * shape_.rows + first_row_ + Scores::row(half);
      if (threadIdx.x % 4 == 0) params_.part_totals[place] = {total.reference, total.sum};
      float* values = params_.part_values + place * shape_.value_size;
      Products::for_each_output(
          outputs_, half, problem_.value_size, [&](int column, float first, float second) {
            *reinterpret_cast<float2*>(values + column) = total.sum == 0 ? float2{} : float2{first, second};
          });
    });
  }

 private:
  using Loader = DecodingLoader<Tiles, typename Products::Tile>;

  /// A step has a tile for each warp of the team.
  static constexpr int kRunSteps = kTermsInARun<T> / (kDecodingWarps * Tiles::kKeys);

  struct Row {
    int query, head;
  };

  SUREKERN_DEVICE Loader loader_from(int first_key) const {
    const Interval<int> keys = int(sequence_.queries) > 0 ? narrowed(sequence_.keys) : Interval<int>{};
    return {params_,
            int(sequence_.index),
            kv_head_,
            keys,
            first_key + member() * Tiles::kKeys,
            shape_.team_warps * Tiles::kKeys};
  }

  static SUREKERN_DEVICE Interval<int> narrowed(Interval<int64_t> keys) {
    return {int(keys.begin), int(keys.end)};
  }
  SUREKERN_DEVICE Interval<int> visible(int query) const {
    if constexpr (Tiles::kOptions) return narrowed(sequence_.visible(query));
    return {0, lesser(int(sequence_.keys.end), int(sequence_.reach.end) + query)};
  }

  SUREKERN_DEVICE int member() const { return threadIdx.x / 32 & (shape_.team_warps - 1); }

  /// Worked out afresh each time, to spare the registers.
  SUREKERN_DEVICE Row row_of(int half) const {
    unsigned row = first_row_ + Scores::row(half);
    asm volatile("" : "+r"(row));
    const unsigned query = params_.plan.by_group.quotient(row);
    return {int(query), int(kv_head_ * shape_.group + row - query * shape_.group)};
  }

  /// Also a barrier.
  SUREKERN_DEVICE bool for_any_of_team(bool holds) const {
    if (shape_.team_warps == kDecodingWarps) return __syncthreads_or(holds);
    if (shape_.team_warps == 2) return threadIdx.x < 64 ? any_at<1, 64>(holds) : any_at<2, 64>(holds);
    __syncwarp();
    return __any_sync(kWholeWarp, holds);
  }

  SUREKERN_DEVICE void load_queries() {
    const float k_scale = problem_.k_scale.at(kv_head_);
    open_ = visible(0).within(visible(int(sequence_.queries) - 1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = row_of(half);
      const bool is_query = row.query < int(sequence_.queries);
      const T* from = is_query
                          ? problem_.q.at<const T>(sequence_.index, sequence_.first_row + row.query, row.head)
                          : nullptr;
      factors_[half] =
          products_.load_query(half, from, problem_.q.strides[3], problem_.head_size) * k_scale *
          (Tiles::kOptions && problem_.score.caps ? problem_.score.cap_factor : problem_.score.unit);
      // Other rows see every key, because a row that has seen none yet slows the softmax.
      visible_[half] = is_query ? visible(row.query) : narrowed(sequence_.keys);
    }
  }

  template <class Change>
  static SUREKERN_DEVICE void change_scores(Scores& scores, int first_key, Change change) {
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      scores.values[i] = change(scores.values[i], Scores::half_of(i),
                                first_key + Scores::first_column() + Scores::column_of(i));
    }
  }

  SUREKERN_DEVICE void add_tile(KeysAndValues<typename Products::Tile>& tiles, int first_key) {
    Scores scores;
    products_.find_scores(scores, tiles.k);
    const auto change = [&](auto step) { change_scores(scores, first_key, step); };
    change([&](float product, int half, int) { return __fmul_rn(product, factors_[half]); });
    if (Tiles::kOptions && problem_.score.caps) {
      const ScoreRule rest{true, 1, problem_.score.unit};  // `factors_` include the rule's first factor
      rest.cap<TensorCoreMath<T>, Scores::kCount>(scores.values);
      rest.scale<Scores::kCount>(scores.values);
    }
    if (Tiles::kOptions && problem_.slopes) add_alibi(scores, first_key);
    if (Tiles::kOptions && problem_.mask)
      add_mask(scores, first_key - int(problem_.first_masked_key(sequence_)));
    if (!open_.covers({first_key, first_key + Tiles::kKeys})) {
      change([&](float score, int half, int key) { return visible_[half].holds(key) ? score : -kInfinity; });
    }
    typename Products::Weights weights;
    softmax_.weigh(scores, 1, weights).apply(outputs_);
    Products::add_values(outputs_, weights, tiles.v);
  }

  SUREKERN_DEVICE void add_alibi(Scores& scores, int first_key) const {
    const Row rows[] = {row_of(0), row_of(1)};
    const int64_t distance = sequence_.position - first_key;
    fmha::add_alibi(
        scores,
        {problem_.slope(sequence_.number, rows[0].head), problem_.slope(sequence_.number, rows[1].head)},
        {distance + rows[0].query, distance + rows[1].query});
  }

  SUREKERN_DEVICE void add_mask(Scores& scores, int first_column) const {
    if (first_column + Tiles::kKeys <= 0) return;
    const auto add = [&](auto type) {
      using Entry = typename decltype(type)::type;
      const auto row = [&](int half) {
        const Row own = row_of(half);
        return problem_.mask.at<const Entry>(
            sequence_.index, own.head, sequence_.first_row + lesser<int>(own.query, sequence_.queries - 1));
      };
      const Entry* entries[] = {row(0), row(1)};
      const int last = int(problem_.pages ? sequence_.rows : problem_.k_length) - 1;
      change_scores(scores, first_column, [&](float score, int half, int column) {
        const Entry entry = entries[half][greater(lesser(column, last), 0) * problem_.mask.strides[3]];
        return column < 0 ? score : ScoreRule::with_mask(score, ScoreRule::mask_term(entry));
      });
    };
    if constexpr (sizeof(typename Tiles::Stored) == 1) {
      add(Type<uint8_t>{});  // float8 is paged, so this is a tree
    } else {
      dispatch_mask(problem_.mask.dtype, add);
    }
  }

  /// Those that have a result.
  template <class Visit>
  SUREKERN_DEVICE void for_each_row(Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = softmax_.total(half, 1);
      const Row row = row_of(half);
      if (row.query < int(sequence_.rows))
        visit(half, row,
              is_valid_ && row.query < int(sequence_.queries) ? total : RowTotal::blank(is_valid_));
      __syncwarp();  // the next total is a shuffle
    }
  }

  const DecodingParams& params_;
  const AttentionProblem& problem_;
  const DecodingShape& shape_;
  const Sequence& sequence_;
  int kv_head_, first_row_;  // among the rows of that head
  float factors_[2];
  Interval<int> visible_[2], open_;  // every query sees these
  bool is_valid_;
  Products products_;
  typename Products::Outputs outputs_;
  Runs earlier_runs_;
  OnlineSoftmax<T> softmax_;
};

template <class T, class Tiles>
__global__ void __launch_bounds__(kDecodingThreads, 2)
    attention_decoding_kernel(const __grid_constant__ DecodingParams params) {
  using Warp = DecodingWarp<T, Tiles>;
  alignas(1024) extern __shared__ unsigned char decoding_memory[];
  __shared__ Piece pieces[kDecodingWarps];
  static_assert(sizeof pieces <= 1024);
  typename Warp::Runs::Memory runs;
  const DecodingShape& shape = params.plan.shape;
  const unsigned warp = uniform(threadIdx.x / 32);
  const unsigned team = (blockIdx.x * kDecodingWarps + warp) / unsigned(shape.team_warps),
                 number = team / unsigned(shape.teams);
  const unsigned in_range = team - number * shape.teams, kv_head = in_range / unsigned(shape.teams_per_head);
  const int first_row =
      ((in_range - kv_head * shape.teams_per_head) * shape.team_warps + (warp & (shape.team_warps - 1))) * 16;
  Piece& piece = pieces[warp];
  touch_parameters(params);

  // A rehearsal while the earlier kernels finish. They may still change the lengths and the table, so what it
  // reads only decides what is brought into L2.
#pragma unroll 1
  for (bool rehearses = kOverlapsLaunches && !Tiles::kOptions && params.plan.rehearses;; rehearses = false) {
    if (!rehearses) wait_for_earlier_kernels();
    Range range =
        find_range<Tiles>(params, number, !rehearses, *reinterpret_cast<StepSums*>(decoding_memory));
    for (bool is_first = true; take_piece<Tiles>(params, range, is_first, number, piece);
         range = piece.rest, is_first = false) {
      Warp work(params, piece.sequence, kv_head, first_row, runs);
      if (rehearses) {
        work.prefetch(piece.first_key, piece.steps);
        break;
      }
      work.attend(held_in_register(reinterpret_cast<typename Warp::Stages*>(decoding_memory)),
                  piece.first_key, piece.steps);
      piece.part < 0 ? work.store_results() : work.store_part(piece.part);
    }
    if (!rehearses) return;
  }
}

template <class T>
Status launch_decoding(const AttentionProblem& problem, const DecodingShape& shape, void* scratch,
                       const GpuFacts& gpu, Cuda cuda) {
  return dispatch_decoding_tiles<T>(problem, shape, gpu, [&](auto tiles) -> Status {
    using Tiles = typename decltype(tiles)::type;
    constexpr auto kKernel = attention_decoding_kernel<T, Tiles>;
    char* const memory = static_cast<char*>(scratch);
    DecodingParams params{problem, plan_decoding<Tiles>(problem, shape, gpu), nullptr, nullptr, nullptr};
    if (params.plan.ranges > 1) {
      params.splits = reinterpret_cast<SplitSequence*>(memory);
      params.part_totals = reinterpret_cast<float2*>(memory + shape.totals_offset());
      params.part_values = reinterpret_cast<float*>(memory + shape.values_offset());
    }
    SUREKERN_TRY(launch<kKernel>({params.plan.blocks, kDecodingThreads, Tiles::kStageBytes}, cuda, params));
    if (!params.splits) return {};
    const Grid grid{params.plan.merge_blocks, kPartsMergeThreads};
    return params.plan.has_many_parts ? launch<merge_parts_kernel<T, kManyPartsInFlight>>(grid, cuda, params)
                                      : launch<merge_parts_kernel<T, kFewPartsInFlight>>(grid, cuda, params);
  });
}

}  // namespace surekern::detail::fmha
