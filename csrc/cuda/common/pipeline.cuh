// A ring of buffers between producers and consumers on Hopper. Uses are numbered from 0.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {

template <class Buffer, int kStages>
struct Stages {
  Buffer buffers[kStages];

  ORTOPS_DEVICE Buffer& operator[](unsigned use) { return buffers[use % kStages]; }
};

// kReaders lanes of each consuming warp touch a buffer, and each of those releases it.
template <int kStages, int kReaders>
class Pipeline {
 public:
  ORTOPS_DEVICE void init(int producer_threads, int consumer_warps) {
    for (ptx::Barrier& barrier : full_) barrier.init(producer_threads);
    for (ptx::Barrier& barrier : empty_) barrier.init(consumer_warps * kReaders);
  }

  ORTOPS_DEVICE ptx::Barrier& full_barrier(unsigned use) { return full_[use % kStages]; }
  ORTOPS_DEVICE void consumer_wait(unsigned use) { full_barrier(use).wait(use / kStages); }
  ORTOPS_DEVICE void producer_acquire(unsigned use) {
    empty_[use % kStages].wait(use / kStages - 1);
  }

  // One warp may stand in for several that skip this use.
  ORTOPS_DEVICE void release(unsigned use, int warps = 1) {
    __syncwarp();
    if (lane_index() < warps * kReaders) empty_[use % kStages].arrive();
  }

 private:
  ptx::Barrier full_[kStages], empty_[kStages];
};

}  // namespace ortops::cuda
