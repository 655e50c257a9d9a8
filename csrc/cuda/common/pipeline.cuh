// A ring of buffers between producers and consumers on Hopper. Each side counts the stages that it
// has passed. That count, the pipeline state, gives both a buffer and its barriers' phase.
#pragma once

#include "cuda/common/warp.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {

template <class Buffer, int kStages>
struct Stages {
  Buffer buffers[kStages];

  ORTOPS_DEVICE Buffer& operator[](unsigned state) { return buffers[state % kStages]; }
};

// kReaders lanes of each consuming warp read a buffer, and each of those releases it.
template <int kStages, int kReaders>
class Pipeline {
 public:
  ORTOPS_DEVICE void init(int producer_threads, int consumer_warps) {
    for (ptx::Barrier& barrier : full_) barrier.init(producer_threads);
    for (ptx::Barrier& barrier : empty_) barrier.init(consumer_warps * kReaders);
  }

  ORTOPS_DEVICE void producer_acquire(unsigned state) {
    empty_[state % kStages].wait(state / kStages - 1);
  }

  // The producer, or TMA for it, arrives here when the buffer is filled.
  ORTOPS_DEVICE ptx::Barrier& full_barrier(unsigned state) { return full_[state % kStages]; }

  ORTOPS_DEVICE void consumer_wait(unsigned state) { full_barrier(state).wait(state / kStages); }

  ORTOPS_DEVICE void consumer_release(unsigned state) {
    __syncwarp();
    if (lane_index() < kReaders) empty_[state % kStages].arrive();
  }

 private:
  ptx::Barrier full_[kStages], empty_[kStages];
};

}  // namespace ortops::cuda
