// Tiles in shared memory.
//
// A tile is a row of slabs. In a slab each row has 128 bytes, and its 16-byte chunks are swizzled
// by the row. That is what TMA writes and wgmma reads, and ldmatrix meets no bank conflicts in it.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/device.h"

namespace ortops::cuda {

constexpr int kSlabRowBytes = 128;

template <class T, int kRows, int kColumns>
struct alignas(kTileAlignment) Tile {
  static constexpr int kSlabColumns = kSlabRowBytes / sizeof(T);
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;
  static constexpr int kSteps = kSlabs * 4;  // an MMA takes 32 bytes of each row

  uint8_t bytes[kSlabs * kSlabBytes];

  ORTOPS_DEVICE static int offset(int row, int chunk) {
    return (chunk >> 3) * kSlabBytes + row * kSlabRowBytes + ((chunk ^ row) & 7) * 16;
  }

  // Of step k in row 0, before the swizzle, which wgmma applies itself.
  ORTOPS_DEVICE static constexpr int step_offset(int k) { return k / 4 * kSlabBytes + k % 4 * 32; }

  ORTOPS_DEVICE uint8_t* at(int row, int chunk) { return bytes + offset(row, chunk); }

  // `at(row + rows, chunk)` in fewer instructions. `rows` is under eight, and shares no bit with
  // `row`.
  ORTOPS_DEVICE uint8_t* below(int row, int chunk, int rows) {
    return bytes + (offset(row, chunk) ^ rows * 16) + rows * kSlabRowBytes;
  }

  ORTOPS_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }
};

// Dynamic shared memory, aligned for tiles. kBytes is what the kernel's config asks for.
template <class Storage, int kBytes>
ORTOPS_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) + kTileAlignment <= kBytes);
  alignas(16) extern __shared__ uint8_t unaligned_shared[];
  const uint32_t gap = -ptx::shared_address(unaligned_shared) % kTileAlignment;
  return *reinterpret_cast<Storage*>(unaligned_shared + gap);
}

}  // namespace ortops::cuda
