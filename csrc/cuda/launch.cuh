#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/params.h"
#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

// The driver keeps this much shared memory for each block; our static variables get as much again.
constexpr int kSmemOverhead = 2048;

inline void expect_success(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next caller would find it
  throw std::runtime_error(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Context& on) {
  return static_cast<cudaStream_t>(on.resources.stream());
}

struct LaunchShape {
  dim3 grid;
  int threads;
  int smem_bytes = 0;
};

// For a kernel that strides over `threads` threads' worth of work.
inline LaunchShape cover(int64_t threads, const Context& on, int block = 256) {
  const int64_t most = int64_t{on.device.sm_count} * 32;
  const int64_t blocks = lesser(ceil_div<int64_t>(greater<int64_t>(threads, 1), block), most);
  return {dim3(static_cast<unsigned>(blocks)), block};
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), LaunchShape shape, const Context& on,
            const Arguments&... arguments) {
  constexpr int kDefaultSharedLimit = 48 << 10;
  if (shape.smem_bytes > kDefaultSharedLimit - kSmemOverhead) {
    // Always the same value, so that threads cannot lower it under each other.
    const int limit = on.device.smem_per_block - kSmemOverhead / 2;
    expect_success(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
                   "to reserve shared memory");
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.smem_bytes;
  config.stream = stream_of(on);
  config.attrs = &overlap;
  config.numAttrs = on.device.hopper ? 1 : 0;
  expect_success(cudaLaunchKernelEx(&config, kernel, arguments...), "to launch a kernel");
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <int kValue>
using Int = Constant<kValue>;

// Calls `body` with a value of the 16-bit activation type.
template <class Body>
void with_type(Format format, Body body) {
  format == Format::kFloat16 ? body(Half{}) : body(BFloat{});
}

// Calls `body` with the width that both K and V pad to.
template <class Body>
void with_head_dim(const Problem& p, Body body) {
  const int bucket = padded_head_dim(widest(p));
  bucket == 64 ? body(Int<64>{}) : bucket == 128 ? body(Int<128>{}) : body(Int<256>{});
}

// Calls `body` with the padded widths of K and V.
template <class Body>
void with_head_dims(const Problem& p, Body body) {
  if (128 < p.head_size && p.head_size <= 192 && p.value_size <= 128)
    return body(Int<192>{}, Int<128>{});
  with_head_dim(p, [&](auto width) { body(width, width); });
}

ORTOPS_DEVICE int64_t thread_in_grid() {
  return (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

ORTOPS_DEVICE int64_t threads_in_grid() { return int64_t{gridDim.x} * gridDim.y * blockDim.x; }

}  // namespace ortops::cuda
