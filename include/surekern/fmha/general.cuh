// The attention kernel for every type, head size, layout and mask, in plain float32 arithmetic.
//
// A block's 16 x 16 threads each own 4 queries: 4 of a tile's scores, and 8 columns of the output. Two shared
// tiles hold Q and K for the first product, then the weights and V for the second.
#pragma once

#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/warp.cuh"
#include "surekern/fmha/tuning.h"

namespace surekern::detail {

/// Rows are padded by one 16-byte access, which spreads a column over the banks.
using GeneralTile = float[kGeneralTile][kGeneralTile + 4];

/// Fills `tile` from `rows` x `columns` elements of an array, and with zeros beyond them.
template <class T>
SUREKERN_DEVICE void load_tile(GeneralTile& tile, const Strided<4>& from, int64_t offset, int64_t rows,
                               int columns) {
  const int column = threadIdx.x % kGeneralTile;
  const T* first = from.at<const T>() + offset + column * from.strides[3];
#pragma unroll 8
  for (int row = threadIdx.x / kGeneralTile; row < kGeneralTile; row += kGeneralThreads / kGeneralTile) {
    tile[row][column] = row < rows && column < columns ? to_float(first[row * from.strides[1]]) : 0.0f;
  }
}

SUREKERN_DEVICE float4 load_four(const float& first) { return reinterpret_cast<const float4&>(first); }

/// Adds to the scores of queries `row..row + 3` and keys `lane, lane + 16, ...`.
SUREKERN_DEVICE void add_scores(float (&scores)[4][4], const GeneralTile& queries, const GeneralTile& keys,
                                int row, int lane, int columns) {
#pragma unroll 1
  for (int column = 0; column < columns; column += 4) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float4 k = load_four(keys[lane + 16 * j][column]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 q = load_four(queries[row + i][column]);
        scores[i][j] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, scores[i][j]))));
      }
    }
  }
}

/// Adds to the outputs of queries `row..row + 3` and columns `4 * lane..4 * lane + 3`.
SUREKERN_DEVICE void add_values(float (&outputs)[4][4], const GeneralTile& weights, const GeneralTile& values,
                                int row, int lane) {
#pragma unroll 4
  for (int key = 0; key < kGeneralTile; ++key) {
    const float4 v = load_four(values[key][4 * lane]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = weights[row + i][key];
      outputs[i][0] = fmaf(weight, v.x, outputs[i][0]);
      outputs[i][1] = fmaf(weight, v.y, outputs[i][1]);
      outputs[i][2] = fmaf(weight, v.z, outputs[i][2]);
      outputs[i][3] = fmaf(weight, v.w, outputs[i][3]);
    }
  }
}

template <class T>
SUREKERN_DEVICE void attend_tile(const AttentionProblem& problem, int64_t index, int64_t head,
                                 int64_t first_query, int first_column) {
  constexpr int kParts = kGeneralColumns / kGeneralTile;
  alignas(16) __shared__ GeneralTile left, right;
  const int row = threadIdx.x / 16 * 4, lane = threadIdx.x % 16;
  const int64_t kv_head = head / (problem.heads / problem.kv_heads);
  const Sequence sequence = problem.sequence(index);
  const int64_t key_end = sequence.visible_end(first_query, kGeneralTile);

  float highest[4] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
  float sums[4] = {}, outputs[kParts][4][4] = {};
  for (int64_t first_key = 0; first_key < key_end; first_key += kGeneralTile) {
    float scores[4][4] = {};
    for (int column = 0; column < problem.head_size; column += kGeneralTile) {
      const int columns = lesser(kGeneralTile, problem.head_size - column);
      __syncthreads();  // the product before has read both tiles
      load_tile<T>(left, problem.q, problem.q.offset(index, first_query, head, column),
                   sequence.queries - first_query, columns);
      load_tile<T>(right, problem.k, problem.k.offset(index, first_key, kv_head, column), key_end - first_key,
                   columns);
      __syncthreads();  // Q and K are whole
      add_scores(scores, left, right, row, lane, columns);
    }

    __syncthreads();  // Q has been read, so the weights may replace it
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t query = first_query + row + i, visible_end = sequence.visible_end(query);
      float new_highest = highest[i];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int64_t key = first_key + lane + 16 * j;
        float& score = scores[i][j];
        score = key < visible_end ? __fmul_rn(score, problem.scale) : -kInfinity;
        if (problem.mask && key < visible_end) score = problem.masked(score, index, head, query, key);
        new_highest = fmaxf(new_highest, score);
      }
      new_highest = warp_max(new_highest, 16);
      const float reference = new_highest == -kInfinity ? 0.0f : new_highest;
      const float rescale = exp2f((highest[i] - reference) * kLog2E);
      highest[i] = new_highest;
      sums[i] *= rescale;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[i] += left[row + i][lane + 16 * j] = exp2f((scores[i][j] - reference) * kLog2E);
#pragma unroll
        for (int part = 0; part < kParts; ++part) outputs[part][i][j] *= rescale;
      }
    }

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int column = first_column + part * kGeneralTile;
      if (column >= problem.value_size) break;
      if (part > 0) __syncthreads();  // the part of V before has been read
      load_tile<T>(right, problem.v, problem.v.offset(index, first_key, kv_head, column), key_end - first_key,
                   problem.value_size - column);
      __syncthreads();  // the weights and V are whole
      add_values(outputs[part], left, right, row, lane);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t query = first_query + row + i;
    const float total = warp_sum(sums[i], 16);
    const float sum = sequence.valid ? total : kNaN, inverse = 1 / sum;
    if (query >= problem.q_length) continue;
    T* out = problem.out.at<T>(index, query, head);
#pragma unroll
    for (int j = 0; j < 4 * kParts; ++j) {
      const int column = first_column + j / 4 * kGeneralTile + 4 * lane + j % 4;
      if (column >= problem.value_size) break;
      out[column * problem.out.strides[3]] =
          from_float<T>(sum == 0 ? 0.0f : outputs[j / 4][i][j % 4] * inverse);
    }
    if (problem.lse && lane == 0 && first_column == 0) {
      *problem.lse.at<float>(index, query, head) = highest[i] + logf(sum);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kGeneralThreads, 2)
    attention_general_kernel(const __grid_constant__ AttentionProblem problem, const GeneralPlan plan) {
  wait_for_earlier_kernels();
  for (int64_t item = blockIdx.x; item < plan.items; item += gridDim.x) {
    const Division in_tile = divide(item, plan.column_slices);
    const Division in_head = divide(in_tile.quotient, plan.query_tiles);
    const Division in_sequence = divide(in_head.quotient, problem.heads);
    // The last queries see the most keys, so they go first.
    attend_tile<T>(problem, in_sequence.quotient, in_sequence.remainder,
                   (plan.query_tiles - 1 - in_head.remainder) * kGeneralTile,
                   int(in_tile.remainder) * kGeneralColumns);
  }
}

}  // namespace surekern::detail
