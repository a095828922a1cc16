// append_kv on the CPU.
#pragma once

#include "surekern/cpu/line.h"
#include "surekern/cpu/parallel.h"
#include "surekern/fmha/append/args.h"

namespace surekern::detail::fmha {
inline namespace SUREKERN_ISA {

template <class T, class Stored>
void append_token(const AppendProblem& problem, const AppendProblem::Tokens& tokens, int64_t token) {
  for (int which = 0; which < problem.arrays(); ++which) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      const CacheRows<Stored> rows{problem.caches[which], problem.pages, tokens.index, head};
      const Line<const T> from{problem.news[which].at<const T>(tokens.index, tokens.first_row + token, head),
                               problem.news[which].strides[3]};
      const Line<Stored> to{rows.row(tokens.keys.begin + token), rows.column_stride()};
      if constexpr (std::is_same_v<T, Stored>) {
        copy_elements(from, to, problem.sizes[which]);
      } else {
        const float scale = problem.scales[which].at(head);
        for_each_vector(problem.sizes[which], [=](int64_t first, int count) {
          to.store(first, count, from.load(first, count) / scale);
        });
      }
    }
  }
}

template <class T>
Status append_tokens(const AppendKvArgs<T>& args, Cpu cpu) {
  return run_checked(args, cpu, [cpu](const AppendProblem& problem, auto type, auto stored) {
    constexpr int kTile = 16;
    const int64_t cost =
        lesser<int64_t>(kTile, problem.length) * problem.heads * (problem.sizes[0] + problem.sizes[1]);
    return parallel_for(cpu, {problem.tiles(kTile), cost}, [&](int64_t tile, float*) {
      const Packing::Place place = problem.place(tile, kTile);
      if (place.number == problem.batch) return;
      const AppendProblem::Tokens tokens = problem.tokens(place.number);
      const int64_t end = lesser(tokens.keys.end - tokens.keys.begin, (place.tile + 1) * kTile);
      for (int64_t token = place.tile * kTile; token < end; ++token) {
        append_token<typename decltype(type)::type, typename decltype(stored)::type>(problem, tokens, token);
      }
    });
  });
}

}  // namespace SUREKERN_ISA
}  // namespace surekern::detail::fmha
