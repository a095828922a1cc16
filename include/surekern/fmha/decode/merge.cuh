// Joining the parts of the sequences that decoding has split, in a fixed order.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/cuda/pack.cuh"
#include "surekern/fmha/decode/ranges.cuh"

namespace surekern::detail {

/// Four columns of a row, over some of its keys.
struct PartialRow {
  float reference = -kInfinity, sum = 0;
  float4 values = {};

  /// A part without keys has no share, whatever its values hold. A sum of NaN stays.
  SUREKERN_DEVICE void add(const PartialRow& part, float top) {
    const float share = part.reference == top ? 1 : fast_exp2((part.reference - top) * kLog2E);
    sum = fmaf(part.sum, share, sum);
    if (part.sum == 0) return;
    values = {fmaf(part.values.x, share, values.x), fmaf(part.values.y, share, values.y), fmaf(part.values.z, share, values.z),
              fmaf(part.values.w, share, values.w)};
  }

  template <int kCount>
  static SUREKERN_DEVICE PartialRow of(const PartialRow (&parts)[kCount]) {
    PartialRow whole;
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole.reference = fmaxf(whole.reference, parts[i].reference);
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole.add(parts[i], whole.reference);
    return whole;
  }

  SUREKERN_DEVICE PartialRow from_lane_after(int distance) const {
    const auto after = [distance](float own) { return __shfl_down_sync(kWholeWarp, own, distance); };
    return {after(reference), after(sum), {after(values.x), after(values.y), after(values.z), after(values.w)}};
  }
};

template <class T>
__global__ void __launch_bounds__(kPartsMergeThreads, 4) merge_parts_kernel(const __grid_constant__ DecodingParams params) {
  constexpr int kInFlight = 9;
  const AttentionProblem& problem = params.problem;
  const DecodingPlan& plan = params.plan;
  const DecodingShape& shape = plan.shape;
  const unsigned warp = blockIdx.x * (kPartsMergeThreads / 32) + threadIdx.x / 32, number = warp / unsigned(plan.warps_per_sequence);
  const unsigned column_lanes = 32u / plan.part_lanes, first_part = threadIdx.x % 32 / column_lanes;
  const unsigned slices = ceil_div<unsigned>(shape.value_size, 4 * column_lanes);
  wait_for_earlier_kernels();
  if (number >= unsigned(shape.sequences)) return;
  const SplitSequence split = params.splits[number];
  if (split.parts == 1) return;

#pragma unroll 1
  for (unsigned item = warp - number * plan.warps_per_sequence; item < shape.part_rows * slices; item += plan.warps_per_sequence) {
    const unsigned row = item / slices, kv_head = row / unsigned(shape.rows), in_head = row - kv_head * shape.rows;
    const int query = in_head / unsigned(shape.group), head = (kv_head - query) * shape.group + in_head;
    if (query >= split.rows) continue;
    const int column = 4 * ((item - row * slices) * column_lanes + threadIdx.x % column_lanes);
    const bool has_columns = column < shape.value_size;

    PartialRow whole;
#pragma unroll 1
    for (int first = first_part; has_columns && first < split.parts; first += kInFlight * plan.part_lanes) {
      PartialRow parts[1 + kInFlight] = {whole};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + i * plan.part_lanes;
        if (part >= split.parts) continue;
        const int64_t place = (2 * (split.first_range + part) + (part == 0)) * shape.part_rows + row;
        const float2 total = params.part_totals[place];
        parts[1 + i] = {total.x, total.y, *reinterpret_cast<const float4*>(params.part_values + place * shape.value_size + column)};
      }
      whole = PartialRow::of(parts);
    }
#pragma unroll 1
    for (int distance = 16; distance >= int(column_lanes); distance /= 2) whole = PartialRow::of<2>({whole, whole.from_lane_after(distance)});
    if (first_part > 0 || !has_columns) continue;

    RowTotal total{whole.reference, whole.sum};
    if (problem.sinks && query < split.queries) total.add_sink(problem.sink(head));
    const float factor = total.factor() == 0 ? 0 : total.factor() * problem.v_scale.at(kv_head);
    const float values[] = {whole.values.x, whole.values.y, whole.values.z, whole.values.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *problem.out.at<T>(split.index, split.first_row + query, head, column + i) = from_float<T>(factor == 0 ? 0 : values[i] * factor);
    }
    if (problem.lse && column == 0) *problem.lse.at<float>(split.index, split.first_row + query, head) = total.lse();
  }
}

}  // namespace surekern::detail
