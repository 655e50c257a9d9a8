// The launch before a long step with `position_ids`: it finds the sequences that leave the rotary
// tables.

#include "cuda/launch.cuh"
#include "cuda/positions.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCheckers = sizeof(uint64_t);  // blocks for a sequence: one for each byte of its flag

__global__ void __launch_bounds__(kThreads)
    positions_kernel(const __grid_constant__ Job p, uint64_t* flags) {
  ptx::begin_kernel();
  const Sequence s = read_lengths(p, blockIdx.x / kCheckers);
  const int thread = blockIdx.x % kCheckers * kThreads + threadIdx.x;
  const bool bad = __syncthreads_or(sees_bad_id(p, s, thread, kCheckers * kThreads));
  if (threadIdx.x == 0) reinterpret_cast<uint8_t*>(flags)[blockIdx.x] = bad;
}

}  // namespace

void launch_positions(const Job& p, uint64_t* bad_positions, const Context& on) {
  launch(positions_kernel, {dim3(p.lengths.batch * kCheckers), kThreads}, on, p, bad_positions);
}

}  // namespace ortops::cuda
