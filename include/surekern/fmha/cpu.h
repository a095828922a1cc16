// Attention on the CPU: tiles of keys and an online softmax, with one query in each vector lane.
//
// With queries across the lanes, K and V are only ever read one element at a time and need no transposing,
// and the softmax needs no sum across lanes. The query heads that share a KV head are rows of the same block.
#pragma once

#include <optional>

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/fmha/args.h"

namespace surekern::detail::fmha {
inline namespace SUREKERN_ISA {

/// For score.h.
struct VectorMath {
  static Floats tanh(Floats x) { return hyperbolic_tangent(x); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return detail::multiply_add(a, b, c); }
};

typedef uint32_t DropoutWords __attribute__((vector_size(SUREKERN_VECTOR_BYTES)));

/// `Dropout::factor_of` for each lane.
inline Floats dropout_factors(const Dropout& dropout, DropoutWords words, uint32_t other_word) {
  return words * other_word < dropout.threshold ? Floats{} : broadcast(dropout.factor);
}

/// A matrix of floats with any strides.
struct FloatMatrix {
  const float* data;
  int64_t row_stride, column_stride;

  FloatMatrix transposed() const { return {data, column_stride, row_stride}; }
};

/// Rows [first, rows) of `c = a * b`, or with `c_scales` of `c = c * c_scales + a * b`. Each row of b and c
/// is `kVectors` vectors. `kRows` rows of c stay in registers at a time; the rest go in smaller groups.
/// Each `kRun` terms are summed by themselves.
template <int kVectors, int kRows, int kRun>
void multiply(FloatMatrix a, const float* b, float* c, const Floats* c_scales, int first, int rows,
              int depth) {
  constexpr int kPitch = kVectors * kLanes;
  for (; first + kRows <= rows; first += kRows) {
    const float* column = a.data + first * a.row_stride;
    for (int start = 0; start < depth; start += kRun) {
      Floats sums[kRows][kVectors] = {};
      for (int step = start; step < lesser(start + kRun, depth); ++step, column += a.column_stride) {
        Floats right[kVectors];
        for (int i = 0; i < kVectors; ++i) right[i] = load_vector(b + step * kPitch + i * kLanes);
        for (int row = 0; row < kRows; ++row) {
          const Floats left = broadcast(column[row * a.row_stride]);
          for (int i = 0; i < kVectors; ++i) sums[row][i] = multiply_add(left, right[i], sums[row][i]);
        }
      }
      const auto store = [&](auto total) {
        for (int row = 0; row < kRows; ++row) {
          for (int i = 0; i < kVectors; ++i) {
            float* to = c + (first + row) * kPitch + i * kLanes;
            store_vector(to, total(to, i, sums[row][i]));
          }
        }
      };
      if (start > 0) {
        store([](const float* old, int, Floats sum) { return load_vector(old) + sum; });
      } else if (c_scales) {
        store([=](const float* old, int i, Floats sum) {
          return multiply_add(load_vector(old), c_scales[i], sum);
        });
      } else {
        store([](const float*, int, Floats sum) { return sum; });
      }
    }
  }
  if constexpr (kRows > 1)
    multiply<kVectors, kRows == 6 ? 4 : kRows / 2, kRun>(a, b, c, c_scales, first, rows, depth);
}

/// As many as leave registers for six rows of sums.
inline constexpr int kMostRowVectors = kVectorRegisters == 32 ? 4 : 2;

/// One long chain of sums would round too often for float32.
template <class T>
inline constexpr int kSummedColumns = std::is_same_v<T, float> ? 16 : kMaxHeadSize;

/// One vector more than a row, so that a column of a tile does not fall in a few cache sets.
inline int tile_pitch(const AttentionProblem& problem) {
  return round_up(greater(problem.head_size, problem.value_size), kLanes) + kLanes;
}

/// Up to `kRows` pairs of a query and a head, against all their keys.
template <class T, int kVectors>
class QueryBlock {
 public:
  static constexpr int kRows = kVectors * kLanes;
  static constexpr int kKeys = 96;

  /// Blocks that take turns have their own queries and outputs, and share the rest.
  static int64_t own_floats(const AttentionProblem& problem) {
    return (problem.head_size + problem.value_size) * kRows;
  }
  static int64_t shared_floats(const AttentionProblem& problem) {
    return kKeys * (kRows + tile_pitch(problem));
  }

  /// `place` is of a block that has rows.
  QueryBlock(const AttentionProblem& problem, const AttentionProblem::TilePlace& place, int64_t kv_head,
             float* own, float* shared)
      : problem_(problem),
        sequence_(place.sequence),
        stream_(problem.dropout_stream(sequence_.number)),
        kv_head_(kv_head),
        queries_(own),
        outputs_(queries_ + problem.head_size * kRows),
        scores_(shared),
        tile_(scores_ + kKeys * kRows) {
    const int64_t group = problem.heads / problem.kv_heads;
    rows_ = int(lesser<int64_t>(kRows, sequence_.rows * group - place.first_row));
    for (int row = 0; row < rows_; ++row) {
      const Division pair = divide(place.first_row + row, group);
      query_of_[row] = pair.quotient;
      head_of_[row] = kv_head * group + pair.remainder;
      visible_to_[row] = sequence_.visible(pair.quotient);
    }
    load_queries();
    for (int row = 0; problem_.dropout && row < rows_; ++row) {
      query_words_[row / kLanes][row % kLanes] =
          stream_.query_word(uint32_t(head_of_[row]), sequence_.own_position(query_of_[row]));
    }
    for (int i = 0; i < kVectors; ++i) highest_[i] = broadcast(-kInfinity);
  }

  /// By any of its queries.
  Interval<int64_t> seen() const {
    return sequence_.visible(query_of_[0], query_of_[rows_ - 1] - query_of_[0] + 1);
  }

  void add_tile(int64_t first, int keys) {
    const bool is_masked = problem_.mask && first + keys > problem_.first_masked_key(sequence_);
    if (is_masked && is_masked_out(first, keys)) return;
    multiply<kVectors, kRegisterRows, kSummedColumns<T>>(
        as_floats(problem_.k, problem_.k_scale, first, keys, problem_.head_size), queries_, scores_, nullptr,
        0, keys, problem_.head_size);
    for (int i = 0; i < kVectors; ++i) finish_scores(i, first, keys);
    if (is_masked) add_mask(first, keys);
    Floats rescale[kVectors];
    for (int i = 0; i < kVectors; ++i) rescale[i] = advance_softmax(i, keys);
    if (problem_.dropout) drop_weights(first, keys);
    multiply<kVectors, kRegisterRows, kKeys>(
        as_floats(problem_.v, problem_.v_scale, first, keys, problem_.value_size).transposed(), scores_,
        outputs_, rescale, 0, problem_.value_size, keys);
  }

  void store_results() {
    for (int row = 0; row < rows_; ++row) {
      const int64_t query = sequence_.first_row + query_of_[row], head = head_of_[row];
      RowTotal total{highest_[row / kLanes][row % kLanes], sums_[row / kLanes][row % kLanes]};
      if (problem_.sinks && query_of_[row] < sequence_.queries) total.add_sink(problem_.sink(head));
      const float factor = total.factor();
      for (int column = 0; column < problem_.value_size; ++column)
        tile_[column] = outputs_[column * kRows + row];
      const Line<T> out{problem_.out.at<T>(sequence_.index, query, head), problem_.out.strides[3]};
      for_each_vector(problem_.value_size, [&](int64_t first, int count) {
        out.store(first, count, factor == 0 ? Floats{} : load_vector(tile_ + first) * factor);
      });
      if (problem_.lse) *problem_.lse.at<float>(sequence_.index, query, head) = total.lse();
    }
  }

 private:
  static constexpr int kRegisterRows = kVectors == 1 ? 8 : 6;

  void load_queries() {
    std::memset(queries_, 0, size_t(problem_.head_size + problem_.value_size) * kRows * sizeof(float));
    for (int row = 0; row < rows_ && query_of_[row] < sequence_.queries; ++row) {
      const Line<const T> query{
          problem_.q.at<const T>(sequence_.index, sequence_.first_row + query_of_[row], head_of_[row]),
          problem_.q.strides[3]};
      copy_as_floats(query, problem_.head_size, tile_);
      for (int column = 0; column < problem_.head_size; ++column)
        queries_[column * kRows + row] = tile_[column];
    }
  }

  FloatMatrix as_floats(const Strided<4>& cache, const Scale& scale, int64_t first, int keys, int size) {
    const int pitch = tile_pitch(problem_);
    dispatch_stored<T>(cache.dtype, [&](auto stored) {
      using Stored = typename decltype(stored)::type;
      const auto rows = problem_.rows_of<Stored>(cache, sequence_.index, kv_head_);
      const float factor = scale.at(kv_head_);
      for (int key = 0; key < keys; ++key) {
        const Line<const Stored> row{rows.row(first + key), rows.column_stride()};
        for_each_vector(size, [=, to = tile_ + key * pitch](int64_t column, int count) {
          store_vector(to + column, std::is_same_v<Stored, Float8> ? row.load(column, count) * factor
                                                                   : row.load(column, count));
        });
      }
    });
    return {tile_, pitch, 1};
  }

  /// One vector's products become scores, but for the mask.
  void finish_scores(int vector, int64_t first, int keys) {
    const auto change = [&](auto step) {
      float* scores = scores_ + vector * kLanes;
      for (int key = 0; key < keys; ++key, scores += kRows)
        store_vector(scores, step(load_vector(scores), key));
    };
    const ScoreRule rule = problem_.score;
    Ints begin{}, end{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const Interval<int> visible = in_tile(visible_to_[vector * kLanes + lane], first, keys);
      begin[lane] = visible.begin;
      end[lane] = visible.end;
    }
    change([&](Floats products, int key) {
      return ((key >= begin) & (key < end)) ? rule.transformed<VectorMath>(products) : broadcast(-kInfinity);
    });
    if (!problem_.slopes) return;

    // From the tile's fixed start, so that far distances round alike in any batch.
    const int64_t start = sequence_.tile_start(first, kKeys);
    Floats slopes{}, distances{};
    for (int lane = 0, row = vector * kLanes; lane < kLanes; ++lane, ++row) {
      slopes[lane] = problem_.slope(sequence_.number, head_of_[row]);
      distances[lane] = float(sequence_.position + query_of_[row] - start);
    }
    change([&](Floats scores, int key) {
      return ScoreRule::with_alibi(scores, slopes, distances - float(first - start + key));
    });
  }

  /// Calls `body(score, term)` with the mask's term for each visible score, while it returns true.
  template <class Body>
  bool for_each_mask_term(int64_t first, int keys, Body body) {
    return dispatch_mask(problem_.mask.dtype, [&](auto type) {
      using Entry = typename decltype(type)::type;
      const int64_t stride = problem_.mask.strides[3], column = first - problem_.first_masked_key(sequence_);
      for (int row = 0; row < rows_; ++row) {
        const Entry* entries = problem_.mask.at<const Entry>(sequence_.index, head_of_[row],
                                                             sequence_.first_row + query_of_[row]);
        const Interval<int> visible = in_tile(visible_to_[row], first, keys);
        for (int key = visible.begin; key < visible.end; ++key) {
          const float term = column + key < 0 ? 0 : ScoreRule::mask_term(entries[(column + key) * stride]);
          if (!body(scores_[key * kRows + row], term)) return false;
        }
      }
      return true;
    });
  }

  bool is_masked_out(int64_t first, int keys) {
    return for_each_mask_term(first, keys, [](float&, float term) { return term == -kInfinity; });
  }

  void add_mask(int64_t first, int keys) {
    for_each_mask_term(first, keys, [](float& score, float term) {
      score = ScoreRule::with_mask(score, term);
      return true;
    });
  }

  /// Turns one vector's scores into weights. Returns the factor for what was summed before.
  Floats advance_softmax(int vector, int keys) {
    float* scores = scores_ + vector * kLanes;
    Floats highest = highest_[vector];
    for (int key = 0; key < keys; ++key) highest = maximum(load_vector(scores + key * kRows), highest);
    const Floats reference = highest == -kInfinity ? Floats{} : highest;
    Floats sum{};
    for (int key = 0; key < keys; ++key) {
      const Floats weights = power_of_two((load_vector(scores + key * kRows) - reference) * kLog2E);
      store_vector(scores + key * kRows, weights);
      sum += weights;
    }
    const Floats rescale = power_of_two((highest_[vector] - reference) * kLog2E);
    highest_[vector] = highest;
    sums_[vector] = multiply_add(sums_[vector], rescale, sum);
    return rescale;
  }

  void drop_weights(int64_t first, int keys) {
    for (int key = 0; key < keys; ++key) {
      const uint32_t key_word = stream_.key_word(uint32_t(first - sequence_.origin + key));
      for (int i = 0; i < kVectors; ++i) {
        float* const weights = scores_ + key * kRows + i * kLanes;
        store_vector(weights,
                     load_vector(weights) * dropout_factors(problem_.dropout, query_words_[i], key_word));
      }
    }
  }

  const AttentionProblem& problem_;
  Sequence sequence_;
  DropoutStream stream_;
  int64_t kv_head_;
  int rows_;
  int64_t query_of_[kRows] = {}, head_of_[kRows] = {};
  Interval<int64_t> visible_to_[kRows] = {};
  // Each has one row for a column or a key, and the block's rows along it.
  float *queries_, *outputs_, *scores_;
  float* tile_;  // keys or values, as floats
  Floats highest_[kVectors], sums_[kVectors] = {};
  DropoutWords query_words_[kVectors] = {};
};

inline constexpr int kMostHeadsInTurn = 8;

/// The blocks of neighbouring KV heads take each tile of keys in turn, because they lie on the same memory
/// pages.
template <class Block>
void attend_in_turn(const AttentionProblem& problem, const AttentionProblem::TilePlace& place,
                    int64_t first_head, int heads, float* scratch) {
  std::optional<Block> blocks[kMostHeadsInTurn];
  float* own = scratch + Block::shared_floats(problem);
  for (int i = 0; i < heads; ++i, own += Block::own_floats(problem))
    blocks[i].emplace(problem, place, first_head + i, own, scratch);
  const Interval<int64_t> seen = blocks[0]->seen();
  for (int64_t first = seen.begin, end; first < seen.end; first = end) {
    end = lesser(place.sequence.tile_start(first, Block::kKeys) + Block::kKeys, seen.end);
    for (int i = 0; i < heads; ++i) blocks[i]->add_tile(first, int(end - first));
  }
  for (int i = 0; i < heads; ++i) blocks[i]->store_results();
}

template <class T>
Status attend(const AttentionArgs<T>& args, Function function, Cpu cpu) {
  return run_checked(args, function, cpu, [cpu](const AttentionProblem& problem, auto type) {
    using Element = typename decltype(type)::type;
    const int64_t group = problem.heads / problem.kv_heads;
    const int64_t usual_vectors = ceil_div<int64_t>(problem.usual_queries * group, kLanes);
    return dispatch_size<1, kMostRowVectors>(usual_vectors, [&](auto vectors) {
      using Block = QueryBlock<Element, decltype(vectors)::value>;
      const int64_t blocks = problem.query_tiles(Block::kRows, group);
      // Only decoding waits for memory. Each thread keeps two tasks.
      const int64_t affordable = problem.sequence_count() * problem.kv_heads / (2 * most_threads(cpu));
      const int64_t in_turn =
          usual_vectors > 1
              ? 1
              : greater<int64_t>(lesser<int64_t>(lesser(affordable, problem.kv_heads), kMostHeadsInTurn), 1);
      const int64_t turns = ceil_div(problem.kv_heads, in_turn);
      const int64_t cost =
          in_turn * (problem.usual_keys() + Block::kRows) * (problem.head_size + problem.value_size);
      const Tasks tasks{problem.batch * turns * blocks, cost,
                        Block::shared_floats(problem) + in_turn * Block::own_floats(problem)};
      return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
        const Division in_head = divide(task, blocks);
        const Division in_sequence = divide(in_head.quotient, turns);
        // The last queries see the most keys, so they go first.
        const auto place =
            problem.place(in_sequence.quotient, blocks - 1 - in_head.remainder, Block::kRows, group);
        if (place.first_row >= place.sequence.rows * group) return;
        const int64_t first_head = in_sequence.remainder * in_turn;
        attend_in_turn<Block>(problem, place, first_head, int(lesser(in_turn, problem.kv_heads - first_head)),
                              scratch);
      });
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::fmha
