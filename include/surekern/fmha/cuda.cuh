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
  const size_t tile_bytes = tile_scratch_bytes(args, problem);
  TileWorkspace workspace{tile_bytes ? args.workspace.data : nullptr, 0};
  if constexpr (sizeof(Element) == 2) {
    GpuFacts gpu;
    SUREKERN_TRY(gpu_facts<AttentionArgs<Element>>(gpu));
    const DecodingShape shape(problem);
    const bool has_decoding_scratch =
        shape.queries > 0 && check_workspace(args.workspace, tile_bytes + shape.bytes());
    const AttentionChoice choice = choose_kernels(problem, shape, args.kernel, has_decoding_scratch, gpu);
    if (choice.decodes) {
      void* const scratch = static_cast<char*>(args.workspace.data) + tile_bytes;
      SUREKERN_TRY(launch_decoding<Element>(problem, shape, scratch, gpu, cuda));
      workspace.decoded_rows = shape.queries;
    }
    if (choice.rest == TileKernel::none) return {};
    if (choice.rest == TileKernel::hopper) return launch_hopper<Element>(problem, workspace, gpu, cuda);
    if (choice.rest == TileKernel::portable) return launch_portable<Element>(problem, workspace, gpu, cuda);
  }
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
