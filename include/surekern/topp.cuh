// Exact sampling from raw logits, without a sort.
//
//   surekern::SampleArgs<float> args;
//   args.logits = {logits, {rows, vocabulary}};
//   args.top_p = 0.9f;
//   args.seed = {seeds, {rows}};
//   args.step = step;
//   args.out = {tokens, {rows}};
//   if (auto status = surekern::sample(args, surekern::Cuda{stream}); !status) puts(status.message());
//
// The filters apply in this order: temperature, top-k, top-p, min-p. Equal logits rank by lower id.
// A row with a NaN, with only -inf or, on a GPU, with a setting out of range gives token -1 and NaN
// probabilities. `Device` is surekern::Cpu or, under nvcc, surekern::Cuda.
#pragma once

#include "surekern/topp/cpu.h"
#ifdef __CUDACC__
#include "surekern/topp/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// Draws one token a row. With one seed a row, it depends only on that row, its settings, seed and step.
template <class T, class Device>
Status sample(const SampleArgs<T>& args, Device device) {
  return detail::sample_rows(args, device);
}

/// Writes the distribution that `sample` draws from.
template <class T, class Device>
Status filtered_probs(const FilteredProbsArgs<T>& args, Device device) {
  return detail::sample_rows(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
