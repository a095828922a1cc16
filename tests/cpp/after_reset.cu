// A kernel that needs more than the default shared memory, before and after its context is replaced.
#include <cstdio>
#include <surekern/topp.cuh>

static void draw() {
  constexpr int kVocabulary = 100000;
  float* logits = nullptr;
  if (cudaMallocHost(&logits, (kVocabulary + 1) * sizeof(float)) != cudaSuccess) return;
  for (int id = 0; id <= kVocabulary; ++id) logits[id] = id == 777 ? 100.0f : 0.0f;
  int32_t* const token = reinterpret_cast<int32_t*>(logits + kVocabulary);

  surekern::SampleArgs<float> args;
  args.logits = {logits, {1, kVocabulary}};
  args.top_k = 5000;
  args.seed = 1;
  args.out = {token, {1}};
  if (const auto status = surekern::sample(args, surekern::Cuda{}); !status) std::puts(status.message());
  if (cudaDeviceSynchronize() == cudaSuccess) std::printf("%d\n", int(*token));
}

int main() {
  draw();
  cudaDeviceReset();
  draw();
}
