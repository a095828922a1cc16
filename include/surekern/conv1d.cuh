// Depthwise causal convolution: out[t] = activation(bias + sum(weight[i] * x[t - (W - 1) + i])).
//
//   surekern::Conv1dArgs<__nv_bfloat16> args;
//   args.x = {x, {batch, channels, length}};  // add strides for channels-last memory
//   args.weight = {weight, {channels, 4}};
//   args.activation = surekern::Activation::silu;
//   args.out = {y, {batch, channels, length}};
//   if (auto status = surekern::causal_conv1d(args, surekern::Cuda{stream}); !status) puts(status.message());
//
// `Device` is surekern::Cpu or, under nvcc, surekern::Cuda. However a sequence is cut into calls of either
// function, its outputs and final state have the same bits. On a GPU, a sequence whose slot or rewind is out
// of range gives NaN and keeps its state.
#pragma once

#include "surekern/conv1d/backward/cpu.h"
#include "surekern/conv1d/cpu.h"
#ifdef __CUDACC__
#include "surekern/conv1d/backward/cuda.cuh"
#include "surekern/conv1d/cuda.cuh"
#endif

namespace surekern {
inline namespace SUREKERN_ISA {

/// Convolves whole sequences, which continue from `state` if it is given.
template <class T, class Device>
Status causal_conv1d(const Conv1dArgs<T>& args, Device device) {
  return detail::conv1d::convolve(args, detail::conv1d::kCausalConv1d, device);
}

/// Convolves one step or a few, and advances `state` in place.
template <class T, class Device>
Status causal_conv1d_update(const Conv1dUpdateArgs<T>& args, Device device) {
  return detail::conv1d::convolve(args, detail::conv1d::kCausalConv1dUpdate, device);
}

/// The gradients of causal_conv1d, with the same bits in every run.
template <class T, class Device>
Status causal_conv1d_backward(const Conv1dBackwardArgs<T>& args, Device device) {
  return detail::conv1d::convolve_backward(args, device);
}

}  // namespace SUREKERN_ISA
}  // namespace surekern
