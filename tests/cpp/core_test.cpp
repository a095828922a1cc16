// What needs no GPU and has no Python face: launch plans, overlap at huge sizes, and random bits.
#include <algorithm>
#include <vector>

#include "expect.h"
#include "surekern/conv1d/backward/args.h"
#include "surekern/core/divisor.h"
#include "surekern/core/philox.h"
#include "surekern/cuda/log.h"
#include "surekern/norm/backward/args.h"
#include "surekern/rope/tuning.h"
#include "surekern/topp.cuh"
#include "surekern/topp/process/tuning.h"
#include "surekern/topp/tuning.h"

using namespace surekern;
using namespace surekern::detail;
using namespace surekern::detail::conv1d;
using namespace surekern::detail::norm;
using namespace surekern::detail::topp;

constexpr GpuFacts kH100{132, 206 << 10, 50 << 20, true};
constexpr GpuFacts kAda{128, 78 << 10, 72 << 20, false};

static NormPlan norm_plan(int64_t rows, int64_t width, const GpuFacts& gpu, int misalignment = 0,
                          bool adds_floats = false) {
  NormArgs<BFloat16> args;
  args.x = {address(0, misalignment), {rows, width}};
  args.out = {address(1), {rows, width}};
  if (adds_floats) args.residual = args.residual_out = {address(2), DType::float32, {rows, width}};
  NormPlan plan{};
  EXPECT(run_checked(
      args, adds_floats ? kAddRmsNorm : kRmsNorm, Cuda{},
      [&](const NormProblem& problem, auto) { return plan = plan_norm(problem, gpu), Status{}; }));
  return plan;
}

static void test_norm_plans() {
  for (const GpuFacts& gpu : {kH100, kAda}) {
    for (int64_t width = 1; width < 3'000'000; width += 1 + width / 50) {
      for (bool adds_floats : {false, true}) {
        const NormPlan many = norm_plan(70001, width, gpu, 0, adds_floats);
        EXPECT((many.kernel < NormKernel::buffered) == (width % 8 == 0));
        for (const NormPlan& plan :
             {many, norm_plan(1, width, gpu, 0, adds_floats), norm_plan(1, width, gpu, 1, adds_floats)}) {
          const int threads = plan.threads_per_row * plan.rows_per_block;
          EXPECT(threads <= kNormMaxThreads && threads % 32 == 0 &&
                 plan.shared_bytes <= gpu.shared_bytes_per_block);
          EXPECT(plan.parked_rounds >= 0 && plan.parked_rounds < plan.rounds);
          EXPECT(plan.blocks * plan.rows_per_block >= plan.rows * plan.blocks_per_row);
          EXPECT(int64_t{plan.rounds} * plan.blocks_per_row * plan.spans * plan.lanes * kSpanChunks * 8 >=
                 width);
          EXPECT(plan.blocks_per_row <= (gpu.has_clusters ? kNormMaxBlocks : 1));
          EXPECT(plan.lanes == many.lanes && plan.spans == many.spans && plan.rounds == many.rounds &&
                 plan.blocks_per_row == many.blocks_per_row);
        }
      }
    }
  }
  EXPECT(norm_plan(int64_t{1} << 35, 1, kH100).blocks == int64_t{1} << 28);
}

static void test_reading_ahead_stays_ahead_and_inside() {
  for (int64_t width : {3, 111, 4096, 65537}) {
    for (int64_t elements : {int64_t{9} << 20, int64_t{5} << 30}) {
      const int64_t rows = elements / width, first = int64_t(uintptr_t(address(0, 1)));
      const NormPlan plan = norm_plan(rows, width, kH100, 1);
      const ReadAhead& ahead = plan.ahead[NormProblem::kX];
      const uint32_t last = ahead.blocks - 1;
      EXPECT(ahead.blocks > plan.blocks / 2 && ahead.address(last) % 16 == 0 && ahead.bytes % 16 == 0);
      EXPECT(int64_t(ahead.address(last)) + ahead.bytes <= first + 2 * rows * width);
      const int64_t own = first + 2 * width * last * plan.rows_per_block / plan.blocks_per_row;
      EXPECT(std::abs(int64_t(ahead.address(last)) - own - kReadAheadBytes) < kReadAheadBytes / 8);
      EXPECT(plan.ahead[NormProblem::kSecond].blocks == 0);
    }
  }
  EXPECT(norm_plan(64, 4096, kH100).ahead[NormProblem::kX].blocks == 0);
}

