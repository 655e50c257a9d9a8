// Launching a kernel, and choosing among its builds.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/operands.h"
#include "cuda/params.h"
#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

inline void expect_success(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next caller would find it
  throw std::runtime_error(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status));
}

inline int attribute_of_gpu(cudaDeviceAttr attribute) {
  int ordinal = 0, value = 0;
  expect_success(cudaGetDevice(&ordinal), "to find the GPU");
  expect_success(cudaDeviceGetAttribute(&value, attribute, ordinal), "to describe the GPU");
  return value;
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
  constexpr int kDefaultSmemLimit = 48 << 10;
  if (shape.smem_bytes + kStaticSmem > kDefaultSmemLimit) {
    // The driver would not notice a limit that ORTOPS_SHARED_MEMORY_KB imposes.
    expect_success(on.device.fits(shape.smem_bytes) ? cudaSuccess : cudaErrorLaunchOutOfResources,
                   "to fit a kernel into shared memory");
    // Always the same value, so that threads cannot lower it under each other.
    const int limit = attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSmem;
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
  config.numAttrs = on.device.has_pdl ? 1 : 0;
  expect_success(cudaLaunchKernelEx(&config, kernel, arguments...), "to launch a kernel");
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <int kValue>
using Int = Constant<kValue>;

// Calls `body` with the constant that equals `value`. The planner asks for no other.
template <auto... kChoices, class Value, class Body>
void with_constant(Value value, Body body) {
  if (!((value == kChoices && (body(Constant<kChoices>{}), true)) || ...))
    throw std::logic_error("the plan asks for a kernel that was not built");
}

// Calls `body` with a value of the 16-bit activation type.
template <class Body>
void with_type(Format format, Body body) {
  format == Format::kFloat16 ? body(Half{}) : body(BFloat{});
}

template <class Body>
void with_any_type(Format format, Body body) {
  format == Format::kFloat32 ? body(float{}) : with_type(format, body);
}

ORTOPS_DEVICE int64_t thread_in_grid() {
  return (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

ORTOPS_DEVICE int64_t threads_in_grid() { return int64_t{gridDim.x} * gridDim.y * blockDim.x; }

}  // namespace ortops::cuda
