// Attention on the CPU: tiles of keys and a running softmax, with one query in each vector lane.
//
// With queries across the lanes, K and V are only ever read one element at a time and need no transposing,
// and the softmax needs no sum across lanes. The query heads that share a KV head are rows of the same block.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/fmha/args.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// A matrix of floats with any strides.
struct FloatMatrix {
  const float* data;
  int64_t row_stride, column_stride;

  FloatMatrix transposed() const { return {data, column_stride, row_stride}; }
};

/// Rows [first, rows) of `c = a * b`, or with `c_scales` of `c = c * c_scales + a * b`. Each row of b and c
/// is `kVectors` vectors. `kRows` rows of c stay in registers at a time; the rest go in smaller groups.
template <int kVectors, int kRows>
void multiply(FloatMatrix a, const float* b, float* c, const Floats* c_scales, int first, int rows,
              int depth) {
  constexpr int kPitch = kVectors * kLanes;
  for (; first + kRows <= rows; first += kRows) {
    Floats sums[kRows][kVectors] = {};
    const float* column = a.data + first * a.row_stride;
    for (int step = 0; step < depth; ++step, column += a.column_stride) {
      Floats right[kVectors];
      for (int i = 0; i < kVectors; ++i) right[i] = load_vector(b + step * kPitch + i * kLanes);
      for (int row = 0; row < kRows; ++row) {
        const Floats left = broadcast(column[row * a.row_stride]);
        for (int i = 0; i < kVectors; ++i) sums[row][i] = multiply_add(left, right[i], sums[row][i]);
      }
    }
    for (int row = 0; row < kRows; ++row) {
      for (int i = 0; i < kVectors; ++i) {
        float* to = c + (first + row) * kPitch + i * kLanes;
        store_vector(to, c_scales ? multiply_add(load_vector(to), c_scales[i], sums[row][i]) : sums[row][i]);
      }
    }
  }
  if constexpr (kRows > 1)
    multiply<kVectors, kRows == 6 ? 4 : kRows / 2>(a, b, c, c_scales, first, rows, depth);
}

/// Up to `kRows` pairs of a query and a head, against all their keys.
template <class T, int kVectors>
class QueryBlock {
 public:
  static constexpr int kRows = kVectors * kLanes;
  static constexpr int kKeys = 96;

  static int64_t scratch_floats(const AttentionProblem& problem) {
    return (problem.head_size + problem.value_size + kKeys) * kRows + kKeys * tile_pitch(problem);
  }

  QueryBlock(const AttentionProblem& problem, int64_t index, int64_t kv_head, int64_t first_row,
             float* scratch)
      : problem_(problem),
        sequence_(problem.sequence(index)),
        index_(index),
        kv_head_(kv_head),
        queries_(scratch),
        outputs_(queries_ + problem.head_size * kRows),
        scores_(outputs_ + problem.value_size * kRows),
        tile_(scores_ + kKeys * kRows) {
    const int64_t group = problem.heads / problem.kv_heads;
    rows_ = int(lesser<int64_t>(kRows, problem.q_length * group - first_row));
    for (int row = 0; row < rows_; ++row) {
      const Division place = divide(first_row + row, group);
      query_of_[row] = place.quotient;
      head_of_[row] = kv_head * group + place.remainder;
      end_of_[row] = sequence_.visible_end(place.quotient);
    }
  }

  void run() {
    load_queries();
    for (int i = 0; i < kVectors; ++i) highest_[i] = broadcast(-kInfinity);
    const int64_t key_end = sequence_.visible_end(query_of_[0], query_of_[rows_ - 1] - query_of_[0] + 1);
    constexpr int kRegisterRows = kVectors == 1 ? 8 : 6;
    for (int64_t first = 0; first < key_end; first += kKeys) {
      const int keys = int(lesser<int64_t>(kKeys, key_end - first));
      multiply<kVectors, kRegisterRows>(as_floats(problem_.k, first, keys, problem_.head_size), queries_,
                                        scores_, nullptr, 0, keys, problem_.head_size);
      scale_and_mask(first, keys);
      Floats rescale[kVectors];
      for (int i = 0; i < kVectors; ++i) rescale[i] = advance_softmax(i, keys);
      multiply<kVectors, kRegisterRows>(as_floats(problem_.v, first, keys, problem_.value_size).transposed(),
                                        scores_, outputs_, rescale, 0, problem_.value_size, keys);
    }
    store_results();
  }

