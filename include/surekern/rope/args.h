// The arguments of rope, and their checks.
#pragma once

#include "surekern/core/call.h"
#include "surekern/rope/problem.h"

namespace surekern {

/// `T` is the type of q and k, as for NormArgs. The tokens' axes are (batch, L) or (tokens).
template <class T = void>
struct RopeArgs {
  View<const T> q;  ///< The tokens' axes, then (heads, D).
  View<const T> k;  ///< Optional: the same, with its own number of heads.
  /// R / 2 columns of any float type: a row for each position, or without positions, broadcast to the tokens.
  AnyInput cos, sin;
  AnyInput positions;           ///< Optional: integers, broadcast to the tokens.
  bool interleaved = false;     ///< Pairs are columns (2i, 2i + 1), not (i, i + R / 2).
  AnyInput q_weight, k_weight;  ///< Optional: (D), any float type. Each head first goes through rms_norm.
  float eps = 1e-6f;
  float weight_offset = 0;
  View<T> q_out, k_out;  ///< May be q and k.
};

namespace detail::rope {

struct Function {
  const char* name;
};

inline constexpr Function kRope{"rope"};

template <class T, class Visit>
void for_each_field(const RopeArgs<T>& args, Function, Visit visit) {
  visit(input("q"), args.q);
  visit(input("k"), args.k);
  visit(input("cos"), args.cos);
  visit(input("sin"), args.sin);
  visit(integers("positions"), args.positions);
  visit(input("interleaved"), args.interleaved);
  visit(input("q_weight"), args.q_weight);
  visit(input("k_weight"), args.k_weight);
  visit(input("eps"), args.eps);
  visit(input("weight_offset"), args.weight_offset);
  visit(output("q_out").may_be(args.q), args.q_out);
  visit(output("k_out").may_be(args.k), args.k_out);
}

inline Dims token_axes(const Array& heads) { return without_last(without_last(heads.shape)); }

inline Status check_heads(const char* q_name, const Array& q, const char* k_name, const Array& k) {
  SUREKERN_TRY(check_given(q_name, q));
  SUREKERN_TRY(check_float(q_name, q));
  SUREKERN_TRY(check_axes(q_name, q, q.rank() == 3 || q.rank() == 4,
                          "(batch, length, heads, head size) or (tokens, heads, head size)"));
  if (q.shape.back() > kMaxRopeHeadSize)
    return wrong_value(q_name, " has shape ", q.shape, ", but the largest head size is ", kMaxRopeHeadSize);
  SUREKERN_TRY(check_same_type(k_name, k, q_name, q));
  if (!k || (token_axes(k) == token_axes(q) && k.shape.back() == q.shape.back())) return {};
  return wrong_value(k_name, " has shape ", k.shape, ", but may differ from ", q_name, "'s, ", q.shape,
                     ", only in its heads");
}

inline bool broadcasts(const Dims& from, const Dims& to) {
  const int missing = to.rank() - from.rank();
  for (int axis = 0; missing >= 0 && axis < from.rank(); ++axis) {
    if (from[axis] != 1 && from[axis] != to[missing + axis]) return false;
  }
  return missing >= 0;
}

/// Of all that is not as large as `heads`.
template <class T>
Status check_tables(const RopeArgs<T>& args, const Array& heads) {
  const Array &cos = args.cos, &positions = args.positions;
  const Dims tokens = token_axes(heads);
  const int64_t size = heads.shape.back();
  SUREKERN_TRY(check_given("cos", cos));
  SUREKERN_TRY(check_float("cos", cos));
  SUREKERN_TRY(check_integer("positions", positions));
  if (positions) {
    SUREKERN_TRY(
        check_axes("cos", cos, cos.rank() == 2, "(positions, turned pairs), because there are positions"));
    if (!broadcasts(positions.shape, tokens))
      return wrong_value("positions has shape ", positions.shape, ", but the tokens' axes are ", tokens);
  } else if (cos.rank() == 0 || !broadcasts(without_last(cos.shape), tokens)) {
    return wrong_value("cos has shape ", cos.shape,
                       ", but without positions its leading axes must broadcast to ", tokens,
                       ", the tokens' axes");
  }
  if (cos.shape.back() > size / 2) {
    return wrong_value("cos has shape ", cos.shape, ", but has a column for each pair, and a head of ", size,
                       " has ", size / 2);
  }
  SUREKERN_TRY(check_given("sin", args.sin));
  SUREKERN_TRY(check_float("sin", args.sin));
  SUREKERN_TRY(check_shape("sin", args.sin, cos.shape, "cos's shape"));
  SUREKERN_TRY(check_float("q_weight", args.q_weight));
  SUREKERN_TRY(check_shape("q_weight", args.q_weight, Dims{size}, "a head's shape"));
  SUREKERN_TRY(check_float("k_weight", args.k_weight));
  SUREKERN_TRY(check_shape("k_weight", args.k_weight, Dims{size}, "a head's shape"));
  if (args.k_weight && !args.k) return wrong_value("k_weight is given, but there is no k");
  SUREKERN_TRY(check_not_negative("eps", args.eps));
  return check_finite("weight_offset", args.weight_offset);
}

template <class T>
Status check_shapes(const RopeArgs<T>& args, Function) {
  SUREKERN_TRY(check_heads("q", args.q, "k", args.k));
  SUREKERN_TRY(check_tables(args, args.q));
  SUREKERN_TRY(check_like("q_out", args.q_out, "q", args.q));
  return args.k || args.k_out ? check_like("k_out", args.k_out, "k", args.k) : Status{};
}

template <class T, class OnHost>
Status check_values(const RopeArgs<T>& args, Function, OnHost on_host) {
  const int64_t rows = args.cos.shape[0];
  return check_each<int64_t>(
      "positions", on_host(args.positions),
      [rows](int64_t position) { return position >= 0 && position < rows; },
      "at least 0 and under cos's number of rows, ", rows);
}

inline Heads heads_of(const Array& in, const Array& out, const Array& weight) {
  return {Strided<4>(in), Strided<4>(out), Strided<1>(weight),
          in && !in.empty() ? in.shape[in.rank() - 2] : 0};
}

/// `model` has the shape of q.
template <class T>
RopeProblem describe_problem(const RopeArgs<T>& args, const Array& model, const Heads& q, const Heads& k,
                             float direction) {
  const Dims tokens = token_axes(model);
  const int64_t size = model.shape.back();
  return {{q, k},
          Strided<3>(args.cos),
          Strided<3>(args.sin),
          Strided<2>(args.positions),
          args.cos.shape[0],
          tokens.back(),
          count_of(tokens),
          int(size),
          int(args.cos.shape.back()),
          args.interleaved,
          direction,
          {size, args.eps, false, true},
          args.weight_offset};
}

/// Checks the arguments and, unless they are empty, calls `run(problem, Type<Element>{})`.
template <class T, class Device, class Run>
Status run_checked(const RopeArgs<T>& args, Device device, Run run) {
  return if_accepted(args, kRope, device, [&]() -> Status {
    const Heads q = heads_of(args.q, args.q_out, args.q_weight),
                k = heads_of(args.k, args.k_out, args.k_weight);
    if (q.count + k.count == 0) return {};
    const RopeProblem problem = describe_problem(args, args.q, q, k, 1);
    return dispatch_float<T>(args.q.dtype, [&](auto type) { return run(problem, type); });
  });
}

}  // namespace detail::rope
}  // namespace surekern
