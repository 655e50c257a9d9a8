// The backward pass for fp32 and for the sizes that the tensor-core kernel does not take.

#include "cuda/backward/gradients.cuh"

namespace ortops::cuda::backward {
namespace {

// A warp for each tile of rows, a lane for each channel; one key at a time.
__global__ void __launch_bounds__(32)
    backward_generic_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                            const __grid_constant__ Gradients grads) {
  constexpr int kRows = kGenericRows;
  extern __shared__ float grad_shared[];
  ptx::begin_kernel();
  const WorkTile tile = work_tile(work, blockIdx.x, work.counters->tiles);
  const int kv_head = tile.kv_head;
  if (kv_head >= p.kv_heads) return;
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

  for (KeyBlocks block(tile.keys, 1); block; ++block) {
    const int key = block.first_key();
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
      results[r] = probability_and_ds(p, stats[r], stats[r].sees(key), dot,
                                      lane_sum(output_dots[r]), capped);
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

}  // namespace

void launch_generic(const Params& p, const WorkList& work, const Gradients& grads,
                    const Context& on) {
  launch(backward_generic_kernel, {dim3(work.max_tiles * p.kv_heads), 32, generic_smem_bytes(p)},
         on, p, work, grads);
}

}  // namespace ortops::cuda::backward