 private:
  /// One vector more than a row, so that a column of the tile does not fall in a few cache sets.
  static int tile_pitch(const AttentionProblem& problem) {
    return round_up(greater(problem.head_size, problem.value_size), kLanes) + kLanes;
  }

  void load_queries() {
    std::memset(queries_, 0, size_t(problem_.head_size + problem_.value_size) * kRows * sizeof(float));
    for (int row = 0; row < rows_ && query_of_[row] < sequence_.queries; ++row) {
      const Line<const T> query{problem_.q.at<const T>(index_, query_of_[row], head_of_[row]),
                                problem_.q.strides[3]};
      copy_as_floats(query, problem_.head_size, tile_);
      for (int column = 0; column < problem_.head_size; ++column)
        queries_[column * kRows + row] = tile_[column];
    }
  }

  FloatMatrix as_floats(const Strided<4>& from, int64_t first, int keys, int size) {
    const int pitch = tile_pitch(problem_);
    for (int key = 0; key < keys; ++key) {
      copy_as_floats(Line<const T>{from.at<const T>(index_, first + key, kv_head_), from.strides[3]}, size,
                     tile_ + key * pitch);
    }
    return {tile_, pitch, 1};
  }

  void scale_and_mask(int64_t first, int keys) {
    for (int i = 0; i < kVectors; ++i) {
      Ints visible;
      for (int lane = 0; lane < kLanes; ++lane) {
        visible[lane] =
            int32_t(lesser<int64_t>(greater<int64_t>(end_of_[i * kLanes + lane] - first, 0), keys));
      }
      for (int key = 0; key < keys; ++key) {
        float* scores = scores_ + key * kRows + i * kLanes;
        store_vector(scores, key < visible ? load_vector(scores) * problem_.scale : broadcast(-kInfinity));
      }
    }
    for (int row = 0; problem_.mask && row < rows_; ++row) {
      for (int64_t key = first; key < lesser(first + keys, end_of_[row]); ++key) {
        float& score = scores_[(key - first) * kRows + row];
        score = problem_.masked(score, index_, head_of_[row], query_of_[row], key);
      }
    }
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

  void store_results() {
    for (int row = 0; row < rows_; ++row) {
      const float sum = sums_[row / kLanes][row % kLanes], inverse = 1 / sum;
      for (int column = 0; column < problem_.value_size; ++column)
        tile_[column] = outputs_[column * kRows + row];
      const Line<T> out{problem_.out.at<T>(index_, query_of_[row], head_of_[row]), problem_.out.strides[3]};
      for_each_vector(problem_.value_size, [&](int64_t first, int count) {
        out.store(first, count, sum == 0 ? Floats{} : load_vector(tile_ + first) * inverse);
      });
      if (problem_.lse) {
        *problem_.lse.at<float>(index_, query_of_[row], head_of_[row]) =
            highest_[row / kLanes][row % kLanes] + std::log(sum);
      }
    }
  }

  const AttentionProblem& problem_;
  Sequence sequence_;
  int64_t index_, kv_head_;
  int rows_;
  int64_t query_of_[kRows] = {}, head_of_[kRows] = {}, end_of_[kRows] = {};
  // Each has one row for a column or a key, and the block's rows along it.
  float *queries_, *outputs_, *scores_;
  float* tile_;  // keys or values, as floats
  Floats highest_[kVectors], sums_[kVectors] = {};
};

template <class T>
Status attend(const AttentionArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const AttentionProblem& problem, auto type) {
    const int64_t rows = problem.q_length * (problem.heads / problem.kv_heads);
    // As many vectors as leave registers for six rows of sums; one when decoding.
    constexpr int kMostVectors = kLanes == 16 ? 4 : 2;
    return dispatch_size<1, kMostVectors>(ceil_div<int64_t>(rows, kLanes), [&](auto vectors) {
      using Block = QueryBlock<typename decltype(type)::type, decltype(vectors)::value>;
      const int64_t blocks = ceil_div<int64_t>(rows, Block::kRows);
      const int64_t cost = (problem.k_length + Block::kRows) * (problem.head_size + problem.value_size);
      const Tasks tasks{problem.batch * problem.kv_heads * blocks, cost, Block::scratch_floats(problem)};
      return parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
        const Division in_head = divide(task, blocks);
        const Division in_sequence = divide(in_head.quotient, problem.kv_heads);
        // The last queries see the most keys, so they go first.
        const int64_t first_row = (blocks - 1 - in_head.remainder) * Block::kRows;
        Block(problem, in_sequence.quotient, in_sequence.remainder, first_row, scratch).run();
      });
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
