// The spans of all the mask's rows. A pass skips the tiles outside them, and reads the mask only at their
// ends.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/fmha/mask_spans.cuh"

namespace surekern::detail::fmha {

/// By a whole warp. The union of what `count` queries see, and the intersection of what they have clear.
SUREKERN_DEVICE MaskSpan join_spans(const Strided<3>& spans, int index, int head, int first_row, int count) {
  MaskSpan joined{{INT32_MAX, 0}, {0, INT32_MAX}};
#pragma unroll 2
  for (int row = fresh_thread_number() % 32; row < count; row += 32) {
    const MaskSpan span = *spans.at<const MaskSpan>(index, head, first_row + row);
    joined = {{lesser(joined.seen.begin, span.seen.begin), greater(joined.seen.end, span.seen.end)},
              joined.clear.within(span.clear)};
  }
  return {
      {__reduce_min_sync(kWholeWarp, joined.seen.begin), __reduce_max_sync(kWholeWarp, joined.seen.end)},
      {__reduce_max_sync(kWholeWarp, joined.clear.begin), __reduce_min_sync(kWholeWarp, joined.clear.end)}};
}

/// A template only so that several units may define it.
template <int kWarps>
__global__ void __launch_bounds__(32 * kWarps, 8)
    find_spans_kernel(const Strided<3> spans, int64_t count, const Strided<4> mask, int keys) {
  wait_for_earlier_kernels();
  for (int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; number < count;
       number += int64_t{gridDim.x} * kWarps) {
    const MaskPlace place = mask_place_of(spans, number);
    const MaskSpan span = dispatch_mask(mask.dtype, [&](auto type) {
      const auto* row = mask.at<const typename decltype(type)::type>(place.of[0], place.of[1], place.of[2]);
      return summarise_mask_row(row, mask.strides[3], keys);
    });
    if (threadIdx.x % 32 == 0) spans.at<MaskSpan>()[number] = span;
  }
}

/// `spans` becomes (batch, H, Lq) in `memory`, broadcast as the mask is.
template <int kWarps = 4>
Status find_spans(const AttentionProblem& problem, MaskSpan* memory, Cuda cuda, Strided<3>& spans) {
  spans.data = memory;
  const int64_t count =
      number_mask_places(problem.mask, {problem.batch, problem.heads, problem.q_length}, 1, spans);
  return launch<find_spans_kernel<kWarps>>({lesser(count / kWarps + 1, kMaxGridBlocks), 32 * kWarps}, cuda,
                                           spans, count, problem.mask, int(problem.k_length));
}

}  // namespace surekern::detail::fmha
