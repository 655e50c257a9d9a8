// The steps around the backward kernels: the rows' statistics before them, and rounding after.

#include "cuda/backward/gradients.cuh"

namespace ortops::cuda {
namespace {

using namespace backward;

// A warp for each query head.
__global__ void preprocess_kernel(const __grid_constant__ Params p, const void* output_grad,
                                  RowStats* stats) {
  ptx::begin_kernel();
  for (int64_t row = thread_in_grid() / 32; row < int64_t{p.lengths.tokens} * p.heads;
       row += threads_in_grid() / 32) {
    float delta = 0.f;
#pragma unroll 4
    for (int64_t i = row * p.value_size + lane_index(); i < (row + 1) * p.value_size; i += 32) {
      delta += load_float(p.format, output_grad, i) * load_float(p.format, p.output, i);
    }
    delta = lane_sum(delta);
    const int token = static_cast<unsigned>(row) / p.heads;
    const Sequence s = owner_of(p, token);
    const KeyRange keys = visible_keys(p, s, token - s.first_token);
    const bool sees = owns(s, token) && p.lse[row] != -INFINITY;
    if (lane_index() == 0)
      stats[row] = sees ? RowStats{p.lse[row] * kLog2E, delta, keys.begin, keys.end} : RowStats{};
  }
}

__global__ void round_kernel(const float* sums, Format format, void* target, int64_t count) {
  ptx::begin_kernel();
#pragma unroll 4
  for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid())
    store_float(format, target, i, sums[i]);
}

void accumulate(const Params& p, const PrefillPlan& plan, Gradients grads, const Context& on) {
  // To the kernel that lists tiles and fills unowned rows, dQ is the output.
  Params listing = p;
  listing.output = grads.query;
  listing.value_size = p.head_size;
  listing.lse = nullptr;
  const WorkList work = make_work_list(p, plan, on);
  launch_append(listing, false, work, on);

  const int64_t rows = int64_t{p.lengths.tokens} * p.heads;
  RowStats* stats = on.scratch<RowStats>(rows);
  launch(preprocess_kernel, cover(rows * 32, on), on, p, grads.output, stats);
  grads.stats = stats;
  grads.key_tiles = ceil_div(p.max_keys, kTile);

#ifdef ORTOPS_WITH_SM90
  if (plan.kernel == PrefillKernel::kSm90) launch_sm90(p, work, grads, on);
#endif
  if (plan.kernel == PrefillKernel::kSm80) launch_sm80(p, work, grads, on);
  if (plan.kernel == PrefillKernel::kGeneric) backward::launch_generic(p, work, grads, on);
}

}  // namespace

void launch_backward(const GradProblem& problem, const PrefillPlan& plan, const Context& on) {
  const Params p(problem.forward);
  const int64_t cache_rows = int64_t{p.paging.slots} * p.kv_heads;
  const auto zeroed_sums = [&](void* gradient, int width) {
    float* sums = p.format == Format::kFloat32 ? static_cast<float*>(gradient)
                                               : on.scratch<float>(cache_rows * width);
    if (cache_rows) {
      expect_success(cudaMemsetAsync(sums, 0, cache_rows * width * sizeof(float), stream_of(on)),
                     "to clear a gradient");
    }
    return sums;
  };
  const backward::Gradients grads{problem.output_grad, problem.query_grad,
                                  zeroed_sums(problem.key_grad, p.head_size),
                                  zeroed_sums(problem.value_grad, p.value_size)};
  if (p.lengths.tokens > 0) accumulate(p, plan, grads, on);

  const auto round = [&](const float* sums, void* gradient, int width) {
    if (sums == gradient) return;
    launch(round_kernel, cover(cache_rows * width / 4, on), on, sums, p.format, gradient,
           cache_rows * width);
  };
  round(grads.key, problem.key_grad, p.head_size);
  round(grads.value, problem.value_grad, p.value_size);
}

}  // namespace ortops::cuda
