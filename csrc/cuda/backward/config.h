// The tile sizes of the backward kernels, and the problems that the tensor-core one takes.
#pragma once

#include "cuda/operands.h"

namespace ortops::cuda::backward {

constexpr int kTile = 64;  // rows, or keys
constexpr int kGenericRows = 8;

// A kept pair of tiles and `stages` streamed ones, after the rows' statistics and the keys' slots.
constexpr int smem_bytes(int head_dim, int stages) {
  return 3 * 1024 + (1 + stages) * 2 * kTile * head_dim * 2 + kTileAlignment;
}

inline int stages_for(const Problem& p, const Device& device) {
  const int head_dim = padded_head_dim(widest(p));
  return head_dim <= 128 && device.fits(smem_bytes(head_dim, 2)) ? 2 : 1;
}

// Q, dQ and dO of a tile's rows.
inline int generic_smem_bytes(const Problem& p) {
  return kGenericRows * (2 * p.head_size + p.value_size) * sizeof(float);
}

inline bool can_implement(const GradProblem& problem, const Device& device) {
  const Problem& p = problem.forward;
  return has_16_bit_chunks(p) && has_plain_caches(p) && widest(p) <= 256 &&
         is_aligned({problem.output_grad, problem.query_grad}) && p.lengths.batch > 0 &&
         p.max_keys > 0 && device.fits(smem_bytes(padded_head_dim(widest(p)), 1));
}

}  // namespace ortops::cuda::backward
