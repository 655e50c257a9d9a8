// Attention on mma.sync for heads too wide for one warp's registers, and for fp32.
//
// Several warps share 16 rows, each with a slice of the channels, as in CUTLASS's sliced-K GEMM.
// They add up their partial scores through shared memory, each runs the same softmax, and each
// keeps its own columns of the output. Q stays in registers, so K and V have all the shared memory,
// and a head of 1024 fits in 99 KB. Q must have had its norm and rotation.
#pragma once

#include "cuda/common/tile_loader.cuh"
#include "cuda/sliced/config.h"
#include "cuda/sliced/gemm.cuh"

namespace ortops::cuda::sliced {

template <class T, const auto& kShapes, int kIndex>
struct Mainloop {
  using Element = T;
  static constexpr Shape kShape = kShapes[kIndex];
  static constexpr int kHeadDim = kShape.head_dim, kValueDim = kShape.value_dim,
                       kKeys = kShape.keys;
  static constexpr int kSlices = kShape.slices, kWarps = kShape.warps();
  static constexpr int kColumns = kValueDim / kSlices;
  static constexpr int kSteps = kHeadDim * sizeof(T) / 32 / kSlices;
  using Softmax = OnlineSoftmax<T, kKeys>;
  using Loader = TileLoader<kKeys, kWarps * 32>;

  struct Tiles {
    Tile<T, kKeys, kHeadDim> keys;
    Tile<T, kKeys, kValueDim> values;
  };

  struct TilesAndScores : Tiles {
    float4 scores[kWarps][kKeys / 8][32];
  };

  using Storage = std::conditional_t<kSlices == 1, Tiles, TilesAndScores>;

  const int slice = warp_index() % kSlices, first_row = warp_index() / kSlices * 16;
  Softmax softmax;
  float output[1][kColumns / 8][4] = {};

  ORTOPS_DEVICE Mainloop(const Params& p, const RowTile& tile) : softmax(p, tile, first_row) {}

  ORTOPS_DEVICE int first_column() const { return slice * kColumns; }

  // `source` starts a block of K or V on its way, and waits for it.
  template <class Source>
  ORTOPS_DEVICE void run(const Params& p, const RowTile& tile, const int* first_slot,
                         Storage& shared, const Source& source) {
    KeyBlocks block(tile.keys, kKeys);
    Loader loader(p, tile, block.first_key(), first_slot);
    source.start(loader, false, shared.keys);
    uint32_t queries[kSteps][4];
    load_queries(p, tile, queries);

    for (; block; ++block) {
      source.finish(loader, false, shared.keys);
      __syncthreads();
      source.start(loader, true, shared.values);
      const KeyBits<kKeys> visible = loader.visible();
      loader = Loader(p, tile, (block + 1).first_key(), first_slot);

      typename Softmax::Scores scores = {};
      gemm_qk<kSlices>(scores, queries, shared.keys, slice, p.head_size);
      if constexpr (kSlices > 1) share_scores(shared, scores);

      source.finish(loader, true, shared.values);
      __syncthreads();
      if (block + 1) source.start(loader, false, shared.keys);

      if constexpr (kSlices > 1) sum_scores(shared, scores);
      softmax.step(scores, block.first_key(), visible, output[0]);
      if (first_column() < p.value_size) gemm_pv(output, scores, shared.values, first_column());
    }
    ptx::wait_for_copies<0>();
  }

 private:
  // In an MMA's operand, lane 4g+t has words t and t+4 of rows g and g+8.
  ORTOPS_DEVICE void load_queries(const Params& p, const RowTile& tile,
                                  uint32_t (&queries)[kSteps][4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const RowPlace place = place_in(p, tile, lane_row(first_row, i));
      const int64_t first =
          p.query.index(source_of(p, tile.sequence, place.query).token, place.head);
      const auto* words =
          reinterpret_cast<const uint32_t*>(static_cast<const T*>(p.query.data) + first);
#pragma unroll
      for (int e = 0; e < 2 * kSteps; ++e) {
        const int word = (e / 2 * kSlices + slice) * 8 + e % 2 * 4 + lane_index() % 4;
        queries[e / 2][e % 2 * 2 + i] = word * 4 < p.head_size * sizeof(T) ? words[word] : 0;
      }
    }
  }

  ORTOPS_DEVICE static void share_scores(Storage& shared, const typename Softmax::Scores& scores) {
#pragma unroll
    for (int n = 0; n < kKeys / 8; ++n)
      shared.scores[threadIdx.x / 32][n][lane_index()] = bit_cast<float4>(scores[n]);
  }

  // In the same order in every warp, so that they agree to the bit.
  ORTOPS_DEVICE void sum_scores(const Storage& shared, typename Softmax::Scores& scores) const {
#pragma unroll
    for (int e = 0; e < kSlices * kKeys / 8; ++e) {
      const int other = e % kSlices, n = e / kSlices;
      const float4 part = shared.scores[first_row / 16 * kSlices + other][n][lane_index()];
      const float parts[] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[n][i] = other ? scores[n][i] + parts[i] : parts[i];
    }
  }
};

// Calls `body` with a null pointer to the `Mainloop` that takes the problem.
template <const auto& kShapes, int kIndex = 0, class Body>
void with_mainloop(const Params& p, Body body) {
  if constexpr (kIndex < std::size(kShapes)) {
    if (&shape_for(p, kShapes) != &kShapes[kIndex])
      return with_mainloop<kShapes, kIndex + 1>(p, body);
    with_any_type(p.format, [&](auto type) {
      if constexpr (sizeof(type) == kShapes[kIndex].element_bytes)
        body(static_cast<Mainloop<decltype(type), kShapes, kIndex>*>(nullptr));
    });
  }
}

}  // namespace ortops::cuda::sliced
