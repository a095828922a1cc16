// The sinks' gradients on the CPU.
//
// Each is one sum of terms that cancel, and the rounding of float32 scores would cost it several bits. A
// float32 call therefore computes its scores once more, in doubles.
#pragma once

#include <optional>

#include "surekern/cpu/parallel.h"
#include "surekern/cpu/vector.h"
#include "surekern/fmha/backward/problem.h"

namespace surekern::detail {
inline namespace SUREKERN_ISA {

/// A band of float32 queries, across the vector lanes. Weights are in units of the sink's, which is finite.
class SinkBlock {
  typedef double Doubles __attribute__((vector_size(SUREKERN_VECTOR_BYTES)));
  static constexpr int kDoubleLanes = kLanes / 2, kVectors = 2, kKeys = 6;

 public:
  static constexpr int kRows = kVectors * kDoubleLanes;

  static int64_t scratch_floats(const GradientProblem& problem) {
    return 2 * (problem.head_size + problem.value_size) * (kRows + kKeys);
  }

  SinkBlock(const GradientProblem& problem, const Band<int64_t>& band, float* scratch)
      : problem_(problem), band_(band) {
    std::memset(scratch, 0, size_t(scratch_floats(problem)) * sizeof(float));
    own_[0] = reinterpret_cast<double*>(scratch);
    own_[1] = own_[0] + problem.head_size * kRows;
    keys_ = own_[1] + problem.value_size * kRows;
    for (int member = 0; member < 2; ++member) {
      for (int64_t row = band.live.begin; row < band.live.end; ++row)
        widen(false, member, band.first_row + row, own_[member] + row, kRows);
    }
    for (int64_t first = band.met.begin; first < band.met.end; first += kKeys)
      add_keys(first, int(lesser<int64_t>(band.met.end - first, kKeys)));
  }

  /// What a live row adds to the gradient.
  double term(int row) const {
    const double sum = 1 + weight_sums_[row];
    const float delta = problem_.terms_from_lse(band_.index, band_.head, band_.first_row + row).delta;
    return -(delta + product_sums_[row] / sum) / sum;
  }

 private:
  /// A key this far above the sink leaves it no gradient that a float could hold, and overflows no double.
  static constexpr double kMostExponent = 400;

  /// Products of floats are exact in doubles, so fusing changes no bit.
  static Doubles multiply_add(Doubles a, double b, Doubles c) {
#if SUREKERN_VECTOR_BYTES == 64
    return _mm512_fmadd_pd(a, _mm512_set1_pd(b), c);
#elif SUREKERN_VECTOR_BYTES == 32
    return _mm256_fmadd_pd(a, _mm256_set1_pd(b), c);
#else
    return a * b + c;
#endif
  }

  void widen(bool of_keys, int member, int64_t row, double* to, int stride) const {
    const Strided<4>& array = problem_.pair(of_keys, member);
    const float* from = array.at<const float>(band_.index, row, of_keys ? band_.kv_head : band_.head);
    const int64_t step = array.strides[3], size = problem_.size(member);
    if (step == 1 && stride == 1) {
      for (int64_t column = 0; column < size; ++column) to[column] = from[column];
    } else {
      for (int64_t column = 0; column < size; ++column) to[column * stride] = from[column * step];
    }
  }

  void multiply(int member, int64_t first, int count, double (&products)[kKeys][kRows]) {
    const int size = problem_.size(member);
    for (int key = 0; key < count; ++key) widen(true, member, first + key, keys_ + key * size, 1);
    Doubles sums[kKeys][kVectors] = {};
    for (int column = 0; column < size; ++column) {
      for (int i = 0; i < kVectors; ++i) {
        Doubles own;
        std::memcpy(&own, own_[member] + column * kRows + i * kDoubleLanes, sizeof own);
        for (int key = 0; key < kKeys; ++key)
          sums[key][i] = multiply_add(own, keys_[key * size + column], sums[key][i]);
      }
    }
    std::memcpy(products, sums, sizeof sums);
  }

  void add_keys(int64_t first, int count) {
    double products[2][kKeys][kRows];
    for (int member = 0; member < 2; ++member) multiply(member, first, count, products[member]);
    const ScoreRule rule = problem_.score;
    const double sink = problem_.sink(band_.head), slope = problem_.slope(band_.head);
    for (int64_t row = band_.live.begin; row < band_.live.end; ++row) {
      const KeyRange<int> visible = in_tile(band_.visible(row), first, count);
      for (int key = visible.begin; key < visible.end; ++key) {
        double score = products[0][key][row];
        score = rule.unit * (rule.caps ? std::tanh(score * rule.cap_factor) : score);
        if (problem_.slopes)
          score = ScoreRule::with_alibi(score, slope, double(band_.position + row - first - key));
        if (problem_.mask) {
          const float term = problem_.mask_term(band_.index, band_.head, band_.first_row + row, first + key);
          if (term == -kInfinity) continue;
          score += term;
        }
        const double weight = std::exp(score - sink > kMostExponent ? kMostExponent : score - sink);
        weight_sums_[row] += weight;
        product_sums_[row] += weight * products[1][key][row];
      }
    }
  }

  const GradientProblem& problem_;
  const Band<int64_t>& band_;
  double* own_[2];  // q and dO, with one row for a column
  double* keys_;    // a few rows of k or v
  double weight_sums_[kRows] = {}, product_sums_[kRows] = {};
};

/// Needs the rows' terms. Where the lse is over other keys too, only those terms know the weights.
inline Status find_sink_gradients(const GradientProblem& problem, Cpu cpu) {
  if (!problem.grad_sinks) return {};
  const bool in_doubles = problem.q.dtype == DType::float32 && !problem.has_other_keys;
  const int64_t tiles = problem.tiles(false, SinkBlock::kRows), bands = problem.batch * tiles;
  FloatBuffer buffer;
  SUREKERN_TRY(buffer.allocate(2 * problem.heads * bands));
  double* const of_bands = reinterpret_cast<double*>(buffer.data());

  const int64_t keys_cost = in_doubles ? problem.k_length * (problem.head_size + problem.value_size) : 0;
  const Tasks tasks{problem.heads * bands, keys_cost + 16 * SinkBlock::kRows,
                    SinkBlock::scratch_floats(problem)};
  SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
    const Division in_batch = divide(task, tiles), in_head = divide(in_batch.quotient, problem.batch);
    const auto band = problem.band<int64_t>(false, in_head.remainder, in_head.quotient, in_batch.remainder,
                                            SinkBlock::kRows);
    std::optional<SinkBlock> block;
    if (in_doubles && !band.live.empty() && std::isfinite(problem.sink(band.head)))
      block.emplace(problem, band, scratch);
    double sum = 0;
    for (int row = 0; row < lesser<int64_t>(band.rows, SinkBlock::kRows); ++row) {
      const int64_t number = band.index * problem.q_length + band.first_row + row;
      sum += block && band.live.holds(row) ? block->term(row) : problem.sink_term(band.head, number);
    }
    of_bands[task] = sum;
  }));
  return parallel_for(cpu, {problem.heads, bands}, [&](int64_t head, float*) {
    double sum = 0;
    for (int64_t band = 0; band < bands; ++band) sum += of_bands[head * bands + band];
    problem.grad_sinks.set_real(float(sum), head);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail
