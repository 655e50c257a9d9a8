#include "ort/run.h"

#include <atomic>
#include <exception>

namespace ortops::ort {
namespace {

Tensor describe(const char* name, const OrtValue* value) {
  Tensor tensor;
  tensor.name = name;
  if (!value) return tensor;
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(GetTensorTypeAndShape(value, &info));
  const OwnedTypeAndShape owned(info);
  size_t rank = 0;
  check(GetTensorElementType(info, &tensor.type));
  check(GetDimensionsCount(info, &rank));
  require(rank <= Shape::kMaxRank, "input '", name, "' has ", rank,
          " dimensions; no input has more than 5");
  tensor.shape.rank = static_cast<int>(rank);
  check(GetDimensions(info, tensor.shape.sizes, rank));
  check(GetTensorMutableData(const_cast<OrtValue*>(value), &tensor.data));
  return tensor;
}

}  // namespace

Run::Run(const Site& site, OrtKernelContext* context) : site_(site), context_(context) {
  check(KernelContext_GetInputCount(context, &input_count_));
}

// The arena hands a block that was taken on a stream only to later work on that stream, so freeing
// it while kernels are still queued is safe.
Run::~Run() {
  OrtAllocator* allocator = stream_allocator_ ? stream_allocator_.get() : site_.allocator.get();
  for (void* block : scratch_) {
    if (block) allocator->Free(allocator, block);
  }
}

Tensor Run::input(size_t index) const {
  const OrtValue* value = nullptr;
  if (index < input_count_) check(KernelContext_GetInput(context_, index, &value));
  return describe(site_.inputs[index].name, value);
}

void* Run::output(size_t index, Type type, const Shape& shape) {
  if (!has_output(index)) return nullptr;
  OrtValue* value = nullptr;
  check(KernelContext_GetOutput(context_, index, shape.sizes, shape.rank, &value));
  // ORT allocates by the graph's types, and takes a bound buffer as it comes.
  const Tensor tensor = describe(output_name(index), value);
  require(tensor.type == type, "output '", tensor.name, "' has type ", tensor.type, "; expected ",
          type);
  require(tensor.shape.matches(shape), "output '", tensor.name, "' has shape ", tensor.shape,
          "; expected ", shape);
  return tensor.data;
}

void* Run::output_or_scratch(size_t index, Type type, const Shape& shape) {
  if (has_output(index)) return output(index, type, shape);
  size_t bytes;
  require(!__builtin_mul_overflow(shape.count(), size_of(type), &bytes), "a tensor of shape ",
          shape, " is too large");
  return scratch(bytes);
}

void* Run::scratch(size_t bytes) {
  if (bytes == 0) return nullptr;
  void*& block = scratch_.emplace_back();
  OrtAllocator* allocator = site_.allocator.get();
  if (site_.device == Device::kCpu) {
    check(AllocatorAlloc(allocator, bytes, &block));
  } else {
    const OrtMemoryInfo* memory = allocator->Info(allocator);
    if (!stream_allocator_) {
      check(KernelContext_GetAllocator(context_, memory, &allocator));
      stream_allocator_.reset(allocator);
    }
    check(KernelContext_GetScratchBuffer(context_, memory, bytes, &block));
  }
  if (!block) throw std::runtime_error("no memory for " + std::to_string(bytes) + " scratch bytes");
  return block;
}

void* Run::stream() {
  void* handle = nullptr;
  check(KernelContext_GetGPUComputeStream(context_, &handle));
  return handle;
}

void Run::parallel_for(size_t count, const std::function<void(size_t)>& task) {
  // An exception must not unwind ORT's workers: the first one is carried back to this thread.
  struct Loop {
    const std::function<void(size_t)>& task;
    std::atomic<bool> failed;
    std::exception_ptr error;
  } loop{task, false, nullptr};
  const auto step = [](void* state, size_t index) {
    Loop& loop = *static_cast<Loop*>(state);
    try {
      loop.task(index);
    } catch (...) {
      if (!loop.failed.exchange(true)) loop.error = std::current_exception();
    }
  };
  check(KernelContext_ParallelFor(context_, step, count, 0, &loop));
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace ortops::ort
