// Chooses the convolution kernels.
#pragma once

#include "surekern/conv1d/across_channels.cuh"
#include "surekern/conv1d/along_time.cuh"
#include "surekern/conv1d/ends.cuh"
#include "surekern/conv1d/step.cuh"

namespace surekern::detail::conv1d {

template <class Args>
Status convolve(const Args& args, Function function, Cuda cuda) {
  return run_checked(
      args, function, cuda, [cuda](const Conv1dProblem& problem, auto type, auto taps) -> Status {
        using Element = typename decltype(type)::type;
        constexpr int kTaps = decltype(taps)::value;
        if (const StepLayout layout = step_layout(problem); layout != StepLayout::none)
          return launch_step<Element>(problem, layout, cuda);
        if (problem.has_body()) {
          SUREKERN_TRY(problem.walks_along_time() ? launch_along_time<Element, kTaps>(problem, cuda)
                                                  : launch_across_channels<Element, kTaps>(problem, cuda));
        }
        return problem.has_ends() ? launch_ends<Element, kTaps>(problem, cuda) : Status{};
      });
}

}  // namespace surekern::detail::conv1d
