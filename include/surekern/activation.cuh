// The gate of an MLP, as in SwiGLU and GeGLU: out = activation(gate) * up, rounded once.
//
//   surekern::GatedActivationArgs<__half> args;
//   args.gate = {projected, {rows, width}, {2 * width, 1}};
//   args.up = {projected + width, {rows, width}, {2 * width, 1}};
//   args.out = {y, {rows, width}};
//   if (auto status = surekern::gated_activation(args, surekern::Cuda{stream}); !status)
//   puts(status.message());
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. An element has the same bits in any batch and
// layout.
#pragma once

#include "surekern/activation/cpu.h"
#ifdef __CUDACC__
#include "surekern/activation/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

template <class T, class Device>
Status gated_activation(const GatedActivationArgs<T>& args, Device device) {
  return detail::activation::activate<false>(args, device);
}

template <class T, class Device>
Status gated_activation_backward(const GatedActivationBackwardArgs<T>& args, Device device) {
  return detail::activation::activate<true>(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
