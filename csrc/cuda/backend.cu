// Runs a plan. Nothing here reads device memory or waits for the device.

#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "cuda/launch.cuh"

namespace ortops::cuda {
namespace {

__global__ void probe_kernel() {}

Device describe(int ordinal) {
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    expect_success(cudaDeviceGetAttribute(&value, attribute, ordinal), "to describe the GPU");
    return value;
  };
  cudaFuncAttributes probe{};
  if (cudaFuncGetAttributes(&probe, probe_kernel) != cudaSuccess) {
    throw std::runtime_error(std::string("this build of ortops (" ORTOPS_CUDA_ARCHITECTURES_TEXT
                                         ") cannot run on this GPU, sm_") +
                             std::to_string(read(cudaDevAttrComputeCapabilityMajor) * 10 +
                                            read(cudaDevAttrComputeCapabilityMinor)) +
                             ": " + cudaGetErrorString(cudaGetLastError()));
  }
  return {read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          read(cudaDevAttrMaxSharedMemoryPerMultiprocessor), read(cudaDevAttrL2CacheSize),
          probe.ptxVersion == 90};
}

// ORT makes a session's GPU the current one before it runs a node.
const Device& current_device() {
  static std::mutex mutex;
  static std::unordered_map<int, Device> devices;
  int ordinal = 0;
  expect_success(cudaGetDevice(&ordinal), "to find the GPU");
  const std::lock_guard lock(mutex);
  const auto known = devices.find(ordinal);
  return known != devices.end() ? known->second : devices[ordinal] = describe(ordinal);
}

Params with_gathered_angles(Params p, const WorkList& work) {
  if (!work.cos) return p;
  p.rotary.cos = work.cos;
  p.rotary.sin = work.sin;
  p.rotary.axes = 1;
  p.angles_by_token = true;
  return p;
}

// Appends, and leaves in `p` what the attention kernels still have to do to Q.
void prepare(Params& p, const Plan& plan, const WorkList& work, const Context& on) {
  uint64_t* bad_positions = nullptr;
  if (plan.id_check != IdCheck::kByEach)
    p.lengths.bad_positions = bad_positions = on.scratch<uint64_t>(p.lengths.batch);
  if (plan.id_check == IdCheck::kAhead) launch_positions(p, work, bad_positions, on);
  const int64_t query_width = int64_t{p.heads} * p.head_size;
  void* queries = nullptr;
  if (plan.prepare_query)
    queries = on.scratch<uint8_t>(bytes_of(p.format, query_width * p.lengths.tokens));
  if (plan.prepares_by_element())
    launch_append_generic(p, plan.append == Append::kByElement, queries, on);
  if (plan.prepares_by_vector()) {
    const bool checks_ids = plan.id_check == IdCheck::kInPrepare;
    launch_append(checks_ids ? p : with_gathered_angles(p, work), plan.append == Append::kByVector,
                  work, on, checks_ids ? bad_positions : nullptr);
  }
  if (work.scratch_slots) launch_dequantize(p, work, on);
  if (queries) {
    p.query = {queries, query_width, p.head_size};
    p.query_norm.weight = nullptr;
    p.scale = fabsf(p.scale);
    p.rotary.pairs = 0;  // the tables stay, since they bound the valid positions
  }
}

void attend_prefill(const Params& p, const Plan& plan, const WorkList& work, const Context& on) {
#ifdef ORTOPS_WITH_SM90
  if (plan.prefill == PrefillKernel::kSm90) launch_prefill_sm90(p, work, on);
#endif
  if (plan.prefill == PrefillKernel::kSm80) launch_prefill_sm80(p, work, on);
}

void attend_split(const Params& p, const Plan& plan, const Routing& routing, const Context& on) {
  if (plan.split == SplitKernel::kNone) return;
  SplitPlan schedule;
  schedule.routing = routing;
  schedule.tile_rows_log2 = __builtin_ctz(plan.split_rows);
  schedule.appends = plan.append == Append::kInSplit;
#ifdef ORTOPS_WITH_SM90
  if (plan.split == SplitKernel::kMla) launch_mla(p, schedule, on);
#endif
  if (plan.split == SplitKernel::kDecode) launch_decode(p, plan.streaming, schedule, on);
  if (plan.split == SplitKernel::kGeneric) launch_generic(p, schedule, on);
  launch_combine(p, schedule, on);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    const char* setting = std::getenv("ORTOPS_FORCE_SM80");
    force_sm80_ = setting && *setting && std::string(setting) != "0";
  }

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
    const Context on{current_device(), resources};
    Params p(problem);

    const int64_t rows = int64_t{p.lengths.tokens} * p.heads;
    const bool narrows = p.output_format != p.format;
    if (narrows) p.output = on.scratch<uint8_t>(bytes_of(p.format, rows * p.value_size));
    if (p.scores.data && !p.lse) p.lse = on.scratch<float>(rows);

    const Plan plan = make_plan(p, on.device, force_sm80_);
    const WorkList work = make_work_list(p, plan, on);
    prepare(p, plan, work, on);
    attend_prefill(with_gathered_angles(p, work), plan, work, on);
    attend_split(p, plan, work.routing, on);
    if (p.scores.data) launch_scores(p, on);
    if (narrows) launch_narrow(Params(problem), p.output, on);
  }

  void merge(const MergeProblem& problem, Resources& resources) const override {
    launch_merge(problem, {current_device(), resources});
  }

  void backward(const GradProblem& problem, Resources& resources) const override {
    const Device& device = current_device();
    launch_backward(problem, make_backward_plan(problem, device, force_sm80_), {device, resources});
  }

  void sample(const SampleProblem& problem, Resources& resources) const override {
    launch_sample(problem, {current_device(), resources});
  }

 private:
  bool force_sm80_;
};

}  // namespace
}  // namespace ortops::cuda

std::unique_ptr<ortops::Backend> ortops::make_cuda_backend() {
  return std::make_unique<cuda::CudaBackend>();
}
