// Prefill on mma.sync, as in FlashAttention-2: for every GPU but Hopper, and there for blocks of an
// odd size. V loads while the scores are computed, and the next K while V is used.

#include "cuda/common/gemm_sm80.cuh"
#include "cuda/common/tile_loader.cuh"
#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/prologue.cuh"
#include "cuda/prefill/sm80/config.h"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

using sm80::kKeys;
constexpr int kThreads = 128;

template <class T, int kHeadDim, int kValueDim>
struct Tiles {
  static constexpr int kRows = sm80::rows_for(kHeadDim);
  static constexpr int kBytes = sm80::smem_bytes({kHeadDim, kValueDim});

  Tile<T, kRows, kHeadDim> queries;
  Tile<T, kKeys, kHeadDim> keys;
  Tile<T, kKeys, kValueDim> values;
};

template <class T, int kHeadDim, int kValueDim>
__global__ void __launch_bounds__(kThreads, 2)
    prefill_sm80_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work) {
  using Shared = Tiles<T, kHeadDim, kValueDim>;
  using Softmax = OnlineSoftmax<T, kKeys>;
  constexpr int kBlocks = Shared::kRows / (kThreads / 32) / 16;  // of 16 rows, in a warp
  Shared& tiles = shared_storage<Shared, Shared::kBytes>();

  ptx::begin_kernel();
  const WorkTile& tile = tile_of_block(work);
  const int kv_head = tile.kv_head, first_row = warp_index() * kBlocks * 16;
  if (kv_head >= p.kv_heads) return;
  const auto look_up = [&](KeyBlocks block) {
    return TileLoader<kKeys, kThreads>(p, tile, block.first_key(),
                                       work.scratch_slots ? &tile.first_slot : nullptr);
  };

  KeyBlocks block(tile.keys, kKeys);
  auto loader = look_up(block);
  loader.copy(work.key, kv_head, tiles.keys);
  copy_queries<kBlocks * 16>(p, tile, first_row, tiles.queries);
  transform_queries<kBlocks * 16, parts_of(kHeadDim), 4>(p, tile, first_row, tiles.queries);

  Softmax softmax[] = {{p, tile, first_row}, {p, tile, first_row + 16}};
  float output[kBlocks][kValueDim / 8][4] = {};
  for (; block; ++block) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    loader.copy(work.value, kv_head, tiles.values);
    const KeyBits<kKeys> visible = loader.visible();
    loader = look_up(block + 1);

    typename Softmax::Scores scores[kBlocks] = {};
    gemm_qk<T>(scores, tiles.queries, first_row, tiles.keys);

    ptx::wait_for_copies<0>();
    __syncthreads();
    if (block + 1) loader.copy(work.key, kv_head, tiles.keys);

    Probabilities<T, kKeys> probabilities[kBlocks];
#pragma unroll
    for (int m = 0; m < kBlocks; ++m) {
      softmax[m].step(scores[m], block.first_key(), visible, output[m]);
      probabilities[m].assign(scores[m]);
    }
    gemm_pv<T>(output, probabilities, tiles.values);
  }

#pragma unroll
  for (int m = 0; m < kBlocks; ++m) {
    float factors[2];
    softmax[m].finish(factors);
    apply_gate<T>(p, tile, first_row + m * 16, 0, output[m]);
    store_output<T>(p, tile, first_row + m * 16, 0, output[m], factors);
  }
}

}  // namespace

void launch_prefill_sm80(const Params& p, const WorkList& work, const Context& on) {
  const HeadDims dims = prefill_head_dims(p);
  // Few blocks ask for half of the shared memory, or two would share an SM while another is idle.
  const bool few =
      int64_t{p.lengths.tokens} * p.heads <= int64_t{on.device.sm_count} * work.tile_rows;
  const int bytes =
      greater(sm80::smem_bytes(dims), few && !p.query_sources ? on.device.smem_per_sm / 2 : 0);
  with_type(p.format, [&](auto type) {
    with_constant<64, 128, 192, 256>(dims.key, [&](auto head_dim) {
      constexpr int kHeadDim = head_dim.value, kValueDim = kHeadDim == 192 ? 128 : kHeadDim;
      launch(prefill_sm80_kernel<decltype(type), kHeadDim, kValueDim>,
             {dim3(work.max_tiles * p.kv_heads), kThreads, bytes}, on, p, work);
    });
  });
}

}  // namespace ortops::cuda
