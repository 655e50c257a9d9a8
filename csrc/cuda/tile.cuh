// Wide tiles in shared memory, and how Q gets into one and the output out of it.
//
// A tile is slabs of 64 channels. In a slab each row is 128 bytes, with its chunks swizzled by the
// row: the layout that the copy engine writes and wgmma reads, and free of conflicts for ldmatrix.
#pragma once

#include "cuda/chunk.cuh"
#include "cuda/result.cuh"

namespace ortops::cuda {

constexpr int kSlabWidth = 64;
constexpr int kSlabRowBytes = 128;

template <int kRows, int kWidth>
struct alignas(1024) Tile {
  static constexpr int kSlabs = kWidth / kSlabWidth;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes;

  uint8_t bytes[kSlabs * kSlabBytes];

  ORTOPS_DEVICE static int offset(int row, int chunk) {
    return (chunk >> 3) * kSlabBytes + row * kSlabRowBytes + ((chunk ^ row) & 7) * 16;
  }

  // Of channels 16k.. in row 0, before the swizzle, which wgmma applies itself.
  ORTOPS_DEVICE static constexpr int step_offset(int k) { return k / 4 * kSlabBytes + k % 4 * 32; }

  ORTOPS_DEVICE uint8_t* at(int row, int chunk) { return bytes + offset(row, chunk); }
  ORTOPS_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }
};

// Swizzles go by address bits, so tiles need an alignment that dynamic shared memory lacks.
template <class Storage>
ORTOPS_DEVICE Storage& shared_storage() {
  alignas(16) extern __shared__ uint8_t unaligned_shared[];
  const uint32_t gap = -ptx::shared_address(unaligned_shared) % alignof(Storage);
  return *reinterpret_cast<Storage*>(unaligned_shared + gap);
}

template <class Storage>
constexpr int kSharedBytes = sizeof(Storage) + alignof(Storage) - 16;

// A negative scale would turn a maximum of dot products into a minimum of scores; Q takes its sign.
ORTOPS_DEVICE Chunk with_sign_of_scale(const Job& p, Chunk query) {
#pragma unroll
  for (uint32_t& pair : query.pairs) pair ^= p.scale < 0.f ? 0x80008000 : 0;
  return query;
}

// One warp normalizes and rotates kCount rows of Q, from `first_row` of the tile on. kLanes lanes
// take the chunks from `first_chunk` on.
template <class T, int kCount, int kLanes, int kRows, int kWidth>
ORTOPS_DEVICE void stage_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                 int first_chunk, Tile<kRows, kWidth>& target) {
  constexpr int kAtOnce = 32 / kLanes, kInFlight = lesser(kCount / kAtOnce, 4);
  const int chunk = first_chunk + lane_index() % kLanes;
  const HeadTransform<T> transform(p, p.query_norm, chunk * 8, kLanes);
#pragma unroll 1
  for (int done = 0; done < kCount; done += kAtOnce * kInFlight) {
    const auto row_of = [&](int i) {
      return first_row + done + i * kAtOnce + lane_index() / kLanes;
    };
    typename HeadTransform<T>::Input inputs[kInFlight];
    typename HeadTransform<T>::Angles angles[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool valid = row_of(i) < tile.rows;
      const RowPlace place = place_of(p, kv_head, tile.first_row + row_of(i));
      const int64_t at = p.query.index(tile.sequence.first_token + place.query, place.head);
      inputs[i] = transform.fetch(p.query.data, at, valid);
      angles[i] = transform.fetch_angles(tile.sequence, place.query, valid);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Chunk query = with_sign_of_scale(p, transform.apply(inputs[i], angles[i]));
      if (chunk * 8 < kWidth) store_chunk(target.at(row_of(i), chunk), query);
    }
  }
}

// One warp writes the 16 rows from `first_row` on. They pass through `scratch`, which turns the
// accumulator's pairs into whole rows.
template <class T, int kBlocks, int kRows, int kWidth>
ORTOPS_DEVICE void store_rows(const Job& p, const RowTile& tile, int kv_head, int first_row,
                              const float (&output)[kBlocks][4], const float (&factors)[2],
                              Tile<kRows, kWidth>& scratch) {
  const int lane = lane_index();
#pragma unroll
  for (int e = 0; e < kBlocks * 2; ++e) {
    const int n = e / 2, i = e % 2;
    reinterpret_cast<uint32_t*>(scratch.at(first_row + lane / 4 + 8 * i, n))[lane % 4] =
        pack<T>(output[n][2 * i] * factors[i], output[n][2 * i + 1] * factors[i]);
  }
  __syncwarp();
#pragma unroll 2
  for (int done = 0; done < 16; done += 4) {
    const int row = first_row + done + lane / 8;
    const RowPlace place = place_of(p, kv_head, tile.first_row + row);
    const int64_t token = tile.sequence.first_token + place.query;
    T* target = static_cast<T*>(p.output) + (token * p.heads + place.head) * p.value_size;
    const auto chunk_of = [&](int slab) { return slab * 8 + lane % 8; };
    const auto is_real = [&](int slab) {
      return row < tile.rows && chunk_of(slab) * 8 < p.value_size;
    };
    Chunk chunks[kBlocks / 8];
#pragma unroll
    for (int s = 0; s < kBlocks / 8; ++s)
      chunks[s] = *reinterpret_cast<Chunk*>(scratch.at(row, chunk_of(s)));
    if (p.gate.data) {
#pragma unroll
      for (int s = 0; s < kBlocks / 8; ++s) {
        const int64_t at = p.gate.index(token, place.head) + chunk_of(s) * 8;
        const Chunk gate = load_chunk(p.gate.data, at, is_real(s));
        chunks[s] = make_chunk<T>(
            [&](int i) { return channel_of<T>(chunks[s], i) * sigmoid(channel_of<T>(gate, i)); });
      }
    }
#pragma unroll
    for (int s = 0; s < kBlocks / 8; ++s) {
      if (is_real(s)) store_chunk(target + chunk_of(s) * 8, chunks[s]);
    }
  }
  __syncwarp();
}

}  // namespace ortops::cuda
