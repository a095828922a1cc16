// The arguments of rope's backward pass, and their checks.
#pragma once

#include "surekern/rope/args.h"
#include "surekern/rope/backward/problem.h"

namespace surekern {

/// The arguments of the forward call, and the gradients. Each has the shape and type of what it is the
/// gradient of. `q_out` and `k_out` are not used, and `q` and `k` only where they have a weight.
template <class T = void>
struct RopeBackwardArgs : RopeArgs<T> {
  RopeBackwardArgs() = default;
  explicit RopeBackwardArgs(const RopeArgs<T>& forward) : RopeArgs<T>(forward) {}

  View<const T> grad_q_out;
  View<const T> grad_k_out;  ///< Optional, with grad_k.
  View<T> grad_q, grad_k;
  AnyOutput grad_q_weight, grad_k_weight;  ///< Optional.
  Workspace workspace;                     ///< At least `workspace_bytes(args, device)`.
};

template <class T>
size_t workspace_bytes(const RopeBackwardArgs<T>&, Cpu) {
  return 0;
}

/// Depends on the head size, and on whether there is a weight.
template <class T>
size_t workspace_bytes(const RopeBackwardArgs<T>& args, Cuda) {
  using namespace detail;
  if (!(args.q_weight || args.k_weight) || args.grad_q_out.rank() == 0) return 0;
  const int64_t size =
      greater<int64_t>(lesser<int64_t>(args.grad_q_out.shape.back(), rope::kMaxRopeHeadSize), 0);
  return size_t(rope::kMostRopeParts * 2 * size) * sizeof(float);
}

namespace detail::rope {

inline constexpr Function kRopeBackward{"rope_backward"};

template <class T, class Visit>
void for_each_field(const RopeBackwardArgs<T>& args, Function function, Visit visit) {
  visit(input("grad_q_out"), args.grad_q_out);
  visit(input("grad_k_out"), args.grad_k_out);
  for_each_saved_field<RopeArgs<T>>(args, function, visit);
  visit(output("grad_q"), args.grad_q);
  visit(output("grad_k"), args.grad_k);
  visit(output("grad_q_weight"), args.grad_q_weight);
  visit(output("grad_k_weight"), args.grad_k_weight);
  visit(updated("workspace"), args.workspace);
}

template <class T>
Status check_shapes(const RopeBackwardArgs<T>& args, Function) {
  SUREKERN_TRY(check_heads("grad_q_out", args.grad_q_out, "grad_k_out", args.grad_k_out));
  SUREKERN_TRY(check_tables(args, args.grad_q_out));
  if (args.q_weight) SUREKERN_TRY(check_like("q", args.q, "grad_q_out", args.grad_q_out));
  if (args.k_weight && args.grad_k_out) SUREKERN_TRY(check_like("k", args.k, "grad_k_out", args.grad_k_out));
  SUREKERN_TRY(check_like("grad_q", args.grad_q, "grad_q_out", args.grad_q_out));
  if (args.grad_k || args.grad_k_out)
    SUREKERN_TRY(check_like("grad_k", args.grad_k, "grad_k_out", args.grad_k_out));
  SUREKERN_TRY(check_like_if_given("grad_q_weight", args.grad_q_weight, "q_weight", args.q_weight));
  return check_like_if_given("grad_k_weight", args.grad_k_weight, "k_weight", args.k_weight);
}

/// Checks the arguments. Calls `turn(problem, Type<Element>{})` if some heads have no weight, and
/// `normalise_back` likewise if there is a weight.
template <class T, class Device, class Turn, class NormaliseBack>
Status run_checked(const RopeBackwardArgs<T>& args, Device device, Turn turn, NormaliseBack normalise_back) {
  return if_accepted(args, kRopeBackward, device, [&]() -> Status {
    SUREKERN_TRY(check_workspace(args.workspace, workspace_bytes(args, device)));
    const Heads q = heads_of(args.grad_q_out, args.grad_q, args.q_weight), none{},
                k = heads_of(args.grad_k_out, args.grad_k, args.k_weight);
    const auto describe = [&](bool with_weights) {
      return describe_problem(args, args.grad_q_out, bool(q.weight) == with_weights ? q : none,
                              bool(k.weight) == with_weights ? k : none, -1);
    };
    const RopeProblem plain = describe(false);
    const RopeGradientProblem weighted{describe(true),
                                       {Strided<4>(args.q), Strided<4>(args.k)},
                                       {Strided<1>(args.grad_q_weight), Strided<1>(args.grad_k_weight)}};
    return dispatch_float<T>(args.grad_q_out.dtype, [&](auto type) -> Status {
      if (plain.heads[0].count + plain.heads[1].count > 0) SUREKERN_TRY(turn(plain, type));
      return weighted.normalises() ? normalise_back(weighted, type) : Status{};
    });
  });
}

}  // namespace detail::rope
}  // namespace surekern
