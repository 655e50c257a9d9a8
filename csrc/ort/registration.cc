// Presents the operators to ORT: one signature per operator and device, of any element types.
#include <cstdio>
#include <deque>
#include <mutex>

#include "ort/exports.h"
#include "ort/operator.h"

namespace ortops::ort {
namespace {

using Version = std::pair<int, int>;

// Before this, inferring an output that a node leaves out writes past the end of ORT's list.
constexpr Version kOldestOrt = {1, 30};
// The last release whose com.microsoft operators are known to have nothing that ours lack.
constexpr Version kContractOrt = {1, 32};

Version ort_version;

struct CustomOp : OrtCustomOp {
  CustomOp(const Operator& op, Device device, bool is_stock);

  const Operator& op;
  Device device;
  bool is_stock;  // stands in for ORT's operator, so it has ORT's signature
};

const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

struct Instance {
  std::unique_ptr<Kernel> kernel;
  Site site;
};

std::unique_ptr<Backend> make_backend(Device device) {
  if (device == Device::kCpu) return make_cpu_backend();
#ifdef ORTOPS_WITH_CUDA
  return make_cuda_backend();
#else
  // With no CUDA kernel registered, ORT would move the node to the CPU without a word.
  throw std::runtime_error(
      "this build of ortops has no CUDA kernels: install it again with nvcc on the PATH, or create "
      "the session with the CPU provider alone");
#endif
}

// A kernel cannot list its node's attributes, so one that a newer ORT adds would go unnoticed.
void warn_of_newer_ort(const Node& node) {
  static std::once_flag once;
  if (ort_version <= kContractOrt) return;
  std::call_once(once, [&] {
    node.warn("ortops replaces GroupQueryAttention and PagedAttention as ONNX Runtime " +
              std::to_string(kContractOrt.first) + "." + std::to_string(kContractOrt.second) +
              " defines them, and ignores any attribute that this newer release has added");
  });
}

Instance* instantiate(const CustomOp& custom, const OrtKernelInfo* info) {
  const Node node(info);
  if (custom.is_stock) warn_of_newer_ort(node);
  std::vector<bool> has_output;
  for (size_t i = 0; i < custom.op.outputs.size(); ++i) has_output.push_back(node.has_output(i));
  OrtAllocator* created = nullptr;
  check(KernelInfoGetAllocator(info, OrtMemTypeDefault, &created));
  Allocator allocator(created);
  return new Instance{custom.op.create(node),
                      {custom.op.inputs, custom.op.outputs, std::move(has_output), custom.device,
                       std::move(allocator), make_backend(custom.device)}};
}

CustomOp::CustomOp(const Operator& source, Device target, bool stock)
    : OrtCustomOp{}, op(source), device(target), is_stock(stock) {
  using Op = const OrtCustomOp*;
  version = kApiVersion;
  GetName = [](Op op) { return self(op).op.name; };
  GetExecutionProviderType = [](Op op) {
    return self(op).device == Device::kCpu ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  };
  GetInputTypeCount = [](Op op) {
    return self(op).is_stock ? self(op).op.stock_inputs : self(op).op.inputs.size();
  };
  GetOutputTypeCount = [](Op op) {
    return self(op).is_stock ? self(op).op.stock_outputs : self(op).op.outputs.size();
  };
  GetInputType = [](Op op, size_t index) { return self(op).op.inputs[index].type; };
  GetOutputType = [](Op op, size_t index) {
    return std::string_view(self(op).op.outputs[index]) == "lse" ? kFloat32 : kNoType;
  };
  GetInputCharacteristic = [](Op op, size_t index) {
    const bool required = self(op).op.inputs[index].flags & Input::kRequired;
    return required ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  };
  // ORT allows a required output of any type only beside a single such input.
  GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_OPTIONAL; };
  GetInputMemoryType = [](Op op, size_t index) {
    const bool on_host = self(op).op.inputs[index].flags & Input::kOnHost;
    return on_host && self(op).device == Device::kCuda ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  InferOutputShapeFn = [](Op op, OrtShapeInferContext* context) {
    return guarded([&] { self(op).op.infer(Inference(context)); });
  };
  CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** instance) {
    return guarded([&] { *instance = instantiate(self(op), info); });
  };
  KernelComputeV2 = [](void* state, OrtKernelContext* context) {
    return guarded([&] {
      const Instance& instance = *static_cast<const Instance*>(state);
      Run run(instance.site, context);
      instance.kernel->compute(run);
    });
  };
  KernelDestroy = [](void* instance) { delete static_cast<Instance*>(instance); };
}

// Sessions keep pointers into a domain, so it lives as long as the process.
class Domain {
 public:
  Domain(const char* name, bool is_stock) : marker_(std::string("ortops.registered.") + name) {
    check(CreateCustomOpDomain(name, &domain_));
    for (const Operator* op : kOperators) {
      if (is_stock && op->stock_inputs == 0) continue;
      for (const Device device : {Device::kCpu, Device::kCuda}) {
        check(CustomOpDomain_Add(domain_, &ops_.emplace_back(*op, device, is_stock)));
      }
    }
  }

  // ORT refuses a domain that is added twice, so the options remember.
  void add_to(OrtSessionOptions* options) const {
    int added = 0;
    check(HasSessionConfigEntry(options, marker_.c_str(), &added));
    if (added) return;
    check(AddCustomOpDomain(options, domain_));
    check(AddSessionConfigEntry(options, marker_.c_str(), "1"));
  }

 private:
  std::string marker_;
  std::deque<CustomOp> ops_;
  OrtCustomOpDomain* domain_ = nullptr;
};

OrtStatus* add_domains(OrtSessionOptions* options, const OrtApiBase* base, bool with_override) {
  static std::once_flag once;
  std::call_once(once, [&] {
    std::sscanf(base->GetVersionString(), "%d.%d", &ort_version.first, &ort_version.second);
    // Every release has version 1 of the table, which is enough to report an error.
    api_table = base->GetApi(ort_version < kOldestOrt ? 1 : kApiVersion);
  });
  return guarded([&] {
    require(ort_version >= kOldestOrt, "ortops needs ONNX Runtime ", kOldestOrt.first, ".",
            kOldestOrt.second, " or newer; this is ", base->GetVersionString());
    static const Domain& ours = *new Domain("ortops", false);
    static const Domain& stock = *new Domain("com.microsoft", true);
    ours.add_to(options);
    if (with_override) stock.add_to(options);
  });
}

}  // namespace

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  return add_domains(options, base, false);
}

OrtStatus* OrtopsRegisterOverride(OrtSessionOptions* options, const OrtApiBase* base) {
  return add_domains(options, base, true);
}

}  // namespace ortops::ort