static void test_convolution_plans() {
  for (int64_t length : {8, 9, 127, 1025, 2047, 524296}) {
    for (bool channels_last : {false, true}) {
      const Dims shape{3, 8192, length};
      const Dims strides = channels_last ? Dims{8192 * length, 1, 8192} : Dims{};
      Conv1dArgs<BFloat16> args;
      args.x = {address(0), shape, strides};
      args.weight = {address(1), {8192, 4}};
      args.out = {address(2), shape, strides};
      EXPECT(run_checked(args, kCausalConv1d, Cuda{}, [&](const Conv1dProblem& problem, auto, auto) {
        EXPECT(problem.has_body() && !problem.has_ends() && problem.walks_along_time() != channels_last);
        if (channels_last) {
          const AcrossChannelsPlan plan = plan_across_channels(problem, 4, kH100);
          EXPECT(plan.channels.adjacent && plan.runs * plan.run_steps >= length);
          EXPECT(plan.blocks * kConvThreads >= 3 * plan.channels.threads * plan.runs);
        } else {
          const AlongTimePlan plan = plan_along_time(problem, 4);
          EXPECT(plan.threads_per_row * kSpanChunks * 8 >= length + (length % 8 ? 7 : 0));
          EXPECT(plan.blocks * kConvThreads >= 3 * 8192 * plan.threads_per_row);
          EXPECT((plan.joined_rows > 0) == (length == 9 || length == 127));
        }
        return Status{};
      }));
    }
  }
}

static void test_norm_gradient_plans_fit_their_scratch(norm::Function function) {
  for (int64_t width = 1; width < 300'000; width += 1 + width / 50) {
    for (int64_t rows : {1, 70001}) {
      NormBackwardArgs<BFloat16> args;
      args.grad_out = {address(1), {rows, width}};
      args.grad_x = {address(2), {rows, width}};
      if (function.adds) {
        args.residual_out = View<BFloat16>{address(0), {rows, width}};
        args.grad_residual_out = View<BFloat16>{address(3), {rows, width}};
      } else {
        args.x = {address(0), {rows, width}};
      }
      const NormGradientProblem problem = describe_gradients(args, function);
      for (const GpuFacts& gpu : {kH100, kAda, GpuFacts{1, 0, 0, true}, GpuFacts{400, 0, 0, true}}) {
        const NormGradientPlan plan = plan_norm_gradients(problem, gpu);
        EXPECT(plan.threads() % 32 == 0 && plan.threads() <= plan.resident_threads && plan.parts >= 1);
        EXPECT(plan.slices * plan.threads_per_row * plan.columns >= width);
        EXPECT(plan.cluster_blocks <= (gpu.has_clusters ? kNormMaxBlocks : 1));
        EXPECT(plan.slices == 1 || plan.rows_per_block == 1);
        // As many clusters of each size as an H100 runs at once.
        constexpr int kResident[] = {0, 0, 0, 39, 30, 22, 17, 15, 15};
        if (gpu.multiprocessors == 132 && plan.cluster_blocks > 2)
          EXPECT(plan.parts <= kResident[plan.cluster_blocks] * plan.resident_blocks());
        // The smallest GPU has 99 KB.
        EXPECT(table_bytes(problem, plan) * plan.resident_blocks() <= 96 << 10);
        EXPECT(!plan.finds_rows_first() || plan.threads() <= kNormMaxThreads / 2);
        EXPECT(row_gradient_bytes(problem, plan) + 4 * problem.part_sums(plan.parts).floats() <=
               workspace_bytes(args, Cuda{}));
      }
    }
  }
}

static void test_convolution_gradient_plans_fit_their_scratch() {
  for (int64_t length = 1; length < 1'000'000; length += 1 + length / 7) {
    for (int64_t channels : {8, 4096}) {
      const Dims shape{3, channels, length};
      Conv1dBackwardArgs<BFloat16> args;
      args.x = {address(0), shape};
      args.weight = {address(1), {channels, 4}};
      args.grad_out = {address(2), shape};
      args.grad_x = {address(3), shape};
      const ConvGradientProblem problem = describe_gradients(args);
      const ConvGradientPlan plan = plan_conv_gradients(problem, 4);
      EXPECT(size_t(4 * problem.part_sums(plan.parts).floats()) <= workspace_bytes(args, Cuda{}));
      EXPECT(plan.parts * (plan.walks_along_time ? 8 * plan.time.part_chunks : plan.run_tokens) >=
             3 * length);
    }
  }
}

