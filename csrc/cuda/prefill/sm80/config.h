// The tile sizes of the mma.sync prefill kernel, and the problems that it takes.
#pragma once

#include "cuda/operands.h"

namespace ortops::cuda::sm80 {

constexpr int kKeys = 64;

constexpr int rows_for(int head_dim) { return head_dim <= 128 ? 128 : 64; }

constexpr int smem_bytes(HeadDims dims) {
  return 2 * (rows_for(dims.key) * dims.key + kKeys * (dims.key + dims.value)) + kTileAlignment;
}

// With `from_scratch`, K and V are dequantized copies.
inline bool can_implement(const Problem& p, const Device& device, bool from_scratch) {
  return has_16_bit_chunks(p) && widest(p) <= 256 && (from_scratch || has_plain_caches(p)) &&
         device.fits(smem_bytes(prefill_head_dims(p)));
}

}  // namespace ortops::cuda::sm80
