// The steps around the backward kernels, and the generic one for fp32 and odd sizes.

#include "cuda/backward/kernel.cuh"

namespace ortops::cuda {
namespace {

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

// A warp for each tile of rows, a lane for each channel; one key at a time.
__global__ void __launch_bounds__(32)
    backward_generic_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                            const __grid_constant__ Gradients grads) {
  constexpr int kRows = kGenericRows;
  extern __shared__ float grad_shared[];
  ptx::begin_kernel();
  const WorkIndex item = work_index(work, blockIdx.x, work.counters->tiles);
  const int kv_head = item.kv_head;
  if (kv_head >= p.kv_heads) return;
  const RowTile tile = work.tiles[item.tile];
  const int lane = threadIdx.x, width = p.head_size, value_width = p.value_size;
  float *queries = grad_shared, *query_grads = queries + kRows * width,
        *output_grads = query_grads + kRows * width;
  const auto row_at = [&](int r) {
    const RowPlace place = place_of(p, kv_head, tile.first_row + r);
    return int64_t{tile.sequence.first_token + place.query} * p.heads + place.head;
  };

  RowStats stats[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) stats[r] = r < tile.rows ? grads.stats[row_at(r)] : RowStats{};
  for (int r = 0; r < kRows; ++r) {
    for (int c = lane; c < width; c += 32) {
      queries[r * width + c] =
          r < tile.rows ? load_float(p.format, p.query.data, row_at(r) * width + c) : 0.f;
      query_grads[r * width + c] = 0.f;
    }
    for (int c = lane; c < value_width; c += 32) {
      output_grads[r * value_width + c] =
          r < tile.rows ? load_float(p.format, grads.output, row_at(r) * value_width + c) : 0.f;
    }
  }

  for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
    const int slot = slot_of(p, tile.sequence, key);
    if (slot == kNoSlot) continue;
    float dots[kRows] = {}, output_dots[kRows] = {};
    const auto multiply = [&](float (&sums)[kRows], const Cache& cache, const float* rows) {
      for (int c = lane; c < cache.width; c += 32) {
        const float x = cache.read(slot, kv_head, c);
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[r] += x * rows[r * cache.width + c];
      }
    };
    multiply(dots, p.key, queries);
    multiply(output_dots, p.value, output_grads);

    float2 results[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float dot = lane_sum(dots[r]),
                  capped = p.softcap > 0.f ? tanhf(dot * p.scale / p.softcap) : 0.f;
      const bool visible = stats[r].begin <= key && key < stats[r].end;
      results[r] = probability_and_ds(p, stats[r], visible, dot, lane_sum(output_dots[r]), capped);
    }
    const int64_t row = int64_t{slot} * p.kv_heads + kv_head;
    for (int c = lane; c < width; c += 32) {
      const float x = p.key.read(slot, kv_head, c);
      float sum = 0.f;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        query_grads[r * width + c] += results[r].y * x;
        sum += results[r].y * queries[r * width + c];
      }
      atomicAdd(grads.key + row * width + c, sum * p.scale);
    }
    for (int c = lane; c < value_width; c += 32) {
      float sum = 0.f;
#pragma unroll
      for (int r = 0; r < kRows; ++r) sum += results[r].x * output_grads[r * value_width + c];
      atomicAdd(grads.value + row * value_width + c, sum * p.output_scale);
    }
  }

  for (int r = 0; r < tile.rows; ++r) {
    for (int c = lane; c < width; c += 32) {
      store_float(p.format, grads.query, row_at(r) * width + c,
                  query_grads[r * width + c] * p.scale);
    }
  }
}

__global__ void round_kernel(const float* sums, Format format, void* target, int64_t count) {
  ptx::begin_kernel();
#pragma unroll 4
  for (int64_t i = thread_in_grid(); i < count; i += threads_in_grid())
    store_float(format, target, i, sums[i]);
}

void accumulate(const Params& p, const Plan& plan, Gradients grads, const Context& on) {
  // To the kernel that lists tiles and clears unowned rows, dQ is the output.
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
  grads.key_tiles = ceil_div(p.max_keys, kGradTile);

#ifdef ORTOPS_WITH_SM90
  if (plan.prefill == PrefillKernel::kSm90) launch_backward_sm90(p, work, grads, on);
#endif
  if (plan.prefill == PrefillKernel::kSm80) launch_backward_sm80(p, work, grads, on);
  if (plan.prefill == PrefillKernel::kGeneric) {
    const int bytes = kGenericRows * (2 * p.head_size + p.value_size) * sizeof(float);
    launch(backward_generic_kernel, {dim3(work.max_tiles * p.kv_heads), 32, bytes}, on, p, work,
           grads);
  }
}

}  // namespace

void launch_backward(const GradProblem& problem, const Plan& plan, const Context& on) {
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
  const Gradients grads{problem.output_grad, problem.query_grad,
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