static void test_sampling_plans() {
  SamplingProblem problem{};
  problem.state.slots = 1;  // so that any top-k may come
  for (const GpuFacts& gpu : {kH100, kAda}) {
    for (int64_t vocabulary = 0; vocabulary <= kMaxVocabulary; vocabulary += 1 + vocabulary / 9) {
      for (int64_t rows : {1, 20, 1000}) {
        problem.vocabulary = int32_t(vocabulary);
        problem.rows.count = rows;
        const SamplingPlan plan = plan_sampling(problem, problem.rows.count, gpu);
        const int64_t covered =
            int64_t{plan.blocks_per_row} * plan.rounds_per_block * plan.sheets_per_round * kSheet;
        EXPECT(covered >= vocabulary && covered < INT32_MAX && plan.rounds_per_block <= kMaxRounds);
        EXPECT(plan.spare_arrays >= kShortlistArrays && plan.shared_bytes() <= gpu.shared_bytes_per_block);
        EXPECT(plan.blocks_per_row <= (gpu.has_clusters ? kSamplingMaxBlocks : 1));
      }
    }
  }
}

static void test_rows_past_whole_waves_go_first_on_clusters() {
  EXPECT(rows_of_next_launch(133, 50000, kH100) == 1 && rows_of_next_launch(330, 50000, kH100) == 66);
  for (int64_t rows : {5, 100, 132, 199, 264}) EXPECT(rows_of_next_launch(rows, 50000, kH100) == rows);
  EXPECT(rows_of_next_launch(133, kSheet, kH100) == 133);
  EXPECT(rows_of_next_launch(kAda.multiprocessors + 1, 50000, kAda) == kAda.multiprocessors + 1);
}

static void test_slices_cover_a_row() {
  ProcessProblem problem{};
  for (int64_t vocabulary = 1; vocabulary <= kMaxVocabulary; vocabulary += 1 + vocabulary / 9) {
    for (int64_t rows : {1, 20, 5000}) {
      problem.vocabulary = int32_t(vocabulary);
      problem.rows.count = rows;
      const ProcessPlan plan = plan_process(problem, kH100);
      EXPECT(plan.slice_ids % 32 == 0 && plan.slice_ids <= kMostSliceIds);
      EXPECT(ceil_div<int64_t>(vocabulary, plan.slice_ids) == plan.slices);
    }
  }
}

static void test_rope_plans() {
  using namespace surekern::detail::rope;
  alignas(16) static char memory[32];
  for (int size = 1; size <= kMaxRopeHeadSize; ++size) {
    for (int heads : {1, 1000}) {
      const AnyInput q{memory, DType::float16, {900, heads, size}}, k{memory, DType::float16, {900, 1, size}};
      const Strided<1> weight(AnyInput{memory, DType::float16, {size}});
      RopeGradientProblem problem{};
      problem.heads[0] = {Strided<4>(q), Strided<4>(q), weight, heads};
      problem.heads[1] = {Strided<4>(k), Strided<4>(k), weight, 1};
      problem.size = size;
      problem.turned_pairs = size / 2;
      problem.tokens = problem.length = 900;
      const RopePlan plan = plan_rope(problem, 2, kH100, problem.inputs);
      const int threads = plan.lanes * plan.rows;
      EXPECT(plan.lanes * pairs_in(plan.access, 2) >= problem.pairs());
      EXPECT(threads <= kRopeMaxThreads && threads % 32 == 0);
      EXPECT((plan.access == Access::wide_halves) == (size % 16 == 0));
      int64_t dealt = 0;
      for (int64_t item = 0; item < plan.deals[0].items; ++item) dealt += plan.deals[0].heads_of(item);
      EXPECT(dealt == heads);
      const GradientBlocks blocks(problem, plan, kH100);
      EXPECT(blocks.of[0] > 0 && blocks.of[1] > 0 && blocks.of[0] + blocks.of[1] <= kMostRopeParts);
    }
  }
}

