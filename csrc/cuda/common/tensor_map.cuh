// How the host describes a three-dimensional array to TMA.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/common/smem_tile.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {

struct MapAxis {
  int64_t size;
  int64_t stride;  // in bytes
  int box;
};

// A box is one slab wide, and lands with a tile's swizzle.
template <class T>
CUtensorMap make_map(void* data, int width, MapAxis inner, MapAxis outer) {
  static const auto encode = [] {
    void* function = nullptr;
    expect_success(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                    cudaEnableDefault),
                   "to find the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(width), cuuint64_t(inner.size), cuuint64_t(outer.size)};
  const cuuint64_t strides[] = {cuuint64_t(inner.stride), cuuint64_t(outer.stride)};
  const cuuint32_t box[] = {kSlabRowBytes / sizeof(T), cuuint32_t(inner.box),
                            cuuint32_t(outer.box)};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("CUDA refused a tensor map: error " + std::to_string(status));
  return map;
}

}  // namespace ortops::cuda
