// The layer of on_cpu.cpp in bfloat16, on a stream of its own.
//
//   nvcc -std=c++17 -gencode=arch=compute_90a,code=sm_90a -I include cpp/examples/on_gpu.cu -o on_gpu
#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <surekern/conv1d.cuh>
#include <surekern/fmha.cuh>
#include <surekern/norm.cuh>
#include <surekern/scan.cuh>
#include <surekern/topp.cuh>
#include <vector>

using Value = __nv_bfloat16;
constexpr int kTokens = 200, kHeads = 4, kHeadSize = 64, kWidth = kHeads * kHeadSize, kTaps = 4;

static void fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}
static void check(const surekern::Status& status) {
  if (!status) fail(status.message());
}
static void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

/// Allocated and freed in the stream's order, so it may end while work on it is still queued.
template <class T>
struct DeviceArray {
  DeviceArray(size_t count, cudaStream_t owner) : stream(owner) {
    if (count > 0) check(cudaMallocAsync(&data, count * sizeof(T), stream));
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() {
    if (data) cudaFreeAsync(data, stream);
  }

  T* data = nullptr;
  cudaStream_t stream;
};

static void fill_with_wave(const DeviceArray<Value>& array, int count) {
  std::vector<Value> values(count);
  for (int i = 0; i < count; ++i) values[i] = __float2bfloat16(float(std::sin(0.37 * i)));
  check(cudaMemcpyAsync(array.data, values.data(), count * sizeof(Value), cudaMemcpyDefault, array.stream));
}

static void run_layer(cudaStream_t stream) {
  const surekern::Cuda cuda{stream};
  const DeviceArray<Value> x(kTokens * kWidth, stream), y(kTokens * kWidth, stream),
      z(kTokens * kWidth, stream), taps(kWidth * kTaps, stream);
  fill_with_wave(x, kTokens * kWidth);
  fill_with_wave(taps, kWidth * kTaps);

  surekern::NormArgs<Value> norm;
  norm.x = {x.data, {kTokens, kWidth}};
  norm.out = {x.data, {kTokens, kWidth}};
  check(surekern::rms_norm(norm, cuda));

  surekern::Conv1dArgs<Value> conv;
  conv.x = {x.data, {1, kWidth, kTokens}, {0, 1, kWidth}};
  conv.weight = {taps.data, {kWidth, kTaps}};
  conv.activation = surekern::Activation::silu;
  conv.out = {y.data, {1, kWidth, kTokens}, {0, 1, kWidth}};
  check(surekern::causal_conv1d(conv, cuda));

  const float step_and_rate[] = {1.0f / 2048, -256};
  const DeviceArray<float> numbers(2, stream);
  check(cudaMemcpyAsync(numbers.data, step_and_rate, sizeof step_and_rate, cudaMemcpyDefault, stream));
  surekern::SelectiveScanArgs<Value> scan;
  scan.x = scan.B = scan.C = {y.data, {1, kTokens, kHeads, kHeadSize}};
  scan.dt = {numbers.data, {1, kTokens, kHeads}, {0, 0, 0}};
  scan.A = {numbers.data + 1, {kHeads}, {0}};
  scan.out = {z.data, {1, kTokens, kHeads, kHeadSize}};
  const size_t part_bytes = surekern::workspace_bytes(scan, cuda);
  const DeviceArray<char> parts(part_bytes, stream);
  scan.workspace = {parts.data, part_bytes};
  check(surekern::selective_scan(scan, cuda));

  surekern::AttentionArgs<Value> attention;
  attention.q = attention.k = {y.data, {1, kTokens, kHeads, kHeadSize}};
  attention.v = {z.data, {1, kTokens, kHeads, kHeadSize}};
  attention.causal = true;
  attention.out = {x.data, {1, kTokens, kHeads, kHeadSize}};
  const size_t scratch_bytes = surekern::workspace_bytes(attention, cuda);
  const DeviceArray<char> scratch(scratch_bytes, stream);
  attention.workspace = {scratch.data, scratch_bytes};
  check(surekern::attention(attention, cuda));

  const Value* last_row = x.data + (kTokens - 1) * kWidth;
  const DeviceArray<int64_t> drawn(1, stream);
  surekern::SampleArgs<Value> sampling;
  sampling.logits = {last_row, {1, kWidth}};
  sampling.top_k = 5;
  sampling.seed = 7;
  sampling.out = {drawn.data, {1}};
  check(surekern::sample(sampling, cuda));

  int64_t token = -1;
  Value logits[kWidth];
  check(cudaMemcpyAsync(&token, drawn.data, sizeof token, cudaMemcpyDefault, stream));
  check(cudaMemcpyAsync(logits, last_row, sizeof logits, cudaMemcpyDefault, stream));
  check(cudaStreamSynchronize(stream));
  std::printf("token %d has logit %.4f\n", int(token), __bfloat162float(logits[token]));
}

int main() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  run_layer(stream);
  check(cudaStreamDestroy(stream));
}
