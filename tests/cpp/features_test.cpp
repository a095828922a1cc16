// No GPU kernel ignores an option of attention: each option is a feature, and on each kind of GPU each
// feature reaches only variants that declare it. It needs no GPU.
#include <set>

#include "cards.h"
#include "surekern/fmha/backward/choice.h"
#include "surekern/fmha/choice.h"

using namespace surekern;
using namespace surekern::detail;
using namespace surekern::detail::fmha;

/// Every variant reads these, or the host does.
const std::set<std::string> kNoFeatures = {
    "q",   "k",   "v",      "k_cache",   "v_cache",      "page_table",   "k_scale", "v_scale", "scale",
    "out", "lse", "kernel", "workspace", "max_seqlen_q", "cu_seqlens_k", "seed",    "step"};

static AttentionArgs<> plain(Function function, int64_t queries, int size) {
  AttentionArgs<> args;
  const Dims rows = function.packed ? Dims{4 * queries, 32, size} : Dims{4, queries, 32, size};
  const Dims keys = function.packed ? Dims{4096, 8, size} : Dims{4, 1024, 8, size};
  args.q = {address(0), rows};
  args.out = {address(1), rows};
  (function.paged ? args.k_cache : args.k) = AnyInput{address(2), keys};
  (function.paged ? args.v_cache : args.v) = AnyInput{address(3), keys};
  if (function.paged) args.page_table = {address(4), DType::int32, {4, 8}};
  return args;
}

/// To something other than its default. Plans look at little but whether it is there.
template <class Member>
static void turn_on(Member& member) {
  if constexpr (std::is_base_of_v<Array, Member>) {
    member = {address(5), DType::int32, {4}};
  } else if constexpr (std::is_assignable_v<Member&, int>) {
    member = 3;
  }
}

static void expect_declared(const AttentionArgs<>& args, const GpuFacts& gpu) {
  const AttentionProblem problem = describe_problem(args);
  const auto declares = [&](auto tiles) -> Status {
    EXPECT(decltype(tiles)::type::kServes.covers(features_of(problem)));
    return {};
  };
  const DecodingShape shape(problem);
  const AttentionChoice choice = choose_kernels(problem, shape, AttentionKernel::any, true, gpu);
  EXPECT(choice.rest != TileKernel::general);
  if (choice.decodes) EXPECT(dispatch_decoding_tiles<BFloat16>(problem, shape, gpu, declares));
  if (choice.rest == TileKernel::hopper) EXPECT(dispatch_hopper_tiles(problem, declares));
  if (choice.rest == TileKernel::portable) EXPECT(dispatch_portable_tiles<BFloat16>(problem, gpu, declares));
  if (problem.pages) return;

  AttentionBackwardArgs<> backward(args);
  backward.grad_out = backward.grad_q = args.out;
  backward.grad_k = backward.grad_v = {address(6), args.k.shape};
  const GradientProblem gradients = describe_gradients(backward);
  const TileKernel kernel = choose_gradient_kernel(gradients, AttentionKernel::any, gpu);
  EXPECT(kernel != TileKernel::general);
  EXPECT(kernel == TileKernel::hopper ? for_each_hopper_pass(gradients, declares)
                                      : for_each_portable_pass<BFloat16>(gradients, declares));
}

/// Calls `body(name, args)` with each option of `function` turned on by itself.
template <class Body>
static void for_each_option(Function function, int64_t queries, int size, Body body) {
  const AttentionArgs<> usual = plain(function, queries, size);
  AttentionArgs<> args = usual;
  for_each_field(args, function, [&](const Field& field, const auto& member) {
    if (field.use != Field::Use::taken || kNoFeatures.count(field.name)) return;
    turn_on(const_cast<std::decay_t<decltype(member)>&>(member));
    body(field.name, args);
    if (args.mask) args.mask.dtype = DType::boolean, body(field.name, args);
    args = usual;
  });
  args.scale = 1e30f;
  body("scale", args);
  args = usual;
  args.k_cache.dtype = args.v_cache.dtype = DType::float8_e4m3fn;
  if (function.paged) body("k_cache", args);
}

int main() {
  Features met;
  for (Function function : {kAttention, kVarlenAttention, kPagedAttention}) {
    const Features usual = features_of(describe_problem(plain(function, 1, 64)));
    for_each_option(function, 1, 64, [&](const char* name, const AttentionArgs<>& args) {
      const Features features = features_of(describe_problem(args));
      if (usual.covers(features))
        std::printf("%s is no Feature, so the plain kernels would ignore it\n", name);
      met = met | features;
    });
    for (const Card& card : kCards) {
      for (int64_t queries : {1, 16, 32, 1024}) {
        for (int size : {64, 96, 128, 256})
          for_each_option(function, queries, size,
                          [&](auto, const auto& args) { expect_declared(args, card.gpu); });
      }
    }
  }
  for (int feature = 0; feature < int(Feature::count); ++feature) EXPECT(met.covers({Feature(feature)}));
  return failures != 0;
}
