// How a warp takes its rows of the output from accumulators to a tile, and from there through the
// gate to memory.
#pragma once

#include "cuda/prefill/tile_rows.cuh"

namespace ortops::cuda {

// An accumulator has 16 rows.
template <class T, int kBlocks, int kRows, int kHeadDim>
ORTOPS_DEVICE void deposit_rows(const float (&output)[kBlocks][4], const float (&factors)[2],
                                Tile<kRows, kHeadDim>& target, int first_row) {
  const int lane = lane_index();
#pragma unroll
  for (int e = 0; e < kBlocks * 2; ++e) {
    const int n = e / 2, i = e % 2;
    reinterpret_cast<uint32_t*>(target.at(first_row + lane / 4 + 8 * i, n))[lane % 4] =
        pack<T>(output[n][2 * i] * factors[i], output[n][2 * i + 1] * factors[i]);
  }
}

template <class T>
ORTOPS_DEVICE float2 halves_of(uint32_t pair) {
  return unpack<T>(pair_times<T>(pair, pack<T>(0.5f, 0.5f)));
}

// Of twice `half`. By tanh, which is one slow instruction where an exponential and a division are
// two.
ORTOPS_DEVICE float scaled_sigmoid(float half, float scale = 1.f) {
  return ptx::tanh(half) * (0.5f * scale) + 0.5f * scale;
}

template <class T>
ORTOPS_DEVICE Chunk sigmoids_of(Chunk gate) {
#pragma unroll
  for (uint32_t& pair : gate.pairs) {
    const float2 halves = halves_of<T>(pair);
    pair = pack<T>(scaled_sigmoid(halves.x), scaled_sigmoid(halves.y));
  }
  return gate;
}

ORTOPS_SHARED Tokens output_of(const Params& p) {
  return {p.output, int64_t{p.heads} * p.value_size, p.value_size};
}

// Writes the 16 rows from `first_row` on, with the gate, if there is one, in registers.
template <class T, int kValueDim, class Rows>
ORTOPS_DEVICE void gate_and_store_rows(const Params& p, const RowTile& tile, int kv_head,
                                       int first_row, const Rows& source) {
  using Share = RowShare<kValueDim>;
  constexpr int kOwnRows = 4;
  Share gates[kOwnRows] = {};
  if (p.gate.data) {
    const RowPlaces places(p, p.gate, tile, kv_head, first_row);
    // Padding repeats the last chunk, so that no load needs a condition.
    const unsigned last = (p.value_size >> 3) - 1;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const Chunk* row = places[Share::row(i)];
      Share::each_slab([&](int slab) {
        gates[i].chunks[slab] = load_chunk(row + lesser(Share::chunk(slab), last), 0, true);
      });
    }
  }

  const RowPlaces outputs(p, output_of(p), tile, kv_head, first_row);
  const int rows = tile.rows - first_row;
  __syncwarp();
  Share shares[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) shares[i] = Share::read(source, first_row, i);
  // A row's sigmoids are found while the row before is on its way out.
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    Chunk* target = outputs[Share::row(i)];
    if (p.gate.data) {
#pragma unroll
      for (Chunk& gate : gates[i].chunks) gate = sigmoids_of<T>(gate);
      shares[i].template multiply<T>(gates[i]);
    }
    shares[i].write(target, p.value_size, Share::row(i) < rows);
  }
  __syncwarp();
}

// Writes the 16 finished rows from `first_row` on; `source` may hold one warpgroup's alone. The
// loop is rolled as in `copy_rows`. `change` gets each share, and the row and number that it was
// read by.
template <int kRows, int kHeadDim, class Change = Nothing>
ORTOPS_DEVICE void store_rows(const Params& p, const RowTile& tile, int kv_head, int first_row,
                              const Tile<kRows, kHeadDim>& source, Change change = {}) {
  using Share = RowShare<kHeadDim>;
  const RowPlaces outputs(p, output_of(p), tile, kv_head, first_row);
  const int rows = tile.rows - first_row;
  __syncwarp();
#pragma unroll 1
  for (int done = 0; done < 16; done += 8) {
    const int from = unsigned(first_row) % kRows + done;
    Share shares[] = {Share::read(source, from, 0), Share::read(source, from, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = done + Share::row(i);
      change(shares[i], from, i);
      shares[i].write(outputs[row], p.value_size, row < rows);
    }
  }
  __syncwarp();
}

}  // namespace ortops::cuda
