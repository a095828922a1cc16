// Chooses an attention kernel.
#pragma once

#include "surekern/fmha/general.cuh"
#include "surekern/fmha/hopper/kernel.cuh"
#include "surekern/fmha/portable.cuh"

namespace surekern::detail {

template <class T>
Status attend(const AttentionArgs<T>& args, AttentionKind kind, Cuda cuda) {
  return run_checked(args, kind, cuda, [&](const AttentionProblem& problem, auto type) -> Status {
    using Element = typename decltype(type)::type;
    if constexpr (sizeof(Element) == 2) {
      if (args.kernel != AttentionKernel::general && tensor_cores_serve(problem)) {
        void* workspace = workspace_bytes(args, cuda) ? args.workspace.data : nullptr;
        bool served = false;
        if (args.kernel == AttentionKernel::any && prefers_hopper(problem)) {
          SUREKERN_TRY(launch_hopper<Element>(problem, workspace, cuda, served));
        }
        return served ? Status{} : launch_portable<Element>(problem, workspace, cuda);
      }
    }
    return launch_general<Element>(problem, cuda);
  });
}

}  // namespace surekern::detail
