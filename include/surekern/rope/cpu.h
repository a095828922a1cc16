// rope on the CPU. A task is one token, whose angles are converted once for all its heads.
#pragma once

#include "surekern/cpu/columns.h"
#include "surekern/cpu/statistics.h"
#include "surekern/rope/args.h"

namespace surekern::detail::rope {
inline namespace SUREKERN_ISA {

template <class T>
Line<T> head_in(const Strided<4>& array, Token token, int64_t head) {
  return {array.at<T>(token.sequence, token.index, head), array.strides[3]};
}

/// One token's.
class CpuAngles {
 public:
  static int64_t scratch_floats(const RopeProblem& problem) { return 2 * round_up(problem.size, kLanes); }

  CpuAngles(const RopeProblem& problem, Token token, float* scratch)
      : pairs_(problem.turned_pairs),
        interleaved_(problem.interleaved),
        cos_(scratch),
        sin_(scratch + scratch_floats(problem) / 2) {
    const int64_t row =
        problem.positions ? problem.positions.integer(token.sequence, token.index) : token.index;
    const auto convert = [&](const Strided<3>& table, float* to) {
      if (table)
        copy_as_floats(table.data, table.dtype, table.offset(token.sequence, row), table.strides[2], pairs_,
                       to);
    };
    convert(problem.cos, cos_);
    convert(problem.sin, sin_);
    for (int pair = 0; pair < pairs_ && problem.direction < 0; ++pair) sin_[pair] = -sin_[pair];
    if (!interleaved_) return;
    // One of each for every column, so that a column becomes itself * cos + its partner * sin.
    for (int column = 2 * pairs_; column < round_up(2 * pairs_, kLanes); ++column)
      cos_[column] = sin_[column] = 0;
    for (int pair = pairs_ - 1; pair >= 0; --pair) {
      const float cos = cos_[pair], sin = sin_[pair];
      cos_[2 * pair] = cos_[2 * pair + 1] = cos;
      sin_[2 * pair] = -sin;
      sin_[2 * pair + 1] = sin;
    }
  }

  /// Writes the columns that turn, from `values(first, count)`.
  template <class Values, class Out>
  [[gnu::always_inline]] void turn(Values values, Line<Out> out) const {
    const float *const cosines = cos_, *const sines = sin_;
    if (interleaved_) {
      return for_each_vector(2 * pairs_, [=](int64_t first, int count) {
        const Floats own = values(first, count);
        out.store(
            first, count,
            multiply_add(own, load_vector(cosines + first), partners(own) * load_vector(sines + first)));
      });
    }
    for_each_vector(pairs_, [=, half = pairs_](int64_t first, int count) {
      const Floats a = values(first, count), b = values(half + first, count);
      const Floats cos = load_vector(cosines + first), sin = load_vector(sines + first);
      out.store(first, count, multiply_add(a, cos, b * -sin));
      out.store(half + first, count, multiply_add(b, cos, a * sin));
    });
  }

  /// Writes all of a head's `size` columns.
  template <class Values, class Out>
  [[gnu::always_inline]] void turn_and_pass(Values values, Line<Out> out, int size) const {
    turn(values, out);
    for_each_vector(size - 2 * pairs_, [=, turned = 2 * pairs_](int64_t first, int count) {
      out.store(turned + first, count, values(turned + first, count));
    });
  }

 private:
  static Floats partners(Floats values) {
    typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
    return Floats(Pairs(values) << 32 | Pairs(values) >> 32);
  }

  int pairs_;
  bool interleaved_;
  float *cos_, *sin_;
};

/// Of the queries and of the keys.
class CpuWeights {
 public:
  Status convert(const RopeProblem& problem) {
    offset_ = problem.weight_offset;
    for (int which = 0; which < 2; ++which)
      SUREKERN_TRY(
          columns_as_floats(problem.heads[which].weight, problem.size, buffers_[which], floats_[which]));
    return {};
  }

  auto of(int which) const {
    return [line = Line<const float>{floats_[which], 1}, offset = offset_](int64_t first, int count) {
      return line.load(first, count) + offset;
    };
  }

 private:
  FloatBuffer buffers_[2];
  const float* floats_[2];
  float offset_;
};

template <class T>
float inverse_deviation_of(const RowForm& form, Line<const T> head) {
  const Moments raw =
      moments_of(form.width, [=](int64_t first, int count) { return head.load(first, count); });
  return statistics_of(form, raw, head).inverse_deviation;
}

template <class T>
Status turn_tokens(const RopeProblem& problem, Cpu cpu) {
  CpuWeights weights;
  SUREKERN_TRY(weights.convert(problem));
  const int64_t cost = (problem.heads[0].count + problem.heads[1].count) * problem.size;
  return parallel_for(
      cpu, {problem.tokens, cost, CpuAngles::scratch_floats(problem)}, [&](int64_t number, float* scratch) {
        const Token token = problem.token(number);
        const CpuAngles angles(problem, token, scratch);
        const int turned = 2 * problem.turned_pairs;
        for (int which = 0; which < 2; ++which) {
          const Heads& heads = problem.heads[which];
          for (int64_t head = 0; head < heads.count; ++head) {
            const Line<const T> in = head_in<const T>(heads.in, token, head);
            const Line<T> out = head_in<T>(heads.out, token, head);
            if (heads.weight) {
              const auto normalised = [=, scale = inverse_deviation_of(problem.form, in),
                                       weight = weights.of(which)](int64_t first, int count) {
                return in.load(first, count) * scale * weight(first, count);
              };
              angles.turn_and_pass(normalised, out, problem.size);
              continue;
            }
            angles.turn([=](int64_t first, int count) { return in.load(first, count); }, out);
            if (turned < problem.size) {
              copy_elements<T>({in.data + turned * in.stride, in.stride},
                               {out.data + turned * out.stride, out.stride}, problem.size - turned);
            }
          }
        }
      });
}

template <class T>
Status turn_heads(const RopeArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const RopeProblem& problem, auto type) {
    return turn_tokens<typename decltype(type)::type>(problem, cpu);
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::rope
