// On each kind of GPU, common calls get the kernels that the manual names, and
// every plan fits. It needs no GPU.
#include "cards.h"

#include <tuple>

#include "surekern/fmha/backward/choice.h"
#include "surekern/fmha/choice.h"
#include "surekern/norm/backward/args.h"
#include "surekern/scan/backward/args.h"
#include "surekern/topp/tuning.h"

using namespace surekern;
using namespace surekern::detail;
using namespace surekern::detail::fmha;
using namespace surekern::detail::norm;
using namespace surekern::detail::topp;

static AttentionArgs<> dense(int64_t queries, int64_t keys, int size, DType type = DType::bfloat16) {
  AttentionArgs<> args;
  args.q = {address(0), type, {4, queries, 32, size}};
  args.k = {address(1), type, {4, keys, 8, size}};
  args.v = {address(2), type, {4, keys, 8, size}};
  args.out = {address(3), type, args.q.shape};
  args.causal = true;
  return args;
}

/// With `tokens`, the queries are packed.
static AttentionArgs<> paged(int64_t queries, int size, DType stored, int64_t tokens = 0) {
  AttentionArgs<> args = dense(queries, 0, size);
  args.k = args.v = {};
  args.k_cache = {address(1), stored, {2048, 16, 8, size}};
  args.v_cache = {address(2), stored, {2048, 16, 8, size}};
  args.page_table = {address(4), DType::int32, {4, 512}};
  args.kv_lens = {address(5), DType::int32, {4}};
  if (tokens == 0) return args;
  args.q = {address(0), {tokens, 32, size}};
  args.out = {address(3), args.q.shape};
  args.cu_seqlens_q = {address(6), DType::int32, {5}};
  return args;
}

/// Whether the call gets these kernels, and if it decodes, whether that fits and splits the keys.
static bool gets(const AttentionArgs<>& args, const GpuFacts& gpu, bool decodes, TileKernel rest) {
  EXPECT(check_shapes(args, args.page_table ? kPagedAttention : kAttention));
  const AttentionProblem problem = describe_problem(args);
  const DecodingShape shape(problem);
  const AttentionChoice choice = choose_kernels(problem, shape, AttentionKernel::any, true, gpu);
  const auto fits_and_splits = [&](auto tiles) {
    using Tiles = typename decltype(tiles)::type;
    return Tiles::kSharedBytes <= gpu.shared_bytes_per_block &&
           plan_decoding<Tiles>(problem, shape, gpu).ranges > 1;
  };
  return choice.decodes == decodes && choice.rest == rest &&
         (!decodes || dispatch_decoding_tiles<BFloat16>(problem, shape, gpu, fits_and_splits));
}

static TileKernel gradient_kernel(const AttentionArgs<>& forward, const GpuFacts& gpu) {
  AttentionBackwardArgs<> args(forward);
  args.grad_out = args.grad_q = args.out;
  args.grad_k = args.grad_v = {address(4), args.k.dtype, args.k.shape};
  const GradientProblem problem = describe_gradients(args);
  return choose_gradient_kernel(problem, AttentionKernel::any, gpu);
}

static void test_attention(const GpuFacts& gpu) {
  const TileKernel fastest = gpu.has_wgmma ? TileKernel::hopper : TileKernel::portable;
  for (int size : {64, 80, 96, 128, 192, 256}) {
    for (int64_t queries : {1, 4, 16}) EXPECT(gets(dense(queries, 8192, size), gpu, true, TileKernel::none));
    for (DType stored : {DType::bfloat16, DType::float8_e4m3fn}) {
      for (int64_t queries : {1, 4, 16}) {
        AttentionArgs<> args = paged(queries, size, stored);
        EXPECT(gets(args, gpu, true, TileKernel::none));
        args.window = {1023, 0};
        args.softcap = 50;
        EXPECT(gets(args, gpu, true, TileKernel::none));
        args.batch_invariant = true;
        EXPECT(gets(args, gpu, false, fastest));
      }
      EXPECT(gets(paged(512, size, stored), gpu, false, fastest));
      EXPECT(gets(paged(0, size, stored, 515), gpu, true, fastest));
    }
    EXPECT(gets(dense(4096, 4096, size), gpu, false, fastest));
    EXPECT(gradient_kernel(dense(4096, 4096, size), gpu) == fastest);
  }
  EXPECT(gets(dense(32, 32, 64), gpu, false, TileKernel::portable));
  EXPECT(gets(dense(4096, 4096, 60), gpu, false, TileKernel::portable));
  for (int64_t queries : {1, 4096}) {
    EXPECT(gets(dense(queries, 4096, 512), gpu, false, fastest));
    EXPECT(gets(dense(queries, 4096, 576), gpu, false, TileKernel::portable));
    EXPECT(gets(dense(queries, 4096, 256, DType::float32), gpu, false, TileKernel::portable));
    EXPECT(gets(dense(queries, 4096, 264, DType::float32), gpu, false, TileKernel::general));
  }
  for (const AttentionArgs<>& args : {dense(4096, 4096, 512), dense(16, 4096, 64, DType::float32)})
    EXPECT(gradient_kernel(args, gpu) == TileKernel::portable);
  EXPECT(gradient_kernel(dense(15, 4096, 64, DType::float32), gpu) == TileKernel::general);
}

