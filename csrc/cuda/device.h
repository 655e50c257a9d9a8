// What the planner knows about a GPU.
#pragma once

namespace ortops::cuda {

// The driver keeps 1 KB of shared memory for each block, and our static variables may take as much.
constexpr int kStaticSmem = 1024;
constexpr int kSmemOverhead = 1024 + kStaticSmem;
// Swizzled tiles must begin at a multiple of this, which dynamic shared memory does not promise.
constexpr int kTileAlignment = 1024;

struct Device {
  int sm_count = 0;
  int smem_per_block = 0;  // the most that one block may ask for
  int smem_per_sm = 0;
  int l2_bytes = 0;
  bool has_wgmma = false;  // the sm_90a kernels can run
  bool has_pdl = false;    // programmatic dependent launch

  constexpr bool fits(int smem_bytes) const { return smem_bytes + kStaticSmem <= smem_per_block; }

  // As far as shared memory decides it.
  constexpr int resident_blocks(int smem_bytes) const {
    return smem_per_sm / (smem_bytes + kSmemOverhead);
  }
};

}  // namespace ortops::cuda
