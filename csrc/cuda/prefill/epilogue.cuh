// The epilogue of every prefill kernel: a warp gates its 16 rows, and then normalizes and stores
// them.
#pragma once

#include "cuda/common/softmax.cuh"

namespace ortops::cuda {

template <class T>
ORTOPS_DEVICE const T* gate_of(const Params& p, const RowTile& tile, RowPlace place) {
  return static_cast<const T*>(p.gate.data) +
         p.gate.index(tile.sequence.first_token + place.query, place.head);
}

// Starts the warp's rows of the gate on their way to L2, up to 512 bytes of each.
template <class T>
ORTOPS_DEVICE void prefetch_gate(const Params& p, const WorkTile& tile, int first_row) {
  const int column = tile.first_column + lane_index() % 4 * (128 / sizeof(T));
  if (!p.gate.data || column >= p.value_size) return;
#pragma unroll 1
  for (int i = 0; i < 2; ++i)
    ptx::prefetch_line(gate_of<T>(p, tile, place_in(p, tile, lane_row(first_row, i))) + column);
}

// Multiplies by the gate's sigmoid. For 16 bits it goes by tanh, which is one slow instruction
// where an exponential and a division are two.
template <class T, int kBlocks>
ORTOPS_DEVICE void apply_gate(const Params& p, const RowTile& tile, int first_row, int first_column,
                              float (&o)[kBlocks][4]) {
  if (!p.gate.data) return;
  const int columns = p.value_size - first_column;
  const T* gates[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    gates[i] = gate_of<T>(p, tile, place_in(p, tile, lane_row(first_row, i))) + first_column;
  if constexpr (sizeof(T) == 4) {
    const int own = lane_index() % 4 * 2;
    for_each_element(o, [&](float& value, int i, int column) {
      value *= sigmoid(column < columns ? gates[i][own + column] : 0.f);
    });
  } else {
    Chunk chunks[kBlocks / 2];
#pragma unroll
    for (int e = 0; e < kBlocks / 2; ++e) {
      const int column = e / 2 * 32 + lane_index() % 4 * 8;
      chunks[e] = load_chunk(gates[e % 2], column, column < columns);
    }
#pragma unroll
    for (int e = 0; e < kBlocks / 2; ++e) {
      transpose_quad(chunks[e].pairs);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        o[e / 2 * 4 + j / 2][e % 2 * 2 + j % 2] *=
            0.5f * ptx::tanh(0.5f * channel_of<T>(chunks[e], j)) + 0.5f;
      }
    }
  }
}

// Writes a chunk at an index of the output.
struct StoreChunk {
  ORTOPS_DEVICE void operator()(const Params& p, bool valid, int64_t index,
                                const Chunk& chunk) const {
    ptx::store_global_if(valid, static_cast<Half*>(p.output) + index, chunk.pairs);
  }
};

// Straight from the registers. `o` has the columns from `first_column` on.
template <class T, class Store = StoreChunk, int kBlocks>
ORTOPS_DEVICE void store_output(const Params& p, const RowTile& tile, int first_row,
                                int first_column, float (&o)[kBlocks][4],
                                const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = lane_row(first_row, i);
    const int columns = row < tile.rows ? p.value_size - first_column : 0;
    const int64_t first =
        int64_t{output_row(p, tile.sequence, place_in(p, tile, row))} * p.value_size + first_column;
    if constexpr (sizeof(T) == 4) {
      float2* pairs = static_cast<float2*>(p.output) + first / 2 + lane_index() % 4;
#pragma unroll
      for (int n = 0; n < kBlocks; ++n) {
        if (n * 8 < columns)
          pairs[n * 4] = {o[n][2 * i] * factors[i], o[n][2 * i + 1] * factors[i]};
      }
    } else {
#pragma unroll
      for (int c = 0; c < kBlocks / 4; ++c) {
        Chunk chunk =
            make_chunk<T>([&](int j) { return o[c * 4 + j / 2][2 * i + j % 2] * factors[i]; });
        transpose_quad(chunk.pairs);
        const int column = c * 32 + lane_index() % 4 * 8;
        Store()(p, column < columns, first + column, chunk);
      }
    }
  }
}

}  // namespace ortops::cuda
