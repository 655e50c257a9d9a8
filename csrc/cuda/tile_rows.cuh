// How a warp brings its rows of Q into a tile, and its rows of the output back to memory.
#pragma once

#include "cuda/heads.cuh"
#include "cuda/result.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

// Normalizes and rotates kCount rows of Q, from `first_row` of the tile on. kLanes lanes take the
// parts from `first_part` on, and have registers for the angles of kMostTokens tokens.
template <class T, int kCount, int kLanes, int kMostTokens = 4, bool kTurningOnly = false,
          int kRows, int kWidth>
ORTOPS_DEVICE void stage_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                 Tile<kRows, kWidth>& target, int first_part = 0) {
  // Each lane finds one row, and the others ask it.
  const int own_row = first_row + lane_index() % kCount;
  const bool real = own_row < tile.rows;
  const RowPlace place = place_of(p, kv_head, tile.first_row + own_row);
  const int64_t own_index =
      real ? p.query.index(tile.sequence.first_token + place.query, place.head) : -1;
  const TableRows own_table_rows(p, tile.sequence, place.query, real);

  constexpr int kAtOnce = 32 / kLanes;
  const auto stage = [&](auto rows_in_flight, auto tokens) {
    constexpr int kInFlight = rows_in_flight.value;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * kInFlight) {
      const int lane = ptx::keep(lane_index()) % 32, row = done + lane / kLanes * kInFlight;
      const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);
      HeadPart queries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t index = __shfl_sync(kAllLanes, own_index, row + i);
        queries[i] = transform.fetch(p.query.data, index, index >= 0 ? p.head_size : 0);
      }
      transform.template apply<tokens.value>(queries, [&](int i, int axis) {
        return __shfl_sync(kAllLanes, own_table_rows.on(axis), row + i);
      });
#pragma unroll
      for (int e = 0; e < 2 * kInFlight; ++e) {
        const int i = e / 2, channel = transform.channel(e % 2);
        if (kTurningOnly ? transform.turns() : kLanes * kPartWidth == kWidth || channel < kWidth)
          store_chunk(target.at(first_row + row + i, channel >> 3), queries[i].chunks[e % 2]);
      }
    }
  };
  // A lane's rows are neighbours, and so often heads of one token.
  constexpr int kHeads = lesser(kCount / kAtOnce, 4), kTokens = lesser(kHeads, kMostTokens);
  if (kHeads == 1 || p.group_size % kHeads == 0) return stage(Int<kHeads>{}, Int<1>{});
  stage(Int<kTokens>{}, Int<kTokens>{});
}

// Puts an accumulator's 16 rows into a tile, from which `RowWriter` takes them in whole chunks.
template <class T, int kBlocks, int kRows, int kWidth>
ORTOPS_DEVICE void deposit_rows(const float (&output)[kBlocks][4], const float (&factors)[2],
                                Tile<kRows, kWidth>& target, int first_row) {
  const int lane = lane_index();
#pragma unroll
  for (int e = 0; e < kBlocks * 2; ++e) {
    const int n = e / 2, i = e % 2;
    reinterpret_cast<uint32_t*>(target.at(first_row + lane / 4 + 8 * i, n))[lane % 4] =
        pack<T>(output[n][2 * i] * factors[i], output[n][2 * i + 1] * factors[i]);
  }
}

// Gates and writes the 16 rows from `first_row` on. Eight lanes take a slab of one row.
template <class T, int kValueWidth>
class RowWriter {
 public:
  // Starts loading the gate, and needs no rows yet.
  ORTOPS_DEVICE RowWriter(const Job& p, const RowTile& tile, int kv_head, int first_row)
      : p_(p), tile_(tile), kv_head_(kv_head), first_row_(first_row) {
    if (!p.gate.data) return;
    each(p.gate, [&](int e, T* source, bool real) { gate_[e] = load_chunk(source, 0, real); });
  }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE void store(Tile<kRows, kWidth>& scratch) const {
    const int lane = lane_index();
    __syncwarp();
    Chunk chunks[kChunks];
#pragma unroll
    for (int e = 0; e < kChunks; ++e) {
      chunks[e] = *reinterpret_cast<Chunk*>(
          scratch.at(first_row_ + e / kSlabs * 4 + lane / 8, e % kSlabs * 8 + lane % 8));
    }
    if (p_.gate.data) {
#pragma unroll
      for (int e = 0; e < kChunks * 4; ++e) {
        uint32_t& pair = chunks[e / 4].pairs[e % 4];
        pair = pair_times<T>(pair, sigmoids(gate_[e / 4].pairs[e % 4]));
      }
    }
    each({p_.output, int64_t{p_.heads} * p_.value_size, p_.value_size},
         [&](int e, T* target, bool real) {
           if (real) store_chunk(target, chunks[e]);
         });
    __syncwarp();
  }

 private:
  static constexpr int kSlabs = kValueWidth / kSlabWidth;
  static constexpr int kChunks = 4 * kSlabs;  // of a lane

  // By tanh, which is one slow instruction where an exponential and a division are two.
  ORTOPS_DEVICE static uint32_t sigmoids(uint32_t pair) {
    const float2 halves = unpack<T>(pair_times<T>(pair, pack<T>(0.5f, 0.5f)));
    return pack<T>(ptx::tanh(halves.x) * 0.5f + 0.5f, ptx::tanh(halves.y) * 0.5f + 0.5f);
  }

  // Each lane finds one row, and the others ask it.
  template <class Visit>
  ORTOPS_DEVICE void each(const Tokens& array, Visit visit) const {
    const int lane = lane_index(), rows = tile_.rows - first_row_;
    const RowPlace place = place_of(p_, kv_head_, tile_.first_row + first_row_ + lane % 16);
    const int64_t own_index = array.index(tile_.sequence.first_token + place.query, place.head);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i * 4 + lane / 8;
      T* first =
          static_cast<T*>(array.data) + __shfl_sync(kAllLanes, own_index, row) + lane % 8 * 8;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        visit(i * kSlabs + slab, first + slab * kSlabWidth,
              row < rows && slab * kSlabWidth + lane % 8 * 8 < p_.value_size);
      }
    }
  }

  const Job& p_;
  const RowTile& tile_;
  int kv_head_, first_row_;
  Chunk gate_[kChunks] = {};
};

}  // namespace ortops::cuda
