// Prompts on mma.sync: for every GPU but Hopper, and there for a bias or blocks of an odd size.
// V loads while the scores are computed, and the next K while V is used.

#include "cuda/products_sm80.cuh"
#include "cuda/prompts.cuh"
#include "cuda/softmax.cuh"
#include "cuda/tile_output.cuh"
#include "cuda/tile_queries.cuh"

namespace ortops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kKeys = 64;

template <int kWidth, int kValueWidth>
struct Storage {
  static constexpr int kRows = sm80_prompt_rows(kWidth);
  Tile<kRows, kWidth> queries;
  Tile<kKeys, kWidth> keys;
  Tile<kKeys, kValueWidth> values;
};

// Where a tile's keys are: lane j has those of keys j and j + 32.
struct Slots {
  int of[2];

  ORTOPS_DEVICE static Slots find(const Job& p, const Prompts& prompts, const PromptTile& tile,
                                  int first_key) {
    const auto slot = [&](int key) {
      return tile.keys.contains(key) ? prompt_slot(p, tile, key, prompts.staged_slots) : kNoSlot;
    };
    return {{slot(first_key + lane_index()), slot(first_key + 32 + lane_index())}};
  }

  ORTOPS_DEVICE KeyBits<kKeys> visible() const {
    return {
        {__ballot_sync(kAllLanes, of[0] != kNoSlot), __ballot_sync(kAllLanes, of[1] != kNoSlot)}};
  }

  // Hidden keys and padding channels arrive as zeros.
  template <int kWidth>
  ORTOPS_DEVICE void load(const Cache& cache, int head, Tile<kKeys, kWidth>& tile) const {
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

template <class T, int kWidth, int kValueWidth>
__global__ void __launch_bounds__(kWarps * 32, 2)
    prefill_sm80_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts) {
  using Shared = Storage<kWidth, kValueWidth>;
  using Rows = Softmax<T, kKeys>;
  constexpr int kBlocks = Shared::kRows / kWarps / 16;  // of 16 rows, in a warp
  Shared& shared = shared_storage<Shared>();
  alignas(PromptTile) __shared__ uint8_t tile_bytes[sizeof(PromptTile)];
  PromptTile& tile = *reinterpret_cast<PromptTile*>(tile_bytes);

  ptx::begin_kernel();
  const auto [tile_index, kv_head] = item_at(prompts, blockIdx.x, prompts.counters->tiles);
  if (kv_head >= p.kv_heads) return;
  if (threadIdx.x == 0) tile = prompts.tiles[tile_index];
  __syncthreads();

  const int first_row = warp_index() * kBlocks * 16;
  int first_key = tile.keys.begin & -kKeys;
  Slots slots = Slots::find(p, prompts, tile, first_key);
  slots.load(prompts.key, kv_head, shared.keys);
  copy_queries<kBlocks * 16>(p, tile, kv_head, first_row, shared.queries);
  const QueryTransform<T, parts_of(kWidth)> transform(p);
  transform.template finish<kBlocks * 16>(tile, first_row, shared.queries);

  Rows rows[kBlocks];
  float output[kBlocks][kValueWidth / 8][4] = {};
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) rows[m].start(p, tile, first_row + m * 16);

  for (; first_key < tile.keys.end; first_key += kKeys) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    slots.load(prompts.value, kv_head, shared.values);
    const KeyBits<kKeys> visible = slots.visible();
    slots = Slots::find(p, prompts, tile, first_key + kKeys);

    typename Rows::Scores scores[kBlocks] = {};
    warp_product_transposed<T>(scores, shared.queries, first_row, shared.keys);

    ptx::wait_for_copies<0>();
    __syncthreads();
    if (first_key + kKeys < tile.keys.end) slots.load(prompts.key, kv_head, shared.keys);

    typename Rows::Weights weights[kBlocks];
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
      if (rows[m].raise(scores[m], factor, rescale)) scale_rows(output[m], rescale);
      rows[m].weigh(scores[m], factor, weights[m]);
    }

    warp_product<T>(output, weights, shared.values);
  }

  ptx::wait_for_copies<0>();
  __syncwarp();
#pragma unroll
  for (int m = 0; m < kBlocks; ++m) {
    float factors[2];
    rows[m].finish(p, tile, kv_head, first_row + m * 16, factors);
    deposit_rows<T>(output[m], factors, shared.queries, first_row + m * 16);
    gate_and_store_rows<T, kValueWidth>(p, tile, kv_head, first_row + m * 16, shared.queries);
  }
}

}  // namespace

void launch_prefill_sm80(const Job& p, const Prompts& prompts, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_widths(p, [&](auto width, auto value_width) {
      constexpr int kWidth = decltype(width)::value, kValueWidth = decltype(value_width)::value;
      // Few blocks ask for half of the shared memory, or two would share a multiprocessor while
      // another is idle.
      const bool few = int64_t{p.lengths.tokens} * p.heads <=
                       int64_t{on.device.multiprocessors} * prompts.tile_rows;
      const int bytes = greater(kSharedBytes<Storage<kWidth, kValueWidth>>,
                                few ? on.device.multiprocessor_shared_bytes / 2 : 0);
      launch(prefill_sm80_kernel<decltype(type), kWidth, kValueWidth>,
             {dim3(prompts.max_tiles * p.kv_heads), kWarps * 32, bytes}, on, p, prompts);
    });
  });
}

}  // namespace ortops::cuda
