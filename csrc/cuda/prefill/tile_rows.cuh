// How a warp moves rows between a tile and an array of heads.
#pragma once

#include "cuda/common/rows.cuh"
#include "cuda/common/smem_tile.cuh"

namespace ortops::cuda {

// What a hook does by default.
struct Nothing {
  template <class... Arguments>
  ORTOPS_DEVICE void operator()(const Arguments&...) const {}
};

// Where the 32 rows from `first_row` on lie in an array of 16-bit heads. Each lane finds one, and
// the others ask it. Rows past the tile's end repeat its last one.
class RowPlaces {
 public:
  ORTOPS_DEVICE RowPlaces(const Params& p, const Tokens& array, const RowTile& tile, int kv_head,
                          int first_row) {
    const int row = lesser(first_row + lane_index(), tile.rows - 1);
    const auto [query, head] = place_of(p, kv_head, tile.first_row + row);
    found_ = __cvta_generic_to_global(static_cast<Half*>(array.data) +
                                      array.index(tile.sequence.first_token + query, head));
  }

  // The casts keep the accesses global ones.
  ORTOPS_DEVICE Chunk* operator[](int row) const {
    return static_cast<Chunk*>(__cvta_global_to_generic(__shfl_sync(kAllLanes, found_, row)));
  }

 private:
  size_t found_;
};

// A lane's chunks of one row. Eight lanes take a slab of it, so a lane has every fourth row.
template <int kHeadDim>
struct RowShare {
  static constexpr int kSlabs = kHeadDim / kSlabWidth;

  Chunk chunks[kSlabs];

  // The lane's i-th row.
  ORTOPS_DEVICE static int row(int i) { return i * 4 + unsigned(lane_index()) / 8; }
  ORTOPS_DEVICE static unsigned chunk(int slab) { return slab * 8 + unsigned(lane_index()) % 8; }
  ORTOPS_DEVICE static bool has(int width, int slab) { return chunk(slab) * 8 < width; }

  template <class Visit>
  ORTOPS_DEVICE static void each_slab(Visit visit) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) visit(slab);
  }

  // `first_row` is a multiple of eight, and so has no part in the swizzle.
  template <class Rows>
  ORTOPS_DEVICE static RowShare read(const Rows& tile, int first_row, int i) {
    RowShare share;
    each_slab([&](int slab) {
      const int offset = first_row * kSlabRowBytes + Rows::offset(row(i), chunk(slab));
      share.chunks[slab] = *reinterpret_cast<const Chunk*>(tile.bytes + offset);
    });
    return share;
  }

  template <class T>
  ORTOPS_DEVICE void multiply(const RowShare& factors) {
#pragma unroll
    for (int e = 0; e < kSlabs * 4; ++e) {
      uint32_t& pair = chunks[e / 4].pairs[e % 4];
      pair = pair_times<T>(pair, factors.chunks[e / 4].pairs[e % 4]);
    }
  }

  // Added to the pointer and not to the index, the slab is a constant of the instruction.
  ORTOPS_DEVICE void write(Chunk* row, int width, bool is_real) const {
    each_slab([&](int slab) {
      if (is_real & has(width, slab)) store_chunk(row + chunk(0) + slab * 8, chunks[slab]);
    });
  }
};

// Starts the copy of kCount rows, from `first_row` on, and leaves the commit to the caller.
// Channels from `width` on arrive as zeros. The loop is rolled, since a short prompt would wait for
// more code to be fetched.
template <int kCount, int kRows, int kHeadDim>
ORTOPS_DEVICE void copy_rows(const RowPlaces& source, int width, int first_row,
                             Tile<kRows, kHeadDim>& target) {
  // The lanes are laid out as in `RowShare`. Its values, if shared, would stay in registers from
  // here to the output, and wide heads would spill.
  const unsigned lane = ptx::keep(lane_index()) % 32, chunk = lane % 8;
  __syncwarp();
#pragma unroll 1
  for (int done = 0; done < kCount; done += 8) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = i * 4 + lane / 8;
      const Chunk* from = source[done + row] + chunk;
      const uint32_t to =
          target.address() + (first_row + done) * kSlabRowBytes + target.offset(row, chunk);
#pragma unroll
      for (int slab = 0; slab < target.kSlabs; ++slab)
        ptx::copy_async(to + slab * target.kSlabBytes, from + slab * 8,
                        (slab * 8 + chunk) * 8 < width);
    }
  }
}

}  // namespace ortops::cuda
