// Wide tiles in shared memory.
//
// A tile is slabs of 64 channels. In a slab each row is 128 bytes, with its chunks swizzled by the
// row: the layout that TMA writes and wgmma reads, and free of conflicts for ldmatrix.
#pragma once

#include "cuda/common/chunk.cuh"

namespace ortops::cuda {

constexpr int kSlabWidth = 64;
constexpr int kSlabRowBytes = 128;

template <int kRows, int kHeadDim>
struct alignas(1024) Tile {
  static constexpr int kSlabs = kHeadDim / kSlabWidth;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  uint8_t bytes[kSlabs * kSlabBytes];

  ORTOPS_DEVICE static int offset(int row, int chunk) {
    return (chunk >> 3) * kSlabBytes + row * kSlabRowBytes + ((chunk ^ row) & 7) * 16;
  }

  // Of channels 16k.. in row 0, before the swizzle, which wgmma applies itself.
  ORTOPS_DEVICE static constexpr int step_offset(int k) { return k / 4 * kSlabBytes + k % 4 * 32; }

  ORTOPS_DEVICE uint8_t* at(int row, int chunk) { return bytes + offset(row, chunk); }

  // `at(row + rows, chunk)` in fewer instructions. `rows` is under eight, and shares no bit with
  // `row`.
  ORTOPS_DEVICE uint8_t* below(int row, int chunk, int rows) {
    return bytes + (offset(row, chunk) ^ rows * 16) + rows * kSlabRowBytes;
  }

  ORTOPS_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }
};

// Swizzles go by address bits, so tiles need an alignment that dynamic shared memory lacks.
template <class Storage>
ORTOPS_DEVICE Storage& shared_storage() {
  alignas(16) extern __shared__ uint8_t unaligned_shared[];
  const uint32_t gap = -ptx::shared_address(unaligned_shared) % alignof(Storage);
  return *reinterpret_cast<Storage*>(unaligned_shared + gap);
}

template <class Storage>
constexpr int kSmemBytes = sizeof(Storage) + alignof(Storage) - 16;

}  // namespace ortops::cuda
