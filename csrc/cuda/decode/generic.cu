// The sizes and alignments that no other kernel takes, in fp32 on the ordinary cores. It splits
// keys as the decode kernel does: each warp takes 32 at a time, a lane for each key in the scores
// and a lane for each channel in the output, so that both read the cache along its rows.

#include "cuda/decode/config.h"
#include "cuda/decode/state.cuh"

namespace ortops::cuda {
namespace {

using namespace generic;

struct WarpScratch {
  float keys[kKeys][32 + 1];
  alignas(16) float weights[kKeys][kRows];
};

static_assert(sizeof(WarpScratch) == SmemLayout::kScratch * sizeof(float));

// sums[r] += factor * row_values[r]
ORTOPS_DEVICE void accumulate(float (&sums)[kRows], float factor, const float* row_values) {
  const float4 low = reinterpret_cast<const float4*>(row_values)[0];
  const float4 high = reinterpret_cast<const float4*>(row_values)[1];
  const float values[kRows] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int r = 0; r < kRows; ++r) sums[r] += factor * values[r];
}

// Fills scratch.keys[key][lane] with this lane's channel, and with zeros where there is none.
template <class Read>
ORTOPS_DEVICE void gather(WarpScratch& scratch, int slot, bool has_channel, Read read) {
#pragma unroll 2
  for (int key = 0; key < kKeys; ++key) {
    const int from = __shfl_sync(kAllLanes, slot, key);
    scratch.keys[key][lane_index()] = from != kNoSlot && has_channel ? read(from) : 0.f;
  }
  __syncwarp();
}

ORTOPS_DEVICE void attend(const Params& p, const SplitPlan& schedule, const KeySplit& split,
                          float* shared) {
  const SmemLayout layout(p);
  const RowTile& tile = split.tile;
  const Sequence& s = tile.sequence;
  const int lane = lane_index(), warps = blockDim.x / 32, head = tile.kv_head;
  float* const queries = shared;
  auto& scratch =
      *reinterpret_cast<WarpScratch*>(shared + layout.queries + warp_index() * layout.warp);
  float* const state = reinterpret_cast<float*>(&scratch + 1);
  const int stride = layout.state_width + 4;

  for (int row = warp_index(); row < kRows; row += warps) {
    const RowPlace place = place_of(p, head, tile.first_row + row);
    const int64_t at = p.query.index(s.first_token + place.query, place.head);
    for (int c = lane; c < layout.queries / kRows; c += 32) {
      const bool real = row < tile.rows && c < p.head_size;
      queries[c * kRows + row] = real ? load_float(p.format, p.query.data, at + c) : 0.f;
    }
  }
  for (int i = lane; i < kRows * stride; i += 32) state[i] = 0.f;
  float max[kRows], sum[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) max[r] = -INFINITY, sum[r] = 0.f;
  __syncthreads();

  for (auto block = KeyBlocks(tile.keys, kKeys).interleaved(warp_index(), warps); block; ++block) {
    const int key = block.first_key() + lane;
    const int slot = tile.keys.contains(key) ? read_slot(p, s, key) : kNoSlot;
    if (__all_sync(kAllLanes, slot == kNoSlot)) continue;

    float dots[kRows] = {};
    for (int first = 0; first < p.head_size; first += 32) {
      gather(scratch, slot, first + lane < p.head_size,
             [&](int from) { return p.read_key(from, head, first + lane); });
      float part[kRows] = {};  // summing in two levels keeps wide heads exact
#pragma unroll 8
      for (int c = 0; c < 32; ++c)
        accumulate(part, scratch.keys[lane][c], queries + (first + c) * kRows);
#pragma unroll
      for (int r = 0; r < kRows; ++r) dots[r] += part[r];
      __syncwarp();
    }

    float rescale[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const RowPlace place = place_of(p, head, tile.first_row + r);
      float score = -INFINITY;
      if (r < tile.rows && slot != kNoSlot && visible_keys(p, s, place.query).contains(key)) {
        score = to_log2(full_score(p, s, place, key, dots[r]));
      }
      const float top = fmaxf(max[r], lane_max(score));
      rescale[r] = ptx::exp2(max[r] - pivot(top));
      max[r] = top;
      scratch.weights[lane][r] = ptx::exp2(score - pivot(top));
      sum[r] = sum[r] * rescale[r] + scratch.weights[lane][r];
    }

    for (int first = 0; first < p.value_size; first += 32) {
      gather(scratch, slot, first + lane < p.value_size,
             [&](int from) { return p.value.read(from, head, first + lane); });
      float sums[kRows] = {};
#pragma unroll 8
      for (int k = 0; k < kKeys; ++k) accumulate(sums, scratch.keys[k][lane], scratch.weights[k]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float& total = state[r * stride + first + lane];
        total = total * rescale[r] + sums[r];
      }
      __syncwarp();
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float2 stats{max[r], lane_sum(sum[r])};
    if (lane == 0) *reinterpret_cast<float2*>(state + r * stride + layout.state_width) = stats;
  }
  __syncthreads();
  const float* first_state = shared + layout.queries + SmemLayout::kScratch;
  finish_split(p, schedule, split, {first_state, layout.state_width, warps, layout.warp});
}

__global__ void __launch_bounds__(kMostWarps * 32, 3)
    generic_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitPlan schedule) {
  alignas(16) extern __shared__ float generic_shared[];
  __shared__ SplitScheduler scheduler;
  ptx::begin_kernel();
  for (scheduler.start(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule)) {
    attend(p, schedule, scheduler.split(), generic_shared);
  }
}

}  // namespace

void launch_generic(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                    const Context& on) {
  launch(generic_kernel,
         {dim3(schedule.team_size, schedule.teams), plan.warps * 32, plan.smem_bytes}, on, p,
         schedule);
}

}  // namespace ortops::cuda
