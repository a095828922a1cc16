// Normalisation over the last axis: out = normalised * (weight + weight_offset) + bias, rounded once.
//
//   surekern::NormArgs<__half> args;
//   args.x = {x, {rows, width}};
//   args.weight = {weight, {width}};
//   args.out = {y, {rows, width}};
//   if (auto status = surekern::rms_norm(args, surekern::Cuda{stream}); !status) puts(status.message());
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. A row has the same bits in any batch and layout.
#pragma once

#include "surekern/norm/backward/cpu.h"
#include "surekern/norm/cpu.h"
#ifdef __CUDACC__
#include "surekern/norm/backward/cuda.cuh"
#include "surekern/norm/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// Normalises to x / sqrt(mean(x^2) + eps).
template <class T, class Device>
Status rms_norm(const NormArgs<T>& args, Device device) {
  return detail::norm::normalise(args, detail::norm::kRmsNorm, device);
}

/// Normalises to (x - mean) / sqrt(variance + eps).
template <class T, class Device>
Status layer_norm(const NormArgs<T>& args, Device device) {
  return detail::norm::normalise(args, detail::norm::kLayerNorm, device);
}

/// Writes x + residual to residual_out, and the rms_norm of that rounded sum to out.
template <class T, class Device>
Status add_rms_norm(const NormArgs<T>& args, Device device) {
  return detail::norm::normalise(args, detail::norm::kAddRmsNorm, device);
}

/// Writes x + residual to residual_out, and the layer_norm of that rounded sum to out.
template <class T, class Device>
Status add_layer_norm(const NormArgs<T>& args, Device device) {
  return detail::norm::normalise(args, detail::norm::kAddLayerNorm, device);
}

/// The rms_norm of x * silu(gate), or with `norm_first` the rms_norm of x, times silu(gate).
template <class T, class Device>
Status gated_rms_norm(const NormArgs<T>& args, Device device) {
  return detail::norm::normalise(args, detail::norm::kGatedRmsNorm, device);
}

// The gradients of each. They have the same bits in every run, and a row's also in any batch and layout.

template <class T, class Device>
Status rms_norm_backward(const NormBackwardArgs<T>& args, Device device) {
  return detail::norm::normalise_backward(args, detail::norm::kRmsNormBackward, device);
}

template <class T, class Device>
Status layer_norm_backward(const NormBackwardArgs<T>& args, Device device) {
  return detail::norm::normalise_backward(args, detail::norm::kLayerNormBackward, device);
}

template <class T, class Device>
Status add_rms_norm_backward(const NormBackwardArgs<T>& args, Device device) {
  return detail::norm::normalise_backward(args, detail::norm::kAddRmsNormBackward, device);
}

template <class T, class Device>
Status add_layer_norm_backward(const NormBackwardArgs<T>& args, Device device) {
  return detail::norm::normalise_backward(args, detail::norm::kAddLayerNormBackward, device);
}

template <class T, class Device>
Status gated_rms_norm_backward(const NormBackwardArgs<T>& args, Device device) {
  return detail::norm::normalise_backward(args, detail::norm::kGatedRmsNormBackward, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
