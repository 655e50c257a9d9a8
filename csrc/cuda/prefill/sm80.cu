// Prompts on mma.sync: for every GPU but Hopper, and there for a bias or blocks of an odd size.
// V loads while the scores are computed, and the next K while V is used.

#include "cuda/common/gemm_sm80.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kKeys = 64;

template <int kHeadDim, int kValueDim>
struct Storage {
  static constexpr int kRows = sm80_prefill_rows(kHeadDim);
  Tile<kRows, kHeadDim> queries;
  Tile<kKeys, kHeadDim> keys;
  Tile<kKeys, kValueDim> values;
};

// Where a tile's keys are: lane j has those of keys j and j + 32.
struct Slots {
  int of[2];

  ORTOPS_DEVICE static Slots find(const Params& p, const WorkList& work, const WorkTile& tile,
                                  int first_key) {
    const auto slot = [&](int key) {
      return tile.keys.contains(key) ? work_slot(p, tile, key, work.scratch_slots) : kNoSlot;
    };
    return {{slot(first_key + lane_index()), slot(first_key + 32 + lane_index())}};
  }

  ORTOPS_DEVICE KeyBits<kKeys> visible() const {
    return {
        {__ballot_sync(kAllLanes, of[0] != kNoSlot), __ballot_sync(kAllLanes, of[1] != kNoSlot)}};
  }

  // Hidden keys and padding channels arrive as zeros.
  template <int kHeadDim>
  ORTOPS_DEVICE void load(const Cache& cache, int head, Tile<kKeys, kHeadDim>& tile) const {
    const int chunk = threadIdx.x % 8;
    const uint32_t stride = cache.slot_stride;
    const uint32_t target = tile.address() + tile.offset(threadIdx.x / 8, chunk);
#pragma unroll
    for (int first = 0; first < kKeys; first += kWarps * 4) {
      const int slot = __shfl_sync(kAllLanes, of[first / 32], first % 32 + threadIdx.x / 8);
      const uint8_t* row =
          cache.row(0, head) + chunk * 16 + uint64_t{stride} * uint32_t(max(slot, 0));
#pragma unroll
      for (int slab = 0; slab < tile.kSlabs; ++slab) {
        ptx::copy_async(target + tile.offset(first, slab * 8), row + slab * kSlabRowBytes,
                        slot >= 0 && slab * kSlabWidth + chunk * 8 < cache.width);
      }
    }
    ptx::commit_copies();
  }
};

template <class T, int kHeadDim, int kValueDim>
__global__ void __launch_bounds__(kWarps * 32, 2)
    prefill_sm80_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work) {
  using Shared = Storage<kHeadDim, kValueDim>;
  using Rows = Softmax<T, kKeys>;
  constexpr int kBlocks = Shared::kRows / kWarps / 16;  // of 16 rows, in a warp
  Shared& shared = shared_storage<Shared>();
  alignas(WorkTile) __shared__ uint8_t tile_bytes[sizeof(WorkTile)];
  WorkTile& tile = *reinterpret_cast<WorkTile*>(tile_bytes);

  ptx::begin_kernel();
  const auto [tile_index, kv_head] = work_index(work, blockIdx.x, work.counters->tiles);
  if (kv_head >= p.kv_heads) return;
  if (threadIdx.x == 0) tile = work.tiles[tile_index];
  __syncthreads();

  const int first_row = warp_index() * kBlocks * 16;
  int first_key = tile.keys.begin & -kKeys;
  Slots slots = Slots::find(p, work, tile, first_key);
  slots.load(work.key, kv_head, shared.keys);
  copy_queries<kBlocks * 16>(p, tile, kv_head, first_row, shared.queries);
  const QueryTransform<T, parts_of(kHeadDim)> transform(p);
  transform.template finish<kBlocks * 16>(tile, first_row, shared.queries);

  Rows rows[kBlocks];
  float output[kBlocks][kValueDim / 8][4] = {};
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) rows[m].start(p, tile, first_row + m * 16);

  for (; first_key < tile.keys.end; first_key += kKeys) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    slots.load(work.value, kv_head, shared.values);
    const KeyBits<kKeys> visible = slots.visible();
    slots = Slots::find(p, work, tile, first_key + kKeys);

    typename Rows::Scores scores[kBlocks] = {};
    gemm_qk<T>(scores, shared.queries, first_row, shared.keys);

    ptx::wait_for_copies<0>();
    __syncthreads();
    if (first_key + kKeys < tile.keys.end) slots.load(work.key, kv_head, shared.keys);

    typename Rows::Probabilities weights[kBlocks];
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      Rows::cap(p, scores[m]);
      if (p.bias.data) Rows::add_bias(p, tile, kv_head, first_row + m * 16, first_key, scores[m]);
      rows[m].mask(first_key, visible, scores[m]);
    }
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      float rescale[2];
      const float factor = p.bias.data ? 1.f : Rows::factor_of(p);
      if (rows[m].update_row_max(scores[m], factor, rescale)) scale_rows(output[m], rescale);
      rows[m].exponentiate(scores[m], factor, weights[m]);
    }

    gemm_pv<T>(output, weights, shared.values);
  }

  ptx::wait_for_copies<0>();
  __syncwarp();
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) {
    float factors[2];
    rows[m].finish(p, tile, kv_head, first_row + m * 16, factors);
    deposit_rows<T>(output[m], factors, shared.queries, first_row + m * 16);
    gate_and_store_rows<T, kValueDim>(p, tile, kv_head, first_row + m * 16, shared.queries);
  }
}

}  // namespace

void launch_prefill_sm80(const Params& p, const WorkList& work, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_head_dims(p, [&](auto width, auto value_width) {
      constexpr int kHeadDim = decltype(width)::value, kValueDim = decltype(value_width)::value;
      // Few blocks ask for half of the shared memory, or two would share an SM while
      // another is idle.
      const bool few =
          int64_t{p.lengths.tokens} * p.heads <= int64_t{on.device.sm_count} * work.tile_rows;
      const int bytes =
          greater(kSmemBytes<Storage<kHeadDim, kValueDim>>, few ? on.device.smem_per_sm / 2 : 0);
      launch(prefill_sm80_kernel<decltype(type), kHeadDim, kValueDim>,
             {dim3(work.max_tiles * p.kv_heads), kWarps * 32, bytes}, on, p, work);
    });
  });
}

}  // namespace ortops::cuda