static void test_norms(const GpuFacts& gpu) {
  for (int64_t width : {768, 4096, 4099, 16384, 65536, 1 << 20}) {
    NormBackwardArgs<BFloat16> args;
    args.x = args.grad_out = {address(0), {4096, width}};
    args.out = args.grad_x = {address(1), {4096, width}};
    const NormArgs<BFloat16>& forward = args;
    EXPECT(run_checked(forward, kRmsNorm, Cuda{}, [&](const NormProblem& problem, auto) {
      const NormPlan plan = plan_norm(problem, gpu);
      EXPECT(plan.shared_bytes <= gpu.shared_bytes_per_block);
      EXPECT((plan.blocks_per_row > 1) == (gpu.has_clusters && width >= 65536));
      return Status{};
    }));
    const NormGradientProblem problem = describe_gradients(args, kRmsNormBackward);
    const NormGradientPlan plan = plan_norm_gradients(problem, gpu);
    EXPECT(table_bytes(problem, plan) <= gpu.shared_bytes_per_block);
    EXPECT(plan.finds_rows_first() == (width > (gpu.has_clusters ? 65536 : 8192)));
  }
}

static void test_sampling(GpuFacts gpu) {
  gpu.shared_bytes_per_block -= 21 << 10;  // the kernel's static arrays
  SamplingProblem problem{};
  problem.state.slots = problem.rows.count = 1;
  for (int32_t vocabulary : {32000, 151936, 262144}) {
    problem.vocabulary = vocabulary;
    const SamplingPlan plan = plan_sampling(problem, problem.rows.count, gpu);
    EXPECT(plan.spare_arrays >= kShortlistArrays && plan.shared_bytes() <= gpu.shared_bytes_per_block);
    EXPECT((plan.blocks_per_row > 1) == gpu.has_clusters);
  }
}

static scan::ScanProblem mamba(int64_t batch, int64_t length, int heads, int size, int entries,
                               DType type = DType::bfloat16) {
  SelectiveScanArgs<> args;
  args.x = {address(0), type, {batch, length, heads, size}};
  args.dt = {address(1), type, {batch, length, heads}};
  args.A = {address(2), DType::float32, size == 1 ? Dims{heads, entries} : Dims{heads}};
  args.B = args.C = {address(3), type, {batch, length, 1, entries}};
  args.out = {address(4), type, args.x.shape};
  EXPECT(check_shapes(args, scan::kSelectiveScan));
  return describe_problem(args, scan::kSelectiveScan);
}

