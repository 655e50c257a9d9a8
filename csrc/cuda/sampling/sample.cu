// SampleTokens: one thread block for each row.

#include "cuda/launch.cuh"
#include "sampling/sampler.h"

namespace ortops::cuda {
namespace {

// As many warps as a warp has lanes, so that one warp can combine the results of all.
constexpr int kWarpSize = 32;
constexpr int kThreads = kWarpSize * kWarpSize;
// A pass over a row waits for L2, so each thread keeps this many loads in flight.
constexpr int kLoads = 8;

struct ThreadBlock {
  using Sum = float;

  __device__ bool is_leader() const { return threadIdx.x == 0; }

  __device__ sampling::Rank max(sampling::Rank value) const {
    return reduce(value, [](sampling::Rank a, sampling::Rank b) { return greater(a, b); });
  }

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }

  template <class Read, class Visit>
  __device__ void for_each(int count, Read read, Visit visit) const {
    for (int first = threadIdx.x; first < count; first += kLoads * kThreads) {
      float values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i] = read(lesser(first + i * kThreads, count - 1));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * kThreads < count) visit(values[i], first + i * kThreads);
      }
    }
  }

  template <class Fill>
  __device__ const int* histogram(Fill fill) const {
    __shared__ int counts[sampling::kRadix];
    __syncthreads();  // the last histogram may still be read
    if (threadIdx.x < sampling::kRadix) counts[threadIdx.x] = 0;
    __syncthreads();
    fill([&](uint32_t digit) { atomicAdd(&counts[digit], 1); });
    __syncthreads();
    return counts;
  }

  // Every thread gets the same bits, so the whole block takes the same branches afterwards.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    __shared__ T of_warp[kWarpSize];
    const auto across_warp = [&](T x) {
      for (int step = kWarpSize / 2; step > 0; step /= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, step));
      return x;
    };
    value = across_warp(value);
    __syncthreads();  // the last results may still be read
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return across_warp(of_warp[threadIdx.x % kWarpSize]);
  }
};

__global__ void __launch_bounds__(kThreads) sample_kernel(const __grid_constant__ SampleProblem p) {
  ptx::begin_kernel();
  sampling::sample_row(p, blockIdx.x, ThreadBlock{});
}

}  // namespace

void launch_sample(const SampleProblem& p, const Context& on) {
  launch(sample_kernel, {dim3(p.rows), kThreads}, on, p);
}

}  // namespace ortops::cuda
