// One run of one node: its tensors, and what it borrows from ORT.
#pragma once

#include <memory>
#include <vector>

#include "attention/backend.h"
#include "ort/tensor.h"

namespace ortops::ort {

enum class Device { kCpu, kCuda };

// A line of an operator's signature.
struct Input {
  enum Flags { kOptional = 0, kRequired = 1, kOnHost = 2 };
  const char* name;
  int flags = kOptional;
  Type type = kNoType;  // left open for the kernel to check, whose errors say more than ORT's
};

using Allocator = std::unique_ptr<OrtAllocator, decltype(ReleaseAllocator)>;

// What the runs of a node have in common.
struct Site {
  const std::vector<Input>& inputs;
  const std::vector<const char*>& outputs;
  std::vector<bool> has_output;
  Device device;
  Allocator allocator;
  std::unique_ptr<Backend> backend;
};

class Run final : public Resources {
 public:
  Run(const Site& site, OrtKernelContext* context);
  Run(const Run&) = delete;
  ~Run();

  const Backend& backend() const { return *site_.backend; }

  Tensor input(size_t index) const;
  bool has_output(size_t index) const { return site_.has_output[index]; }
  const char* output_name(size_t index) const { return site_.outputs[index]; }
  // Null if the node does not have this output.
  void* output(size_t index, Type type, const Shape& shape);
  // For a result that the kernels always write: scratch if the node does not have this output.
  void* output_or_scratch(size_t index, Type type, const Shape& shape);

  void* scratch(size_t bytes) override;
  void* stream() override;
  void parallel_for(size_t count, const std::function<void(size_t)>& task) override;

 private:
  const Site& site_;
  OrtKernelContext* context_;
  size_t input_count_ = 0;
  Allocator stream_allocator_;
  std::vector<void*> scratch_;
};

}  // namespace ortops::ort
