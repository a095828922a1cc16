// A toy layer on the CPU: a norm, a convolution, a scan and attention, then a token from the last row.
//
//   g++ -std=c++17 -O2 -march=native -fopenmp -I include cpp/examples/on_cpu.cpp -o on_cpu
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <surekern/conv1d.cuh>
#include <surekern/fmha.cuh>
#include <surekern/norm.cuh>
#include <surekern/scan.cuh>
#include <surekern/topp.cuh>
#include <vector>

constexpr int kTokens = 200, kHeads = 4, kHeadSize = 64, kWidth = kHeads * kHeadSize, kTaps = 4;

static void check(const surekern::Status& status) {
  if (status) return;
  std::fprintf(stderr, "%s\n", status.message());
  std::exit(1);
}

static std::vector<float> wave(int count) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = float(std::sin(0.37 * i));
  return values;
}

int main() {
  const surekern::Cpu cpu{2};
  std::vector<float> x = wave(kTokens * kWidth), y(x.size()), z(x.size());
  const std::vector<float> taps = wave(kWidth * kTaps);

  surekern::NormArgs<float> norm;
  norm.x = {x.data(), {kTokens, kWidth}};
  norm.out = {x.data(), {kTokens, kWidth}};
  check(surekern::rms_norm(norm, cpu));

  // The axes are (batch, channels, length), and strides say that channels are last in memory.
  surekern::Conv1dArgs<float> conv;
  conv.x = {x.data(), {1, kWidth, kTokens}, {0, 1, kWidth}};
  conv.weight = {taps.data(), {kWidth, kTaps}};
  conv.activation = surekern::Activation::silu;
  conv.out = {y.data(), {1, kWidth, kTokens}, {0, 1, kWidth}};
  check(surekern::causal_conv1d(conv, cpu));

  // Strides of 0 give every token and head the same step and rate.
  const float step = 1.0f / 2048, rate = -256;
  surekern::SelectiveScanArgs<float> scan;
  scan.x = scan.B = scan.C = {y.data(), {1, kTokens, kHeads, kHeadSize}};
  scan.dt = {&step, {1, kTokens, kHeads}, {0, 0, 0}};
  scan.A = {&rate, {kHeads}, {0}};
  scan.out = {z.data(), {1, kTokens, kHeads, kHeadSize}};
  check(surekern::selective_scan(scan, cpu));

  surekern::AttentionArgs<float> attention;
  attention.q = attention.k = {y.data(), {1, kTokens, kHeads, kHeadSize}};
  attention.v = {z.data(), {1, kTokens, kHeads, kHeadSize}};
  attention.causal = true;
  attention.out = {x.data(), {1, kTokens, kHeads, kHeadSize}};
  check(surekern::attention(attention, cpu));

  const float* logits = x.data() + (kTokens - 1) * kWidth;
  int64_t token = -1;
  surekern::SampleArgs<float> sampling;
  sampling.logits = {logits, {1, kWidth}};
  sampling.top_k = 5;
  sampling.seed = 7;
  sampling.out = {&token, {1}};
  check(surekern::sample(sampling, cpu));

  std::printf("token %d has logit %.4f\n", int(token), logits[token]);
}
