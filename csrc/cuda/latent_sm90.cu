// Latent (MLA) attention on Hopper: one tile of the cache serves as K and as V.
//
// 64 rows of 512 outputs fill the registers of two warpgroups. The first computes the scores and
// the softmax, and shares the weights; each then multiplies them with its half of V. The second has
// time to spare, and one of its warps loads the tiles.

#include "cuda/append.cuh"
#include "cuda/products_sm90.cuh"
#include "cuda/split.cuh"
#include "cuda/tile_loader.cuh"
#include "cuda/tile_queries.cuh"

namespace ortops::cuda {
namespace {

constexpr int kKeys = 64;
constexpr int kStages = 2;
constexpr int kWarps = 8;
constexpr int kLoaderWarp = 4;
constexpr int kWeightsReady = 1, kTileUsed = 2, kWeightsUsed = 3;  // named barriers
constexpr int kHalfWidth = kLatentValueWidth / 2;

using KeyTile = Tile<kKeys, kLatentKeyWidth>;

struct Tiles {
  Tile<kLatentRows, kLatentKeyWidth> queries;
  KeyTile keys[kStages];
  // For each thread of the second warpgroup, the registers of its twin in the first.
  Chunk weights[kKeys / 16][ptx::kWarpgroup];
  float2 rescale[ptx::kWarpgroup];
};

struct Signals {
  ptx::Barrier landed[kStages];
  KeyBits<kKeys> visible[kStages];
};

// Q is too wide to pass through registers, so only the channels that turn do.
template <class T>
ORTOPS_DEVICE void stage_latent_queries(const Job& p, const Piece& piece, Tiles& tiles) {
  constexpr int kCount = kLatentRows / kWarps, kLanes = 32 / kCount;
  const RowTile& tile = piece.tile;
  const int first_row = warp_index() * kCount, pairs = p.rotary.cos ? p.rotary.pairs : 0;
  if (first_row >= tile.rows) return;  // rows do not mix, so unused ones may hold anything
  copy_queries<kCount>(p, tile, piece.kv_head, first_row, tiles.queries);
#pragma unroll 1
  for (int part = 0; part * 8 < pairs; part += kLanes) {
    const QueryTransform<T, kLanes, 1, /*kLatent=*/true> transform(p, part);
    transform.template finish<kCount, 1>(tile, first_row, tiles.queries);
  }
  ptx::wait_for_copies<0>();
  ptx::fence_async_proxy();
}

template <class T>
ORTOPS_DEVICE void attend(const Job& p, const Split& split, const CacheMap& cache,
                          const Piece& piece, Tiles& tiles, Signals& signals, unsigned& use) {
  using Rows = Softmax<T, kKeys>;
  const RowTile& tile = piece.tile;
  const int warp = warp_index(), group = warp / 4, twin = threadIdx.x % ptx::kWarpgroup;
  const int begin = uniform(tile.keys.begin & -kKeys);
  const int end = uniform(tile.keys.end);

  const auto look_up = [&](int key) {
    return TileLoad<kKeys>(p, cache, tile.sequence, tile.sequence.first_slot, tile.keys, key);
  };
  const auto start_load = [&](const TileLoad<kKeys>& load, unsigned stage) {
    if (lane_index() == 0) signals.visible[stage] = load.visible;
    load.start</*kReadOnce=*/true>(tiles.keys[stage], piece.kv_head, signals.landed[stage]);
  };
  const auto start_first = [&](int i) {
    if (warp == kLoaderWarp && begin + i * kKeys < end)
      start_load(look_up(begin + i * kKeys), (use + i) % kStages);
  };
  // The first tile loads while Q is prepared, unless it holds keys that are yet to be appended.
  const bool appends = split.appends && end > tile.sequence.past;
  const int early = appends && begin + kKeys > tile.sequence.past ? 0 : 1;
  if (early) start_first(0);
  stage_latent_queries<T>(p, piece, tiles);
  if (appends) {
    append_within<T, kFormatOf<T>, 64>(p, tile.sequence, tile.keys, piece.kv_head, threadIdx.x,
                                       kWarps * 32);
    ptx::fence_async_proxy_global();
  }
  Rows rows;
  rows.start(p, tile, warp % 4 * 16);
  __syncthreads();
#pragma unroll 1
  for (int i = early; i < kStages; ++i) start_first(i);

  float output[kHalfWidth / 8][4] = {};
  for (int key = begin; key < end; key += kKeys, ++use) {
    const unsigned stage = use % kStages;
    KeyTile& keys = tiles.keys[stage];
    signals.landed[stage].wait(use / kStages);
    const KeyBits<kKeys> visible = signals.visible[stage];
    if (!__all_sync(kAllLanes, visible.all())) {
      zero_hidden_rows(keys, visible, warp, kWarps);
      __syncthreads();
    }

    typename Rows::Weights weights;
    float rescale[2] = {};
    const auto accumulate = [&] {
      if (__any_sync(kAllLanes, rescale[0] != 1.f || rescale[1] != 1.f))
        scale_rows(output, rescale);
      start_product<T>(output, weights, keys, group * kHalfWidth / kSlabWidth);
      ptx::wait_for_products<0>();
      ptx::pin(output);
    };
    if (group == 0) {
      typename Rows::Scores scores;
      start_product_transposed<T>(scores, tiles.queries, 0, keys);
      ptx::wait_for_products<0>();
      ptx::pin(scores);
      Rows::cap(p, scores);
      rows.mask(key, visible, scores);
      rows.raise(scores, Rows::factor_of(p), rescale);
      rows.weigh(scores, Rows::factor_of(p), weights);
      if (key > begin) ptx::sync_barrier(kWeightsUsed, kWarps * 32);
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) tiles.weights[k][twin] = bit_cast<Chunk>(weights[k]);
      tiles.rescale[twin] = {rescale[0], rescale[1]};
      ptx::arrive_at_barrier(kWeightsReady, kWarps * 32);
      accumulate();
      ptx::arrive_at_barrier(kTileUsed, kWarps * 32);
    } else {
      const int next_key = key + kStages * kKeys;
      const TileLoad<kKeys> next = look_up(next_key);

      ptx::sync_barrier(kWeightsReady, kWarps * 32);
#pragma unroll
      for (int e = 0; e < kKeys / 4; ++e)
        weights[e / 4][e % 4] = tiles.weights[e / 4][twin].pairs[e % 4];
      rescale[0] = tiles.rescale[twin].x;
      rescale[1] = tiles.rescale[twin].y;
      accumulate();
      ptx::sync_barrier(kTileUsed, kWarps * 32);
      if (warp == kLoaderWarp && next_key < end) start_load(next, stage);
      if (key + kKeys < end) ptx::arrive_at_barrier(kWeightsUsed, kWarps * 32);
    }
  }

