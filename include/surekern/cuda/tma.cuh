// Loading tiles with Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "surekern/core/strided.h"
#include "surekern/cuda/l2.cuh"
#include "surekern/cuda/launch.cuh"
#include "surekern/cuda/pipeline.cuh"
#include "surekern/cuda/tile.cuh"

namespace surekern::detail {

/// Describes a (batch, length, heads, columns) array, to be read in boxes of `rows` rows of one head:
/// swizzled panels, or with `row_bytes` plain rows. Two bytes count as one column.
inline Status make_tensor_map(CUtensorMap& map, const Strided<4>& array, const Dims& shape, int rows,
                              int row_bytes = 0) {
  // Found through the runtime, so that nothing links against the driver.
  using Encode = decltype(&cuTensorMapEncodeTiled);
  static const Encode encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<Encode>(function);
  }();
  if (!encode) return cuda_status(cudaErrorCallRequiresNewerDriver, "looking for cuTensorMapEncodeTiled");

  const int element_bytes = size_of(array.dtype);
  const auto stride_bytes = [&](int axis) {
    return cuuint64_t(shape[axis] > 1 ? array.strides[axis] * element_bytes : 16);
  };
  const cuuint64_t sizes[] = {cuuint64_t(shape[3] * element_bytes / 2), cuuint64_t(shape[1]),
                              cuuint64_t(shape[2]), cuuint64_t(shape[0])};
  const cuuint64_t strides[] = {stride_bytes(1), stride_bytes(2), stride_bytes(0)};
  const cuuint32_t box[] = {cuuint32_t(row_bytes ? row_bytes / 2 : kPanelColumns), cuuint32_t(rows), 1, 1},
                   steps[] = {1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE,
                  row_bytes ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has launched nothing yet has no context, and setting the device gives it one.
    int device = 0;
    SUREKERN_TRY(cuda_status(cudaGetDevice(&device), "finding the current device"));
    SUREKERN_TRY(cuda_status(cudaSetDevice(device), "binding this thread to its device"));
    result = attempt();
  }
  if (result == CUDA_SUCCESS) return {};
  return failure(Status::Code::cuda_failure, "CUDA failed to describe an array to TMA: driver error ",
                 int(result));
}

/// Where a tile begins in a (batch, length, heads, columns) array.
struct TileCorner {
  int index, row, head;
};

/// By one thread: the map's box from `column` on. What lies past the array's edge reads as 0. What is
/// `read_once` pushes nothing else out of L2.
SUREKERN_DEVICE void start_box_load(uint32_t shared, const CUtensorMap& map, TileCorner corner, int column,
                                    Barrier& barrier, bool read_once = false) {
#define SUREKERN_LOAD(hint, policy)                                                               \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" policy ";" ::"r"(shared),                    \
               "l"(&map), "r"(column), "r"(corner.row), "r"(corner.head), "r"(corner.index),      \
               "r"(barrier.address()), "l"(evict_first())                                         \
               : "memory")
  if (read_once) {
    SUREKERN_LOAD(".L2::cache_hint", ", %7");
  } else {
    SUREKERN_LOAD("", "");
  }
#undef SUREKERN_LOAD
}

/// By one thread: as many rows as the map takes at once, to `row` and on. Float8 fills every other panel.
template <bool kFloat8 = false, int kRows, int kColumns>
SUREKERN_DEVICE void start_piece_load(SwizzledTile<kRows, kColumns>& tile, int row, const CUtensorMap& map,
                                      TileCorner corner, Barrier& barrier, bool read_once = false,
                                      int panels = SwizzledTile<kRows, kColumns>::kPanels) {
  const auto start = [&](bool once) {
#pragma unroll
    for (int panel = 0; panel < tile.kPanels && panel < panels; panel += 1 + kFloat8)
      start_box_load(shared_address(tile.chunks[panel][row]), map, corner, panel * kPanelColumns >> kFloat8,
                     barrier, once);
  };
  read_once ? start(true) : start(false);
}

/// By one thread, for a map that takes a whole tile. The barrier's phase ends when it has landed.
template <class Tile>
SUREKERN_DEVICE void start_tile_load(Tile& tile, const CUtensorMap& map, TileCorner corner, Barrier& barrier,
                                     bool read_once = false, int panels = Tile::kPanels) {
  barrier.arrive_expecting(panels * Tile::kPanelBytes);
  start_piece_load(tile, 0, map, corner, barrier, read_once, panels);
}

/// By one thread. Brings a tile into L2.
template <class Tile>
SUREKERN_DEVICE void prefetch_tile(const CUtensorMap& map, TileCorner corner) {
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(panel * kPanelColumns), "r"(corner.row), "r"(corner.head), "r"(corner.index));
  }
}

SUREKERN_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace surekern::detail
