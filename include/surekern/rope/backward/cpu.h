// rope's gradients on the CPU. With a weight, one thread takes a part of the tokens.
#pragma once

#include "surekern/cpu/part_sums.h"
#include "surekern/rope/backward/args.h"
#include "surekern/rope/cpu.h"

namespace surekern::detail::rope {
inline namespace SUREKERN_ISA {

/// Of one token's queries or keys. Adds their share of the weight's gradient to `part`. `scratch` has two
/// heads of whole vectors.
template <class T, class Weight>
void normalise_token_back(const RopeGradientProblem& problem, int which, Token token, const CpuAngles& angles,
                          Weight weight, float* scratch, float* part) {
  const Heads& heads = problem.heads[which];
  const int size = problem.size, pitch = round_up(size, kLanes);
  float *const dn = scratch, *const sums = scratch + pitch;
  std::memset(scratch, 0, 2 * size_t(pitch) * sizeof(float));
  for (int64_t head = 0; head < heads.count; ++head) {
    const Line<const T> x = head_in<const T>(problem.inputs[which], token, head),
                        dy = head_in<const T>(heads.in, token, head);
    angles.turn_and_pass([=](int64_t first, int count) { return dy.load(first, count); }, Line<float>{dn, 1},
                         size);
    const float scale = inverse_deviation_of(problem.form, x);
    Floats sum_gn{};
    for_each_vector(size, [&](int64_t first, int count) {
      const Floats terms = first_lanes(load_vector(dn + first) * (x.load(first, count) * scale), count, 0);
      store_vector(sums + first, load_vector(sums + first) + terms);
      sum_gn = multiply_add(terms, weight(first, count), sum_gn);
    });
    const Floats minus_mean = broadcast(-sum_lanes(sum_gn) / float(size));
    const Line<T> dx = head_in<T>(heads.out, token, head);
    for_each_vector(size, [=](int64_t first, int count) {
      const Floats g = load_vector(dn + first) * weight(first, count);
      dx.store(first, count, multiply_add(x.load(first, count) * scale, minus_mean, g) * scale);
    });
  }
  for (int column = 0; column < size; ++column) part[column] += sums[column];
}

template <class T>
Status normalise_tokens_back(const RopeGradientProblem& problem, Cpu cpu) {
  CpuWeights weights;
  SUREKERN_TRY(weights.convert(problem));
  PartSums sums = problem.part_sums(lesser(problem.tokens, most_cpu_parts(problem.part_sums(1))));
  FloatBuffer memory;
  SUREKERN_TRY(memory.allocate(sums.floats()));
  sums.data = memory.data();
  const int64_t tokens_each = ceil_div(problem.tokens, greater<int64_t>(sums.parts, 1)),
                for_angles = CpuAngles::scratch_floats(problem);
  const Tasks tasks{sums.parts,
                    2 * tokens_each * (problem.heads[0].count + problem.heads[1].count) * problem.size,
                    for_angles + 2 * round_up(problem.size, kLanes)};
  SUREKERN_TRY(parallel_for(cpu, tasks, [&](int64_t part, float* scratch) {
    std::memset(sums.at(part, 0, 0), 0, 2 * size_t(problem.size) * sizeof(float));
    for (int64_t number = part * tokens_each; number < lesser((part + 1) * tokens_each, problem.tokens);
         ++number) {
      const Token token = problem.token(number);
      const CpuAngles angles(problem, token, scratch);
      for (int which = 0; which < 2; ++which) {
        normalise_token_back<T>(problem, which, token, angles, weights.of(which), scratch + for_angles,
                                sums.at(part, which, 0));
      }
    }
  }));
  return add_parts(sums, cpu);
}

template <class T>
Status turn_heads_backward(const RopeBackwardArgs<T>& args, Cpu cpu) {
  return run_checked(
      args, cpu,
      [cpu](const RopeProblem& problem, auto type) {
        return turn_tokens<typename decltype(type)::type>(problem, cpu);
      },
      [cpu](const RopeGradientProblem& problem, auto type) {
        return normalise_tokens_back<typename decltype(type)::type>(problem, cpu);
      });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::rope
