// What the operators ask of a device. Failures are exceptions, which the ORT binding catches.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "attention/problem.h"
#include "sampling/problem.h"

namespace ortops {

// What one run of one node borrows from its caller.
class Resources {
 public:
  // Device memory: not zeroed, aligned to 64 bytes or more, and valid until the run returns.
  virtual void* scratch(size_t bytes) = 0;
  // GPU: the cudaStream_t to work on.
  virtual void* stream() = 0;
  // CPU: calls task(0) .. task(count - 1) on the thread pool, and waits.
  virtual void parallel_for(size_t count, const std::function<void(size_t)>& task) = 0;

 protected:
  ~Resources() = default;
};

// One per node, shared by the threads that run it, so it holds no state of a run.
class Backend {
 public:
  virtual ~Backend() = default;

  // Throws on a sequence with a Fault, if the host can see it. Call it before anything is written.
  virtual void check(const Problem& problem) const = 0;

  virtual void copy(void* target, const void* source, size_t bytes, Resources& on) const = 0;
  // A window-sized cache moves to a buffer of C + S rows, is attended there, and moves back with
  // `evict`.
  virtual void move_cache(const Problem& problem, const CacheMove& move, Resources& on) const = 0;

  // Appends the new K and V to the cache, and attends.
  virtual void attend(const Problem& problem, Resources& on) const = 0;
  virtual void merge(const MergeProblem& problem, Resources& on) const = 0;
  virtual void backward(const GradProblem& problem, Resources& on) const = 0;
  virtual void sample(const SampleProblem& problem, Resources& on) const = 0;
};

std::unique_ptr<Backend> make_cpu_backend();
// Defined with ORTOPS_WITH_CUDA only.
std::unique_ptr<Backend> make_cuda_backend();

}  // namespace ortops
