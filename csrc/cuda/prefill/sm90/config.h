// The tile sizes of Hopper's prefill kernel, and the problems that it takes.
#pragma once

#include "cuda/operands.h"

namespace ortops::cuda::sm90 {

constexpr int kWarpgroupRows = 64;
// The registers hold so many columns of the output. Wider values go to several work tiles.
constexpr int kMostColumns = 256;
constexpr int kFp8Keys = 128;

struct Shape {
  int head_dim;
  int value_dim;  // of one work tile
  int rows;
  int element_bytes;  // of the GEMMs' operands

  constexpr int keys() const {
    return element_bytes == 1 ? kFp8Keys : head_dim <= 192 ? 128 : head_dim <= 256 ? 80 : 32;
  }
  constexpr int stages() const { return head_dim * element_bytes <= 128 ? 4 : 2; }

  // Whether there are registers for a warpgroup that prepares the next Q.
  constexpr bool has_query_producer() const { return head_dim <= 128 && rows == 128; }
  constexpr int query_stages() const { return has_query_producer() ? 2 : 1; }

  // Whether there is room for the output to wait for TMA.
  constexpr bool stages_output() const { return head_dim <= 128; }

  constexpr int smem_bytes() const {
    const int row_scales = element_bytes == 1 ? kTileAlignment : 0;
    return (query_stages() + stages_output()) * rows * head_dim * 2 + row_scales +
           stages() * keys() * (head_dim + value_dim) * element_bytes + kTileAlignment;
  }
};

inline Shape shape_for(const Problem& p, bool fp8) {
  if (fp8) {
    const int dim = greater(padded_head_dim(widest(p)), 128);
    return {dim, dim, 128, 1};
  }
  const HeadDims dims = prefill_head_dims(p);
  // Narrow heads are bound by the softmax, which a third warpgroup hides better. But its tiles must
  // not be emptier, it leaves no registers for a bias, and a short causal prompt gains more from
  // the Q producer. The choice must not depend on a batch-invariant node's batch.
  constexpr int kLongSequence = 1024;
  const int queries = lesser(p.max_queries, p.max_keys), rows = queries * p.group();
  const bool fills_three =
      p.mask.right >= queries && 8 * round_up(rows, 192) <= 9 * round_up(rows, 128);
  const bool has_three = dims.key == 64 && !p.batch_invariant && !p.bias.data &&
                         (queries > kLongSequence || fills_three);
  return {dims.key, lesser(dims.value, kMostColumns), has_three ? 192 : 128, 2};
}

// With `from_scratch`, K and V are dequantized copies.
inline bool can_implement(const Problem& p, const Device& device, bool from_scratch) {
  return device.has_wgmma && has_16_bit_chunks(p) && widest(p) <= 512 &&
         (from_scratch || is_readable_by_tma(p)) && device.fits(shape_for(p, false).smem_bytes());
}

inline bool can_implement_fp8(const Problem& p, const Device& device) {
  const auto is_e4m3 = [](const Cache& cache) {
    return cache.format == Format::kFloat8E4M3 && cache.scaling != Scaling::kPerGroup &&
           is_aligned(cache);
  };
  return device.has_wgmma && has_16_bit_chunks(p) && widest(p) <= 256 && is_e4m3(p.key) &&
         is_e4m3(p.value) && !p.key_tail.data && device.fits(shape_for(p, true).smem_bytes());
}

}  // namespace ortops::cuda::sm90