/// Under AddressSanitizer, which sees a read past lists of exactly this length.
static void test_setup_reads_only_the_values_given() {
  std::vector<uint64_t> memory(ceil_div<size_t>(SamplerState::bytes(256), 8));
  for (int count : {1, 3, 8}) {
    std::fill(memory.begin(), memory.end(), 0);
    std::vector<int32_t> slots(count);
    for (int i = 0; i < count; ++i) slots[i] = 255 - 31 * i;
    const std::vector<float> decays(count, 0.5f);
    SetupArgs args;
    args.state = SamplerState::in(memory.data(), 256);
    args.slots = {slots.data(), {count}};
    args.top_p_decay = args.top_p_min = {decays.data(), {count}};
    args.top_p_reset_id = args.slots;
    args.seed = 1;
    EXPECT(setup_slots(args, Cpu{}));
    EXPECT(std::count(args.state.is_set, args.state.is_set + 256, 1) == count);
    EXPECT(args.state.top_p_decay[slots.back()] == 0.5f && args.state.top_p_reset_id[255] == 255);
  }
}

static void test_extreme_random_words_pick_kept_tokens() {
  std::vector<float> logits(1001, -kInfinity), scratch(CpuRow::scratch_floats(1001));
  logits[5] = logits[998] = 0;
  CpuRow row(Line<const float>{logits.data(), 1}, 1001, 1, scratch.data());
  const Mass mass = row.weigh(kKeepAll);
  EXPECT(id_at(row.pick(uniform_below(0, mass))) == 5 && id_at(row.pick(uniform_below(~0ull, mass))) == 998);
}

static void test_division_by_multiplying_is_exact() {
  for (unsigned value : {1u, 2u, 3u, 7u, 48u, 132u, 641u, (1u << 29) + 1, (1u << 30) - 1, 1u << 30}) {
    const unsigned last_multiple = INT32_MAX / value * value;
    for (unsigned number : {0u, value - 1, value, last_multiple - 1, last_multiple, unsigned{INT32_MAX}}) {
      EXPECT(Divisor(value).quotient(number) == number / value &&
             Divisor(value).remainder(number) == number % value);
    }
  }
}

static void test_long_interleaved_views_are_disjoint() {
  constexpr int64_t kLength = 4'000'000'000;
  const AnyInput even{address(0), {kLength}, {2}};
  EXPECT(!share_memory(even, AnyInput{address(0, 1), {kLength}, {4}}));
  EXPECT(share_memory(even, AnyInput{address(0, 1), {kLength}, {3}}));
  EXPECT(share_memory(AnyInput{address(0, 1), {kLength}, {4}},
                      AnyInput{address(0), DType::float32, {kLength}, {2}}));
}

static void test_the_log_names_a_kernel_with_its_variant() {
  EXPECT(readable_name(
             "_ZN8surekern6detail4fmha18merge_parts_kernelINS_8BFloat16ELi4EEEvNS1_14DecodingParamsE") ==
         "fmha::merge_parts_kernel<BFloat16, 4>");
}

static void test_random_bits() {
  // The known answers published with Random123, D. E. Shaw Research's implementation.
  EXPECT(philox(0, 0, 0) == 0xe169c58d'6627e8d5);
  EXPECT(philox(~0ull, ~0ull, ~0ull) == 0x41c83b0e'408f276d);
  EXPECT(philox(0x299f31d0'a4093822, 0x85a308d3'243f6a88, 0x03707344'13198a2e) == 0x94fdcceb'd16cfe09);
  for (uint64_t bound : {1ull, 1000ull, 1ull << 63}) {
    EXPECT(uniform_below(0, bound) == 0 && uniform_below(~0ull, bound) == bound - 1);
  }
}

int main() {
  test_norm_plans();
  test_reading_ahead_stays_ahead_and_inside();
  test_convolution_plans();
  test_norm_gradient_plans_fit_their_scratch(kRmsNormBackward);
  test_norm_gradient_plans_fit_their_scratch(kAddRmsNormBackward);
  test_convolution_gradient_plans_fit_their_scratch();
  test_sampling_plans();
  test_rows_past_whole_waves_go_first_on_clusters();
  test_slices_cover_a_row();
  test_rope_plans();
  test_setup_reads_only_the_values_given();
  test_extreme_random_words_pick_kept_tokens();
  test_division_by_multiplying_is_exact();
  test_long_interleaved_views_are_disjoint();
  test_the_log_names_a_kernel_with_its_variant();
  test_random_bits();
  return failures != 0;
}
