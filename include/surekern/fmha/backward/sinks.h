// The sinks' gradients on the CPU.
#pragma once

#include "surekern/cpu/parallel.h"
#include "surekern/cpu/vector.h"
#include "surekern/fmha/backward/sink_sums.h"

namespace surekern::detail::fmha {
inline namespace SUREKERN_ISA {

/// A band of float32 queries, across the vector lanes.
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
  }

  void replace_terms() {
    for (int member = 0; member < 2; ++member) {
      for (int64_t row = band_.live.begin; row < band_.live.end; ++row)
        widen(false, member, band_.first_row + row, own_[member] + row, kRows);
    }
    for (int64_t first = band_.met.begin; first < band_.met.end; first += kKeys)
      add_keys(first, int(lesser<int64_t>(band_.met.end - first, kKeys)));
    for (int64_t row = band_.live.begin; row < band_.live.end; ++row)
      sums_[row].replace_terms(problem_, band_, row);
  }

 private:
  /// Products of floats are exact in doubles, so fusing changes no bit.
  static Doubles multiply_add(Doubles a, double b, Doubles c) {
#if SUREKERN_VECTOR_BYTES == 64
    return _mm512_fmadd_pd(a, _mm512_set1_pd(b), c);
#elif SUREKERN_VECTOR_BYTES == 32
    return _mm256_fmadd_pd(a, _mm256_set1_pd(b), c);
#elif defined(SUREKERN_NEON)
    return Doubles(vfmaq_n_f64(float64x2_t(c), float64x2_t(a), b));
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
    for (int64_t row = band_.live.begin; row < band_.live.end; ++row) {
      const Interval<int> visible = in_tile(band_.visible(row), first, count);
      for (int key = visible.begin; key < visible.end; ++key)
        sums_[row].add_key(problem_, band_, row, first + key, products[0][key][row], products[1][key][row]);
    }
  }

  const GradientProblem& problem_;
  const Band<int64_t>& band_;
  double* own_[2];  // q and dO, with one row for a column
  double* keys_;    // a few rows of k or v
  SinkSums sums_[kRows];
};

inline Status find_sink_gradients(const GradientProblem& problem, Cpu cpu) {
  if (SinkSums::serve(problem)) {
    const int64_t tiles = problem.tiles(false, SinkBlock::kRows);
    const Tasks tasks{problem.batch * problem.heads * tiles,
                      problem.k_length * (problem.head_size + problem.value_size) + 16 * SinkBlock::kRows,
                      SinkBlock::scratch_floats(problem)};
    SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t task, float* scratch) {
      const Division in_head = divide(task, tiles), in_batch = divide(in_head.quotient, problem.heads);
      const auto band = problem.band<int64_t>(false, in_batch.quotient, in_batch.remainder, in_head.remainder,
                                              SinkBlock::kRows);
      if (SinkSums::serve(problem, band)) SinkBlock(problem, band, scratch).replace_terms();
    }));
  }
  const int64_t queries = problem.batch * problem.q_length;
  return parallel_for(cpu, {problem.grad_sinks ? problem.heads : 0, 16 * queries}, [&](int64_t head, float*) {
    double sum = 0;
    for (int64_t number = 0; number < queries; ++number) sum += problem.sink_term(head, number);
    problem.grad_sinks.set_real(float(sum), head);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::fmha
