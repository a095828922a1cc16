// Launches the attention kernels that choice.h picks.
#pragma once

#include "surekern/fmha/choice.h"
#include "surekern/fmha/decode/kernel.cuh"
#include "surekern/fmha/general/kernel.cuh"
#include "surekern/fmha/hopper/kernel.cuh"
#include "surekern/fmha/offsets.cuh"
#include "surekern/fmha/portable/kernel.cuh"

namespace surekern::detail::fmha {

template <class Element, class T>
Status launch_attention(const AttentionArgs<T>& args, const AttentionProblem& problem, Cuda cuda) {
  const WorkspaceLayout layout = layout_of(args, problem);
  TileWorkspace workspace{static_cast<char*>(args.workspace.data), layout,
                          bool(check_workspace(args.workspace, layout.bytes))};
  GpuFacts gpu;
  SUREKERN_TRY(gpu_facts<AttentionArgs<Element>>(gpu));
  const AttentionChoice choice =
      choose_kernels(problem, layout.decoding, args.kernel, workspace.has_parts, gpu);
  if constexpr (sizeof(Element) == 2) {
    if (choice.decodes) {
      SUREKERN_TRY(
          launch_decoding<Element>(problem, layout.decoding, workspace.data + layout.parts, gpu, cuda));
      workspace.decoded_rows = layout.decoding.queries;
    }
    if (choice.rest == TileKernel::none) return {};
    if (choice.rest == TileKernel::hopper) return launch_hopper<Element>(problem, workspace, gpu, cuda);
  }
  if (choice.rest == TileKernel::portable) return launch_portable<Element>(problem, workspace, gpu, cuda);
  return launch_general<Element>(problem, workspace, cuda);
}

template <class T>
Status attend(const AttentionArgs<T>& args, Function function, Cuda cuda) {
  return run_checked(args, function, cuda, [&](const AttentionProblem& problem, auto type) -> Status {
    SUREKERN_TRY(launch_attention<typename decltype(type)::type>(args, problem, cuda));
    return spoil_if_offsets_are_bad(args, problem, cuda, args.out, args.lse);
  });
}

}  // namespace surekern::detail::fmha
