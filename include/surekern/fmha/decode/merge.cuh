// Joining the parts of the sequences that decoding has split, in a fixed order.
//
// A warp takes a slice of one row. Its lanes are a few parts of the same columns, four columns a lane.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/math.cuh"
#include "surekern/fmha/decode/ranges.cuh"
#include "surekern/fmha/means.cuh"

namespace surekern::detail::fmha {

/// Four columns of a row, over some of its keys.
struct PartialRow {
  float reference = -kInfinity, sum = 0;
  float4 values = {};

  /// For a reference that is at least the part's. A sum of NaN stays.
  SUREKERN_DEVICE void add(const PartialRow& part) {
    const float share = part.reference == reference ? 1 : fast_exp2((part.reference - reference) * kLog2E);
    sum = fmaf(part.sum, share, sum);
    values = {fmaf(part.values.x, share, values.x), fmaf(part.values.y, share, values.y),
              fmaf(part.values.z, share, values.z), fmaf(part.values.w, share, values.w)};
  }

  template <int kCount>
  static SUREKERN_DEVICE PartialRow of(const PartialRow (&parts)[kCount]) {
    PartialRow whole;
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole.reference = fmaxf(whole.reference, parts[i].reference);
#pragma unroll
    for (int i = 0; i < kCount; ++i) whole.add(parts[i]);
    return whole;
  }

  /// With the lanes that are a multiple of `least` away.
  SUREKERN_DEVICE PartialRow over_lanes(int least) const {
    const auto for_each_distance = [least](auto visit) {
#pragma unroll
      for (int distance = 16; distance > 1 && distance >= least; distance /= 2) {
        visit([distance](float own) { return __shfl_xor_sync(kWholeWarp, own, distance); });
      }
    };
    PartialRow whole{reference};
    for_each_distance([&](auto other) { whole.reference = fmaxf(whole.reference, other(whole.reference)); });
    whole.add(*this);
    for_each_distance([&](auto other) {
      float4& sums = whole.values;
      whole.sum += other(whole.sum);
      sums = {sums.x + other(sums.x), sums.y + other(sums.y), sums.z + other(sums.z), sums.w + other(sums.w)};
    });
    return whole;
  }
};

/// What a lane takes of a sequence's rows.
struct MergeItem {
  int kv_head, head, query, column;
  /// In the first part of the first range.
  const float2* totals;
  const float* values;

  SUREKERN_DEVICE MergeItem(const DecodingParams& params, unsigned number) {
    const DecodingShape& shape = params.plan.shape;
    const unsigned lanes = 32 >> params.plan.part_bits, row = number / unsigned(params.plan.slices);
    kv_head = row / unsigned(shape.rows);
    const unsigned in_head = row - kv_head * shape.rows;
    query = in_head / unsigned(shape.group);
    head = (kv_head - query) * shape.group + in_head;
    column = 4 * ((number - row * params.plan.slices) * lanes + (threadIdx.x & (lanes - 1)));
    totals = params.part_totals + row;
    values = params.part_values + row * shape.value_size + lesser(column, shape.value_size - 4);
  }

  SUREKERN_DEVICE PartialRow in_part(int part, const DecodingShape& shape) const {
    const int rows = part * int(shape.part_rows);
    const float2 total = totals[rows];
    return {total.x, total.y, *reinterpret_cast<const float4*>(values + rows * shape.value_size)};
  }
};

template <class T, int kInFlight>
__global__ void __launch_bounds__(kPartsMergeThreads, 4)
    merge_parts_kernel(const __grid_constant__ DecodingParams params) {
  const AttentionProblem& problem = params.problem;
  const DecodingPlan& plan = params.plan;
  const unsigned warp = blockIdx.x * (kPartsMergeThreads / 32) + threadIdx.x / 32,
                 number = warp / unsigned(plan.warps_per_sequence);
  const int first_part = threadIdx.x % 32 >> (5 - plan.part_bits), part_rows = int(plan.shape.part_rows);
  unsigned item_number = warp - number * plan.warps_per_sequence;
  MergeItem item(params, item_number);
  // What follows may start as soon as there is room, because it too waits before it relies on anything.
  let_later_kernels_start();
  touch_parameters(params);
  wait_for_earlier_kernels_with(item.totals, item.values);
  if (number >= unsigned(plan.shape.sequences)) return;
  const SplitSequence split = params.splits[number];
  if (split.parts == 1) return;

  while (true) {
    PartialRow whole;
#pragma unroll 1
    for (int first = first_part; item.query < split.rows && first < split.parts;
         first += kInFlight << plan.part_bits) {
      PartialRow parts[1 + kInFlight] = {whole};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int part = first + (i << plan.part_bits);
        if (part < split.parts)
          parts[1 + i] = item.in_part(2 * (split.first_range + part) + (part == 0), plan.shape);
      }
      whole = PartialRow::of(parts);
    }
    whole = whole.over_lanes(32 >> plan.part_bits);

    if (first_part == 0 && item.query < split.rows && item.column < problem.value_size) {
      RowTotal total{whole.reference, whole.sum};
      if (problem.sinks && item.query < split.queries) total.add_sink(problem.sink(item.head));
      const float factor = total.factor() == 0 ? 0 : total.factor() * problem.v_scale.at(item.kv_head);
      const float values[] = {whole.values.x, whole.values.y, whole.values.z, whole.values.w};
      T* out = problem.out.at<T>(split.index, split.first_row + item.query, item.head, item.column);
#pragma unroll
      for (int i = 0; i < 4; ++i, out += problem.out.strides[3])
        out->bits = uint16_t(factor == 0 ? 0 : pack_means<T>(values[i] * factor, 0));
      if (problem.lse && item.column == 0)
        *problem.lse.at<float>(split.index, split.first_row + item.query, item.head) = total.lse();
    }
    item_number += plan.warps_per_sequence;
    if (item_number >= unsigned(part_rows * plan.slices)) return;
    item = MergeItem(params, item_number);
  }
}

}  // namespace surekern::detail::fmha
