// Runs a plan. Nothing here reads device memory or waits for the device.

#include <climits>
#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "cuda/launch.cuh"

namespace ortops::cuda {
namespace {

__global__ void probe_kernel() {}

Device describe_gpu() {
  cudaFuncAttributes probe{};
  if (cudaFuncGetAttributes(&probe, probe_kernel) != cudaSuccess) {
    const std::string cause = cudaGetErrorString(cudaGetLastError());
    const int capability = attribute_of_gpu(cudaDevAttrComputeCapabilityMajor) * 10 +
                           attribute_of_gpu(cudaDevAttrComputeCapabilityMinor);
    throw std::runtime_error("this build of ortops (" ORTOPS_CUDA_ARCHITECTURES_TEXT
                             ") cannot run on this GPU, sm_" +
                             std::to_string(capability) + ": " + cause);
  }
  return {attribute_of_gpu(cudaDevAttrMultiProcessorCount),
          attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute_of_gpu(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute_of_gpu(cudaDevAttrL2CacheSize),
          probe.ptxVersion == 90,
          probe.ptxVersion >= 90};
}

// ORT makes a session's GPU the current one before it runs a node.
const Device& current_device() {
  static std::mutex mutex;
  static std::unordered_map<int, Device> devices;
  int ordinal = 0;
  expect_success(cudaGetDevice(&ordinal), "to find the GPU");
  const std::lock_guard lock(mutex);
  const auto known = devices.find(ordinal);
  return known != devices.end() ? known->second : devices[ordinal] = describe_gpu();
}

// Settings that make a GPU behave as a lesser one, for tests. docs/testing.md describes them.
class Limits {
 public:
  Limits() {
    const std::string sm80 = setting("ORTOPS_FORCE_SM80"), kb = setting("ORTOPS_SHARED_MEMORY_KB");
    allows_wgmma_ = sm80.empty() || sm80 == "0";
    if (kb.empty()) return;
    const bool is_number = kb.size() <= 4 && kb.find_first_not_of("0123456789") == kb.npos;
    if (!is_number || std::stoi(kb) < kLeastKb) {
      throw std::invalid_argument("ORTOPS_SHARED_MEMORY_KB is '" + kb +
                                  "'; expected a whole number from " + std::to_string(kLeastKb) +
                                  " up");
    }
    smem_per_block_ = std::stoi(kb) << 10;
  }

  Device apply(Device device) const {
    device.has_wgmma &= allows_wgmma_;
    const int excess = greater(device.smem_per_block - smem_per_block_, 0);
    device.smem_per_block -= excess;
    device.smem_per_sm -= excess;
    return device;
  }

 private:
  static constexpr int kLeastKb = 99;  // no supported GPU has less

  static std::string setting(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
  }

  bool allows_wgmma_;
  int smem_per_block_ = INT_MAX;
};

// Appends by element if asked, and returns the parameters of kernels that take Q as prepared here.
Params prepare_query(Params p, bool append, const Routing& done, const Context& on) {
  const int64_t width = int64_t{p.heads} * p.head_size;
  void* queries = on.scratch<uint8_t>(bytes_of(p.format, width * p.lengths.tokens));
  launch_append_generic(p, append, queries, done, on);
  p.query = {queries, width, p.head_size};
  p.query_format = p.format;
  p.query_norm.weight = nullptr;
  p.scale = fabsf(p.scale);
  p.rotary.pairs = 0;  // the tables stay, since they bound the valid positions
  return p;
}

void attend_by_tiles(const Params& p, const PrefillPlan& plan, const WorkList& work,
                     const Context& on) {
#ifdef ORTOPS_WITH_SM90
  if (plan.kernel == PrefillKernel::kSm90Fp8) return launch_prefill_sm90_fp8(p, work, on);
#endif
  if (work.scratch_slots) launch_dequantize(p, work, on);
#ifdef ORTOPS_WITH_SM90
  if (plan.kernel == PrefillKernel::kSm90) launch_prefill_sm90(p, plan, work, on);
#endif
  if (plan.kernel == PrefillKernel::kSm80) launch_prefill_sm80(p, work, on);
  if (plan.kernel == PrefillKernel::kSliced) launch_sliced_prefill(p, work, on);
}

void attend_by_splits(Params p, const Plan& plan, const Routing& routing, const Context& on) {
  if (plan.shared_prefixes) {
    const SharedPrefixes shared = find_shared_prefixes(p, plan.shared_prefixes, routing, on);
    attend_by_tiles(shared.params, plan.shared_prefixes, shared.work, on);
    p.prefixes = shared.states;
  }
  SplitPlan schedule = make_split_plan(p, plan.decode, on);
  schedule.routing = routing;
  schedule.appends = plan.append == Append::kInDecode;
  const DecodeKernel kernel = plan.decode.kernel;
#ifdef ORTOPS_WITH_SM90
  if (kernel == DecodeKernel::kMla) launch_mla(p, schedule, on);
#endif
  if (kernel == DecodeKernel::kDecode) launch_decode(p, plan.decode, schedule, on);
  if (kernel == DecodeKernel::kSliced) launch_sliced_decode(p, schedule, on);
  if (kernel == DecodeKernel::kGeneric) launch_generic(p, plan.decode, schedule, on);
  launch_combine(p, schedule, on);
}

// Only the fp8 prefill kernel writes a float8 output. The others go through 16 bits.
Params with_wide_output(Params p, const Context& on) {
  if (p.output_format == p.format) return p;
  p.output =
      on.scratch<uint8_t>(bytes_of(p.format, int64_t{p.lengths.tokens} * p.heads * p.value_size));
  p.output_format = p.format;
  return p;
}

void run(Params given, const Plan& plan, const Context& on) {
  if (given.scores.data && !given.lse)
    given.lse = on.scratch<float>(int64_t{given.lengths.tokens} * given.heads);
  // No kernel would take a sequence that outgrows `attention_metadata` and so its scratch copy.
  if (!plan.decode && plan.prefill.scratch_slots && given.lengths.layout == Layout::kPaged)
    given.lengths.total_limit = lesser(given.lengths.total_limit, plan.prefill.scratch_slots);

  const bool is_fp8 = plan.prefill.kernel == PrefillKernel::kSm90Fp8;
  const bool reads_codes = reads_query_codes(given, plan.prefill);
  const WorkList work = make_work_list(given, plan.prefill, on);
  const Params raw = is_fp8 ? given : with_wide_output(given, on);

  Params p = raw;
  const bool by_element = plan.append == Append::kByElement;
  if (plan.prepares_query && !reads_codes) {
    p = prepare_query(raw, by_element, {}, on);
  } else if (by_element) {
    launch_append_generic(raw, true, nullptr, {}, on);
  }
  if (plan.prefill || plan.append == Append::kByChunk)
    launch_append(raw, plan.append == Append::kByChunk, work, on);
  if (plan.prefill) attend_by_tiles(p, plan.prefill, work, on);

  if (plan.decode) {
    if (reads_codes) p = prepare_query(p, false, work.routing, on);
    p = with_wide_output(p, on);
    attend_by_splits(p, plan, work.routing, on);
  }
  if (p.scores.data) launch_scores(p, on);
  if (p.output != given.output)
    launch_narrow(given, p.output, is_fp8 ? work.routing : Routing{}, on);
}

class CudaBackend final : public Backend {
 public:
  // Lengths are on the device, and the kernels guard them.
  void check(const Problem& problem) const override {
    if (int64_t{problem.lengths.tokens} * problem.heads > kMaxPosition * int64_t{2}) {
      throw std::invalid_argument("query has " + std::to_string(problem.lengths.tokens) +
                                  " tokens of " + std::to_string(problem.heads) +
                                  " heads; CUDA accepts 2^30 heads in a step");
    }
  }

  void copy(void* target, const void* source, size_t bytes, Resources& resources) const override {
    expect_success(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice,
                                   static_cast<cudaStream_t>(resources.stream())),
                   "to copy a cache");
  }

  void move_cache(const Problem& problem, const CacheMove& move,
                  Resources& resources) const override {
    launch_move(Params(problem), move, {current_device(), resources});
  }

  void attend(const Problem& problem, Resources& resources) const override {
    if (problem.lengths.tokens == 0) return;
    const Device device = limits_.apply(current_device());
    run(Params(problem), make_plan(problem, device), {device, resources});
  }

  void merge(const MergeProblem& problem, Resources& resources) const override {
    launch_merge(problem, {current_device(), resources});
  }

  void backward(const GradProblem& problem, Resources& resources) const override {
    const Device device = limits_.apply(current_device());
    launch_backward(problem, make_backward_plan(problem, device), {device, resources});
  }

  void sample(const SampleProblem& problem, Resources& resources) const override {
    launch_sample(problem, {current_device(), resources});
  }

 private:
  const Limits limits_;
};

}  // namespace
}  // namespace ortops::cuda

std::unique_ptr<ortops::Backend> ortops::make_cuda_backend() {
  return std::make_unique<cuda::CudaBackend>();
}
