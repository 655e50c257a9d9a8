// Hopper's warpgroup MMAs. Accumulators have the layout of `mma`: warp w holds rows
// 16w..16w+15, and element [n] is columns 8n..8n+7.
#pragma once

#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda::ptx {

constexpr int kWarpgroup = 128;

template <int kRegisters>
ORTOPS_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ORTOPS_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An operand in shared memory: rows of 128 bytes, swizzled in groups of eight. A transposed operand
// wider than 64 columns continues `slab_bytes` further on.
struct Descriptor {
  uint32_t low;

  ORTOPS_DEVICE static Descriptor of(uint32_t address, uint32_t slab_bytes = 16) {
    return {(address & 0x3ffff) >> 4 | slab_bytes >> 4 << 16};
  }

  ORTOPS_DEVICE Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4)}; }

  ORTOPS_DEVICE uint64_t bits() const {
    constexpr uint64_t kGroupBytes = 1024, kSwizzle128 = 1;
    return low | kGroupBytes >> 4 << 32 | kSwizzle128 << 62;
  }
};

ORTOPS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

ORTOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
ORTOPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving accesses to an accumulator across a fence or a wait.
template <int kBlocks>
ORTOPS_DEVICE void pin(float (&c)[kBlocks][4]) {
#pragma unroll
  for (auto& block : c) {
    asm volatile("" : "+f"(block[0]), "+f"(block[1]), "+f"(block[2]), "+f"(block[3])::"memory");
  }
}

// clang-format off
#define ORTOPS_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define ORTOPS_NAMES_64 ORTOPS_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define ORTOPS_NAMES_80 ORTOPS_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ORTOPS_NAMES_128 ORTOPS_NAMES_80 \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ORTOPS_NAMES_256 ORTOPS_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define ORTOPS_COLUMNS_8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define ORTOPS_COLUMNS_16(n) ORTOPS_COLUMNS_8(n), ORTOPS_COLUMNS_8(n + 1)
#define ORTOPS_COLUMNS_32(n) ORTOPS_COLUMNS_16(n), ORTOPS_COLUMNS_16(n + 2)
#define ORTOPS_COLUMNS_64(n) ORTOPS_COLUMNS_32(n), ORTOPS_COLUMNS_32(n + 4)
#define ORTOPS_COLUMNS_80(n) ORTOPS_COLUMNS_64(n), ORTOPS_COLUMNS_16(n + 8)
#define ORTOPS_COLUMNS_128(n) ORTOPS_COLUMNS_64(n), ORTOPS_COLUMNS_64(n + 8)
#define ORTOPS_COLUMNS_256(n) ORTOPS_COLUMNS_128(n), ORTOPS_COLUMNS_128(n + 16)

#define ORTOPS_WGMMA_OF(K_AND_TYPES, N, OPERANDS, ...)                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES                \
               " {" ORTOPS_NAMES_##N "}, " OPERANDS ";"                          \
               : ORTOPS_COLUMNS_##N(0) : __VA_ARGS__)
// Only 16-bit operands can be transposed, so float8 takes no flags for that.
#define ORTOPS_WGMMA(N, OPERANDS, TRANSPOSES, ...)                               \
  if constexpr (kBlocks * 8 == N && sizeof(T) == 1) {                            \
    ORTOPS_WGMMA_OF("k32.f32.e4m3.e4m3", N, OPERANDS, __VA_ARGS__);              \
  } else if constexpr (kBlocks * 8 == N && kIsHalf<T>) {                         \
    ORTOPS_WGMMA_OF("k16.f32.f16.f16", N, OPERANDS TRANSPOSES, __VA_ARGS__);     \
  } else if constexpr (kBlocks * 8 == N) {                                       \
    ORTOPS_WGMMA_OF("k16.f32.bf16.bf16", N, OPERANDS TRANSPOSES, __VA_ARGS__);   \
  }

// c (+)= a * b^T over 32 bytes of each row, with both operands in shared memory.
template <class T, bool kAccumulate, int kBlocks>
ORTOPS_DEVICE void wgmma_ss(float (&c)[kBlocks][4], Descriptor a, Descriptor b) {
  static_assert(kBlocks == 4 || kBlocks == 8 || kBlocks == 10 || kBlocks == 16);
#define ORTOPS_INPUTS "l"(a.bits()), "l"(b.bits()), "n"(+kAccumulate)
  ORTOPS_WGMMA(32, "%16, %17, %18, 1, 1", ", 0, 0", ORTOPS_INPUTS)
  ORTOPS_WGMMA(64, "%32, %33, %34, 1, 1", ", 0, 0", ORTOPS_INPUTS)
  ORTOPS_WGMMA(80, "%40, %41, %42, 1, 1", ", 0, 0", ORTOPS_INPUTS)
  ORTOPS_WGMMA(128, "%64, %65, %66, 1, 1", ", 0, 0", ORTOPS_INPUTS)
#undef ORTOPS_INPUTS
}

// With a in registers: c += a * b over 16 rows of b, or for float8 c += a * b^T over 32 columns.
template <class T, int kBlocks>
ORTOPS_DEVICE void wgmma_rs(float (&c)[kBlocks][4], const uint32_t (&a)[4], Descriptor b) {
  static_assert(kBlocks == 8 || kBlocks == 16 || kBlocks == 32);
#define ORTOPS_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits())
  ORTOPS_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1", ", 1", ORTOPS_INPUTS)
  ORTOPS_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1", ", 1", ORTOPS_INPUTS)
  ORTOPS_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1", ", 1", ORTOPS_INPUTS)
#undef ORTOPS_INPUTS
}
// clang-format on

}  // namespace ortops::cuda::ptx
