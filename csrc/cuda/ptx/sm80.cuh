// Instructions that every supported GPU has. Shared memory goes by its 32-bit address.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#define ORTOPS_DEVICE __device__ __forceinline__

namespace ortops::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;
using Float8 = __nv_fp8_e4m3;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Half>;

constexpr uint32_t kAllLanes = 0xffffffff;

namespace ptx {

ORTOPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Programmatic dependent launch: from Hopper on, a kernel may start before the previous one has
// ended. Every kernel waits before it exits, so waiting for one is waiting for all before it. What
// the previous kernel may still write is only prefetched before the wait, or read again after it.
// No kernel may use `__ldg` or `__restrict__`: the compiler moves such loads ahead of the wait.
ORTOPS_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

ORTOPS_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For reading, ahead of the wait, what the previous kernel has itself waited for.
ORTOPS_DEVICE void drop_stale_lines() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.gpu;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
  __threadfence();
#endif
}

ORTOPS_DEVICE void begin_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// Without `valid` it writes zeros and reads nothing.
template <int kBytes = 16>
ORTOPS_DEVICE void copy_async(uint32_t target, const void* source, bool valid) {
  const int size = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                 "n"(kBytes), "r"(size)
                 : "memory");
  }
}

ORTOPS_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// `copy_async` for 16 bytes that are read once, and should not push anything else out of L2.
// L2 fetches their whole line, which speeds up paged rows that are shorter than that.
// `target` must come from `keep`: given one with a uniform part, ptxas 13.0 emits an illegal
// instruction.
ORTOPS_DEVICE void stream_async(uint32_t target, const void* source, bool valid) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(target),
      "l"(source), "r"(valid ? 16 : 0), "l"(evict_first_policy())
      : "memory");
}

ORTOPS_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Pins a value to this place. The compiler can then neither recompute it in a later loop, nor hoist
// what follows from it out of this one.
ORTOPS_DEVICE uint32_t keep(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

// Keeps the compiler from folding the sum behind a global pointer into each access's address.
template <class T>
ORTOPS_DEVICE T* summed(T* pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

ORTOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
ORTOPS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

ORTOPS_DEVICE void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
}

// By address, since a cast from one to a pointer can keep nvcc 13.0 from ever finishing.
ORTOPS_DEVICE uint2 load_shared(uint32_t address) {
  uint2 words;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "r"(address)
               : "memory");
  return words;
}

ORTOPS_DEVICE uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

ORTOPS_DEVICE void load_shared(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

ORTOPS_DEVICE void store_shared(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Predicated, since ptxas takes a loop that ends in a divergent branch for divergent as a whole,
// and then keeps none of its counters and descriptors in uniform registers.
ORTOPS_DEVICE void store_global_if(bool valid, void* target, const uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
          __cvta_generic_to_global(target)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(+valid)
      : "memory");
}

ORTOPS_DEVICE void store_global_if(bool valid, void* target, uint2 words) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(words.x), "r"(words.y), "r"(+valid)
               : "memory");
}

// The low kBits of `word`.
template <int kBits>
ORTOPS_DEVICE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b%2 [%0], %1;" ::"r"(address), "r"(word), "n"(kBits) : "memory");
}

// Four 8x8 matrices of 16-bit elements; lanes 8m..8m+7 give the row addresses of matrix m.
// Lane 4g+t receives elements (g, 2t) and (g, 2t+1) of each, or of its transpose.
template <bool kTransposed = false>
ORTOPS_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  }
}

ORTOPS_DEVICE uint32_t transpose_matrix(uint32_t m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// c (16x8) += a (16x16) * b (16x8). Lane 4g+t holds c(g, 2t), c(g, 2t+1), c(g+8, 2t), c(g+8, 2t+1).
template <class T>
ORTOPS_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define ORTOPS_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    ORTOPS_MMA("f16");
  } else {
    ORTOPS_MMA("bf16");
  }
#undef ORTOPS_MMA
}

// c (16x8) += a (16x8) * b (8x8), on the top 19 bits of each float.
ORTOPS_DEVICE void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// (a & mask) | b in one instruction, where the compiler would spend one on each constant.
ORTOPS_DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

ORTOPS_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of a normal number. A division would spend five more instructions on the others.
ORTOPS_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As exact as a 16-bit result: the relative error is at most 2^-11.
ORTOPS_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Named barriers; 0 is __syncthreads.
ORTOPS_DEVICE void sync_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

ORTOPS_DEVICE void arrive_at_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace ptx
}  // namespace ortops::cuda