  // A partial state goes straight to memory. A whole one takes the place of the keys.
  constexpr int kStride = kLatentValueWidth + 4;
  static_assert(kLatentRows * kStride * sizeof(float) <= sizeof(tiles.keys));
  const auto write_states = [&](float* states) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = warp % 4 * 16 + lane_index() / 4 + 8 * i;
      float* row = states + index * kStride;
      const float2 max_and_sum = rows.max_and_sum(i);
      if (index >= tile.rows) continue;
      float2* pairs = reinterpret_cast<float2*>(row + group * kHalfWidth) + lane_index() % 4;
#pragma unroll
      for (int n = 0; n < kHalfWidth / 8; ++n)
        pairs[n * 4] = {output[n][2 * i], output[n][2 * i + 1]};
      if (group == 0 && lane_index() % 4 == 0)
        *reinterpret_cast<float2*>(row + kLatentValueWidth) = max_and_sum;
    }
  };
  if (__all_sync(kAllLanes, !piece.is_whole && split.state_width == kStride))
    return write_states(partial_states(split, blockIdx.y, piece.is_first));

  float* states = reinterpret_cast<float*>(tiles.keys);
  __syncthreads();
  write_states(states);
  __syncthreads();
  finish_piece(p, split, piece, {states, kLatentValueWidth, 1, 0});
  ptx::fence_async_proxy();
}

template <class T>
__global__ void __launch_bounds__(kWarps * 32, 1)
    latent_kernel(const __grid_constant__ Job p, const __grid_constant__ Split split,
                  const __grid_constant__ CacheMap cache) {
  __shared__ SplitWalk walk;
  __shared__ Signals signals;
  if (threadIdx.x == 0) {
    ptx::prefetch_map(cache.map);
    for (ptx::Barrier& barrier : signals.landed) barrier.init(1);
    ptx::fence_async_proxy();
  }

  unsigned use = 0;
  for (walk.start_early(p, split); walk.has_piece(); walk.advance(p, split))
    attend<T>(p, split, cache, walk.piece(), shared_storage<Tiles>(), signals, use);
}

}  // namespace

void launch_latent(const Job& p, Split& split, const Context& on) {
  lay_out_split(p, kKeys, 1, split, on);
  split.prefetched_keys = kStages * kKeys;
  with_type(p.format, [&](auto type) {
    launch(latent_kernel<decltype(type)>,
           {dim3(split.team_size, split.teams), kWarps * 32, kSharedBytes<Tiles>}, on, p, split,
           map_cache(p, p.key, 0, kKeys));
  });
}

}  // namespace ortops::cuda
