// Chooses an attention kernel.
#pragma once

#include "surekern/fmha/decode/kernel.cuh"
#include "surekern/fmha/general.cuh"
#include "surekern/fmha/hopper/kernel.cuh"
#include "surekern/fmha/portable.cuh"

namespace surekern::detail {

template <class T>
Status attend(const AttentionArgs<T>& args, AttentionKind kind, Cuda cuda) {
  return run_checked(args, kind, cuda, [&](const AttentionProblem& problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    const size_t tile_bytes = tile_scratch_bytes(args, problem);
    TileWorkspace workspace{tile_bytes ? args.workspace.data : nullptr, 0};
    if constexpr (sizeof(Element) == 2) {
      if (args.kernel != AttentionKernel::general && tensor_cores_serve(problem)) {
        bool served = false;
        const DecodingShape shape(problem);
        if (args.kernel == AttentionKernel::any && decoding_serves(problem, shape) &&
            check_workspace(args.workspace, tile_bytes + shape.bytes())) {
          SUREKERN_TRY(launch_decoding<Element>(
              problem, shape, static_cast<char*>(args.workspace.data) + tile_bytes, cuda, served));
          if (served && problem.q_length <= shape.queries) return {};
          workspace.decoded_rows = std::exchange(served, false) ? shape.queries : 0;
        }
        if (args.kernel == AttentionKernel::any && prefers_hopper(problem)) {
          SUREKERN_TRY(launch_hopper<Element>(problem, workspace, cuda, served));
        }
        return served ? Status{} : launch_portable<Element>(problem, workspace, cuda);
      }
    }
    return launch_general<Element>(problem, workspace, cuda);
  });
}

}  // namespace surekern::detail
