// Hopper's tensor memory accelerator (TMA), and the barriers that it signals.
#pragma once

#include <cuda.h>

#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda::ptx {

class Barrier {
 public:
  ORTOPS_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  ORTOPS_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // The phase then also waits for this many bytes from TMA.
  ORTOPS_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Returns when phase number `phase` has ended. Phase -1 has.
  ORTOPS_DEVICE void wait(int phase) {
#ifdef ORTOPS_BOUNDED_WAITS
    constexpr long long kPatience = 1ll << 33;  // cycles: about five seconds
    for (const long long start = clock64(); !has_ended(phase);) {
      // A faulting store, since a trap would make ptxas ignore setmaxnreg.
      if (clock64() - start > kPatience) asm volatile("st.global.u32 [%0], 0;" ::"l"(0ll));
    }
#else
    while (!has_ended(phase)) {
    }
#endif
  }

  ORTOPS_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  ORTOPS_DEVICE bool has_ended(int phase) {
    uint32_t ended;
    asm volatile(
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(address()), "r"(phase & 1)
        : "memory");
    return ended;
  }

  uint64_t state_;
};

// Orders this thread's shared-memory accesses before those of TMA and wgmma.
ORTOPS_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for its writes to global memory.
ORTOPS_DEVICE void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// What lies outside the tensor arrives as zeros. What is read once is the first to leave L2.
template <bool kReadOnce>
ORTOPS_DEVICE void tma_load(uint32_t target, const CUtensorMap& map, int x, int y, int z,
                            uint32_t barrier) {
#define ORTOPS_LOAD_BOX(HINT, POLICY)                                                             \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" HINT \
               " [%0], [%1, {%2, %3, %4}], [%5]" POLICY ";" ::"r"(target),                        \
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(evict_first_policy())         \
               : "memory")
  if constexpr (kReadOnce) {
    ORTOPS_LOAD_BOX(".L2::cache_hint", ", %6");
  } else {
    ORTOPS_LOAD_BOX("", "");
  }
#undef ORTOPS_LOAD_BOX
}

// True in one lane, always the same. ptxas knows that, and so needs no loop around TMA's
// instructions.
ORTOPS_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// What lies outside the tensor is dropped.
ORTOPS_DEVICE void tma_store(const CUtensorMap& map, int x, int y, int z, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source)
      : "memory");
}

ORTOPS_DEVICE void commit_tma_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's stores have read their shared memory.
ORTOPS_DEVICE void wait_for_tma_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The reverse of `load_matrices`.
ORTOPS_DEVICE void store_matrices(uint32_t row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

ORTOPS_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace ortops::cuda::ptx
