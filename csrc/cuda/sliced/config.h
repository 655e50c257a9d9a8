// The tile sizes of the sliced kernels, and the problems that they take.
#pragma once

#include "cuda/operands.h"

namespace ortops::cuda::sliced {

struct Shape {
  int element_bytes;
  int head_dim, value_dim;
  int row_warps;  // each has 16 rows
  int slices;     // the warps that share those rows' channels
  int keys;

  constexpr int rows() const { return 16 * row_warps; }
  constexpr int warps() const { return row_warps * slices; }

  // In an SM, as far as registers allow.
  constexpr int decode_blocks() const {
    return warps() <= 4 ? 4 : head_dim * element_bytes <= 1024 ? 2 : 1;
  }

  // The softmax states of a split take the place of the tiles.
  constexpr int smem_bytes(bool is_split) const {
    const int tiles = keys * (head_dim + value_dim) * element_bytes;
    const int partial_scores = slices > 1 ? warps() * 16 * keys * 4 : 0;
    const int states = is_split ? rows() * (value_dim + 4) * 4 : 0;
    return round_up(greater(tiles + partial_scores, states), kTileAlignment) + kTileAlignment;
  }
};

// A problem gets the first shape that holds its heads. 576 and 512 are MLA's sizes.
inline constexpr Shape kPrefillShapes[] = {
    {2, 576, 512, 4, 2, 32}, {2, 1024, 1024, 2, 4, 16},  //
    {4, 64, 64, 4, 1, 64},   {4, 128, 128, 4, 1, 32},   {4, 256, 256, 4, 2, 32},
    {4, 576, 512, 2, 4, 16}, {4, 1024, 1024, 1, 8, 16},
};

inline constexpr Shape kDecodeShapes[] = {
    {2, 128, 128, 1, 4, 64},   {2, 256, 256, 1, 4, 32},   {2, 576, 512, 2, 4, 32},
    {2, 1024, 1024, 1, 8, 16},  //
    {4, 64, 64, 1, 4, 64},     {4, 128, 128, 1, 4, 32},   {4, 256, 256, 1, 4, 16},
    {4, 576, 512, 1, 8, 16},   {4, 1024, 1024, 1, 8, 16},
};

template <size_t kCount>
const Shape& shape_for(const Problem& p, const Shape (&shapes)[kCount]) {
  const Shape* shape = shapes;
  while (shape->element_bytes != bytes_of(p.format, 1) || shape->head_dim < p.head_size ||
         shape->value_dim < p.value_size) {
    ++shape;
  }
  return *shape;
}

// With `from_scratch`, K and V are dequantized copies.
inline bool can_implement_prefill(const Problem& p, const Device& device, bool from_scratch) {
  return has_chunked_activations(p) && (from_scratch || has_plain_caches(p)) &&
         device.fits(shape_for(p, kPrefillShapes).smem_bytes(false));
}

inline bool can_implement_decode(const Problem& p, const Device& device) {
  return has_chunked_activations(p) && is_readable_by_run(p) &&
         device.fits(shape_for(p, kDecodeShapes).smem_bytes(true));
}

}  // namespace ortops::cuda::sliced