static void test_scans(const GpuFacts& gpu) {
  using scan::ScanKernel;
  EXPECT(choose_kernel(mamba(4, 4096, 128, 64, 128)) == ScanKernel::chunked);
  EXPECT(choose_kernel(mamba(4, 4096, 5120, 1, 16)) == ScanKernel::narrow);
  for (const auto& problem : {mamba(4, 4, 128, 64, 128), mamba(4, 4096, 128, 64, 256),
                              mamba(4, 4096, 128, 64, 128, DType::float32)})
    EXPECT(choose_kernel(problem) == ScanKernel::recurrent);

  for (scan::ScanProblem step : {mamba(4, 1, 128, 64, 128), mamba(4, 1, 5120, 1, 16)}) {
    step.state = step.state_out =
        Strided<4>(AnyOutput{address(5), DType::float32, {4, step.heads, step.head_size, step.state_size}});
    EXPECT(choose_kernel(step) == ScanKernel::step);
    step.state.data = static_cast<float*>(step.state.data) + 1;
    EXPECT(choose_kernel(step) == ScanKernel::recurrent);
  }

  const auto parts = [&](const scan::ScanProblem& problem) {
    const int64_t count = schedule_for(problem, ScanKernel::chunked, gpu, address(5)).parts;
    EXPECT(count <= scan::ScratchLayout(problem).most_parts);
    return count;
  };
  scan::ScanProblem few_heads = mamba(1, 32768, 16, 64, 128);
  EXPECT(parts(few_heads) * 16 > gpu.multiprocessors);
  EXPECT(parts(mamba(8, 4096, 128, 64, 128)) == 0);
  few_heads.is_invariant = true;
  EXPECT(parts(few_heads) == 0);

  for (int size : {16, 128, 256}) {
    for (int64_t length : {8192, 32768, 1 << 20}) {
      scan::ScanProblem delta = mamba(1, length, 8, size, size);
      delta.rule = scan::Rule::delta;
      EXPECT(size > 128 || parts(delta) > 1);
      // A state for each part, and a few floats for each token and head.
      const scan::ScratchLayout layout(delta);
      EXPECT(layout.bytes <= sizeof(float) * 8 * size_t(layout.most_parts * size * size + 9 * length));
    }
  }
}

/// The sizes that docs/scan.md gives, which grow with the tokens and no faster.
static void test_scans_backward() {
  const auto scratch_over_outputs = [](const scan::ScanProblem& forward, scan::Rule rule, int groups) {
    scan::GradientProblem problem{};
    static_cast<scan::ScanProblem&>(problem) = forward;
    problem.rule = rule, problem.groups = groups, problem.group_heads = problem.heads / groups;
    return double(scan::GradientParams(problem, nullptr).bytes) /
           double(problem.tokens() * problem.channels() * size_of(problem.v.dtype));
  };
  for (int64_t length : {4096, 65536}) {
    for (const auto& [type, of_mamba2, of_delta] :
         {std::tuple(DType::bfloat16, 2.35, 8.1), {DType::float16, 4.35, 12.1}, {DType::float32, 5.5, 8.1}}) {
      EXPECT(scratch_over_outputs(mamba(4, length, 128, 64, 128, type), scan::Rule::selective, 8) <
             of_mamba2);
      EXPECT(scratch_over_outputs(mamba(4, length, 32, 128, 128, type), scan::Rule::delta, 32) < of_delta);
    }
    EXPECT(scratch_over_outputs(mamba(4, length, 5120, 1, 16), scan::Rule::by_entry, 1) < 0.9);
  }
  EXPECT(scratch_over_outputs(mamba(16, 512, 5120, 1, 16), scan::Rule::by_entry, 1) < 1.35);
}

/// Heads of one column take another kernel with resets, whose scratch a traced call must get too.
static void test_resets_without_addresses() {
  const auto kernel = [](bool resets) {
    SelectiveScanArgs<> args;
    args.x = {nullptr, DType::bfloat16, {2, 512, 64, 1}};
    args.dt = {nullptr, DType::bfloat16, {2, 512, 64}};
    args.A = {nullptr, DType::float32, {64}};
    args.B = args.C = {nullptr, DType::bfloat16, {2, 512, 1, 16}};
    if (resets) args.resets = {nullptr, DType::boolean, {2, 512}};
    return kernel_for_sequences(describe_problem(args, scan::kSelectiveScan));
  };
  EXPECT(kernel(false) == scan::ScanKernel::narrow && kernel(true) == scan::ScanKernel::chunked);
}

int main() {
  test_scans_backward();
  test_resets_without_addresses();
  for (const Card& card : kCards) {
    const int before = failures;
    test_attention(card.gpu);
    test_norms(card.gpu);
    test_sampling(card.gpu);
    test_scans(card.gpu);
    if (failures > before) std::printf("on %s\n", card.name);
  }
  return failures != 0;
}
