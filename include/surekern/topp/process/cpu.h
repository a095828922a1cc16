// process_logits on the CPU, one thread a row: a copy through the bitmask, then the tokens that are
// mentioned.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/topp/process/args.h"

namespace surekern::detail::topp {
inline namespace SUREKERN_ISA {

/// The lanes whose bit is 0 become `others`.
inline Floats where_bits(uint32_t bits, Floats values, float others) {
  Ints own_bits{};
  for (int lane = 0; lane < kLanes; ++lane) own_bits[lane] = 1 << lane;
  return (own_bits & int32_t(bits)) != 0 ? values : broadcast(others);
}

/// `mentions` has room for the whole vocabulary. Only the entries that the row names are touched.
template <class T, class Out>
void process_row(const ProcessProblem& problem, const ProcessProblem::Offsets& offsets, Mention* mentions) {
  using Problem = ProcessProblem;
  const Line<const T> logits{problem.row<const T>(Problem::kLogits, offsets),
                             problem.arrays[Problem::kLogits].strides[0]};
  const Line<Out> out{problem.row<Out>(Problem::kOut, offsets), problem.arrays[Problem::kOut].strides[0]};
  if (!problem.is_sparse()) {
    for_each_vector(problem.vocabulary, [&](int64_t first, int count) {
      const uint32_t bits = problem.allowed_word(offsets, int32_t(first / 32)) >> first % 32;
      out.store(first, count, where_bits(bits, logits.load(first, count), -kInfinity));
    });
  }

  const Penalties penalties = problem.penalties(offsets);
  const auto for_each_id = [&](int array, int64_t count, auto visit) {
    const Strided<1> ids = count > 0 ? problem.line(array, offsets) : Strided<1>();
    for (int64_t place = 0; place < count; ++place) {
      if (const int64_t id = ids.integer(place); uint64_t(id) < uint64_t(problem.vocabulary))
        visit(id, place);
    }
  };
  const auto for_each_mention = [&](auto visit) {
    for_each_id(Problem::kTokens, penalties.token_len, visit);
    for_each_id(Problem::kBiasIds, problem.biases, visit);
  };
  for_each_mention([&](int64_t id, int64_t) { mentions[id] = Mention::none(); });
  for_each_id(Problem::kTokens, penalties.token_len, [&](int64_t id, int64_t place) {
    uint32_t& uses = mentions[id].uses;
    uses = place < penalties.prompt_len ? uses | Mention::kInPrompt : uses + 1;
  });
  for_each_id(Problem::kBiasIds, problem.biases, [&](int64_t id, int64_t place) {
    mentions[id].bias += problem.line(Problem::kBiasValues, offsets).real(place);
  });
  constexpr uint32_t kDone = ~0u;
  for_each_mention([&](int64_t id, int64_t) {
    if (mentions[id].uses == kDone || !(problem.allowed_word(offsets, int32_t(id / 32)) >> id % 32 & 1))
      return;
    out.data[id * out.stride] =
        from_float<Out>(penalties.applied_to(to_float(logits.data[id * logits.stride]), mentions[id]));
    mentions[id].uses = kDone;
  });
}

template <class T>
Status process_rows(const ProcessLogitsArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const ProcessProblem& problem, auto type, auto out) {
    const int64_t mentioned = int64_t{problem.history} + problem.biases;
    const Tasks tasks{problem.rows.count, 16 * mentioned + (problem.is_sparse() ? 0 : problem.vocabulary),
                      mentioned > 0 ? 2 * int64_t{problem.vocabulary} : 0};
    return parallel_for(cpu, tasks, [&](int64_t row, float* scratch) {
      process_row<typename decltype(type)::type, typename decltype(out)::type>(
          problem, problem.rows.locate(row), reinterpret_cast<Mention*>(scratch));
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::topp
