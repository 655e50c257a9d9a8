// Any head size and any format, in fp32 on the ordinary cores. It splits keys as the decode kernel
// does: each warp takes 32 at a time, a lane for each key in the scores and a lane for each channel
// in the output, so that both read the cache along its rows.

#include "cuda/decode/scheduler.cuh"

namespace ortops::cuda {
namespace {

constexpr int kRows = kGenericRows;
constexpr int kKeys = 32;
constexpr int kMostWarps = 4;

struct WarpScratch {
  float keys[kKeys][32 + 1];
  alignas(16) float weights[kKeys][kRows];
};

// In floats. Q is [channel][row]; each warp then has its scratch and its state.
struct SharedLayout {
  int queries, state_width, warp;

  ORTOPS_SHARED explicit SharedLayout(const Problem& p)
      : queries(ceil_div(p.head_size, 32) * 32 * kRows),
        state_width(ceil_div(p.value_size, 32) * 32),
        warp(sizeof(WarpScratch) / sizeof(float) + kRows * (state_width + 4)) {}
};

// sums[r] += factor * row_values[r]
ORTOPS_DEVICE void accumulate(float (&sums)[kRows], float factor, const float* row_values) {
  const float4 low = reinterpret_cast<const float4*>(row_values)[0];
  const float4 high = reinterpret_cast<const float4*>(row_values)[1];
  const float values[kRows] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int r = 0; r < kRows; ++r) sums[r] += factor * values[r];
}

// Fills scratch.keys[key][lane] with this lane's channel, and with zeros where there is none.
template <bool kFloat32, class Read>
ORTOPS_DEVICE void gather(WarpScratch& scratch, const Cache& cache, int head, int slot, int channel,
                          int width, Read read) {
#pragma unroll(kFloat32 ? 16 : 1)
  for (int key = 0; key < kKeys; ++key) {
    const int from = __shfl_sync(kAllLanes, slot, key);
    float value = 0.f;
    if (from != kNoSlot && channel < width) {
      value =
          kFloat32 ? reinterpret_cast<const float*>(cache.row(from, head))[channel] : read(from);
    }
    scratch.keys[key][lane_index()] = value;
  }
  __syncwarp();
}

template <bool kFloat32>
ORTOPS_DEVICE void attend(const Params& p, const SplitPlan& schedule, const KeySplit& split,
                          float* shared) {
  const SharedLayout layout(p);
  const RowTile& tile = split.tile;
  const Sequence& s = tile.sequence;
  const int lane = lane_index(), warps = blockDim.x / 32, head = split.kv_head;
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

  for (int first_key = (tile.keys.begin & -kKeys) + warp_index() * kKeys; first_key < tile.keys.end;
       first_key += warps * kKeys) {
    const int key = first_key + lane;
    const int slot = tile.keys.contains(key) ? read_slot(p, s, key) : kNoSlot;
    if (__all_sync(kAllLanes, slot == kNoSlot)) continue;

    float dots[kRows] = {};
    for (int first = 0; first < p.head_size; first += 32) {
      gather<kFloat32>(scratch, p.key, head, slot, first + lane, p.head_size,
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
        score = full_score(p, s, place, key, dots[r]) * kLog2E;
      }
      const float top = fmaxf(max[r], lane_max(score));
      rescale[r] = ptx::exp2(max[r] - pivot(top));
      max[r] = top;
      scratch.weights[lane][r] = ptx::exp2(score - pivot(top));
      sum[r] = sum[r] * rescale[r] + scratch.weights[lane][r];
    }

    for (int first = 0; first < p.value_size; first += 32) {
      gather<kFloat32>(scratch, p.value, head, slot, first + lane, p.value_size,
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
  const float* first_state = shared + layout.queries + sizeof(WarpScratch) / sizeof(float);
  finish_split(p, schedule, split, {first_state, layout.state_width, warps, layout.warp});
}

template <bool kFloat32>
__global__ void __launch_bounds__(kMostWarps * 32, 3)
    generic_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitPlan schedule) {
  alignas(16) extern __shared__ float generic_shared[];
  __shared__ SplitScheduler scheduler;
  ptx::begin_kernel();
  for (scheduler.start(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule)) {
    attend<kFloat32>(p, schedule, scheduler.split(), generic_shared);
  }
}

// qk_output, from the prepared Q and the log-sum-exp: a thread for each entry.
__global__ void scores_kernel(const __grid_constant__ Params p) {
  ptx::begin_kernel();
  const int width = p.scores.width, padded_queries = p.lengths.padded_queries;
  const int64_t entries = int64_t{p.lengths.tokens} * p.heads * width;
  for (int64_t i = thread_in_grid(); i < entries; i += threads_in_grid()) {
    const int row = i / width, token = row / p.heads, position = i % width;
    const RowPlace place{token % padded_queries, row % p.heads};
    const Sequence s = sequence_at(p, token / padded_queries);
    const int key = position - s.origin;
    const bool in_range = owns(s, token) && visible_keys(p, s, place.query).contains(key);
    const int slot = in_range ? read_slot(p, s, key) : kNoSlot;
    float entry = 0.f;
    if (slot != kNoSlot) {
      const int64_t query = p.query.index(token, place.head);
      double dot = 0.;
      for (int c = 0; c < p.head_size; ++c) {
        dot += load_float(p.format, p.query.data, query + c) *
               p.read_key(slot, place.head / p.group_size, c);
      }
      entry = full_score(p, s, place, key, dot);
      if (p.scores_are_probabilities)
        entry = p.lse[row] == -INFINITY ? 0.f : expf(entry - p.lse[row]);
    }
    store_float(p.format, p.scores.data,
                p.scores.index(s.index, place.head, place.query) + position, entry);
  }
}

}  // namespace

void launch_generic(const Params& p, SplitPlan& schedule, const Context& on) {
  const SharedLayout layout(p);
  const int room = (on.device.smem_per_block - kSmemOverhead) / sizeof(float);
  const int warps = lesser((room - layout.queries) / layout.warp, kMostWarps);
  const int bytes = (layout.queries + warps * layout.warp) * sizeof(float);
  const int resident = on.device.smem_per_sm / (bytes + kSmemOverhead);
  lay_out_split(p, kKeys, lesser(greater(resident, 1), 3), schedule, on);
  const auto is_float32 = [](const Cache& cache) { return cache.format == Format::kFloat32; };
  const bool float32 = is_float32(p.key) && is_float32(p.value) && !p.key_tail.data;
  launch(float32 ? generic_kernel<true> : generic_kernel<false>,
         {dim3(schedule.team_size, schedule.teams), warps * 32, bytes}, on, p, schedule);
}

void launch_scores(const Params& p, const Context& on) {
  launch(scores_kernel, cover(int64_t{p.lengths.tokens} * p.heads * p.scores.width, on), on, p);
}

}  // namespace ortops::cuda
