// How a warp takes its rows of the output from accumulators to a tile, and from there through the
// gate to memory.
#pragma once

#include "cuda/result.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

// An accumulator has 16 rows.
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

// Where the 32 rows from `first_row` on lie in an array of 16-bit heads. Each lane finds one, and
// the others ask it. Rows past the tile's end repeat its last one.
class RowPlaces {
 public:
  RowPlaces() = default;

  ORTOPS_DEVICE RowPlaces(const Job& p, const Tokens& array, const RowTile& tile, int kv_head,
                          int first_row) {
    const int row = lesser(first_row + lane_index(), tile.rows - 1);
    const auto [query, head] = place_of(p, kv_head, tile.first_row + row);
    found_ = __cvta_generic_to_global(static_cast<Half*>(array.data) +
                                      array.index(tile.sequence.first_token + query, head));
  }

  ORTOPS_DEVICE Chunk* operator[](int row) const {
    return chunks_at(__shfl_sync(kAllLanes, found_, row));
  }

  template <int kSlabs>
  ORTOPS_DEVICE void prefetch() const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) ptx::prefetch_line(chunks_at(found_) + slab * 8);
  }

 private:
  // The casts keep the accesses global ones.
  ORTOPS_DEVICE static Chunk* chunks_at(size_t address) {
    return static_cast<Chunk*>(__cvta_global_to_generic(address));
  }

  size_t found_ = 0;
};

// A lane's chunks of one row. Eight lanes take a slab of it, so a lane has every fourth row.
template <class T, int kValueWidth>
struct RowShare {
  static constexpr int kSlabs = kValueWidth / kSlabWidth;

  Chunk chunks[kSlabs];

  // The lane's i-th row.
  ORTOPS_DEVICE static int row(int i) { return i * 4 + unsigned(lane_index()) / 8; }
  ORTOPS_DEVICE static unsigned chunk(int slab) { return slab * 8 + unsigned(lane_index()) % 8; }
  ORTOPS_DEVICE static bool has(const Job& p, int slab) { return chunk(slab) * 8 < p.value_size; }

  // Added to the pointer and not to the index, the slab is a constant of the instruction.
  ORTOPS_DEVICE static Chunk* in(Chunk* row, int slab) { return row + chunk(0) + slab * 8; }

  // `first_row` is a multiple of eight, and so has no part in the swizzle.
  template <class Rows>
  ORTOPS_DEVICE static int offset(int first_row, int i, int slab) {
    return first_row * kSlabRowBytes + Rows::offset(row(i), chunk(slab));
  }

  template <class Visit>
  ORTOPS_DEVICE static void each_slab(Visit visit) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) visit(slab);
  }

  template <class Rows>
  ORTOPS_DEVICE static RowShare read(const Rows& tile, int first_row, int i) {
    RowShare share;
    each_slab([&](int slab) {
      share.chunks[slab] =
          *reinterpret_cast<const Chunk*>(tile.bytes + offset<Rows>(first_row, i, slab));
    });
    return share;
  }

  ORTOPS_DEVICE void write(const Job& p, Chunk* row, bool is_real) const {
    each_slab([&](int slab) {
      if (is_real & has(p, slab)) store_chunk(in(row, slab), chunks[slab]);
    });
  }

  // By tanh, which is one slow instruction where an exponential and a division are two.
  ORTOPS_DEVICE RowShare sigmoids() const {
    RowShare share = *this;
    each_slab([&](int slab) {
#pragma unroll
      for (uint32_t& pair : share.chunks[slab].pairs) {
        const float2 halves = unpack<T>(pair_times<T>(pair, pack<T>(0.5f, 0.5f)));
        pair = pack<T>(ptx::tanh(halves.x) * 0.5f + 0.5f, ptx::tanh(halves.y) * 0.5f + 0.5f);
      }
    });
    return share;
  }

  ORTOPS_DEVICE void operator*=(const RowShare& factors) {
#pragma unroll
    for (int e = 0; e < kSlabs * 4; ++e) {
      uint32_t& pair = chunks[e / 4].pairs[e % 4];
      pair = pair_times<T>(pair, factors.chunks[e / 4].pairs[e % 4]);
    }
  }
};

ORTOPS_DEVICE Tokens output_of(const Job& p) {
  return {p.output, int64_t{p.heads} * p.value_size, p.value_size};
}

// Writes the 16 rows from `first_row` on, with the gate in registers.
template <class T, int kValueWidth>
class RowWriter {
 public:
  static constexpr int kOwnRows = 4;

  ORTOPS_DEVICE RowWriter(const Job& p, const RowTile& tile, int kv_head, int first_row)
      : p_(p),
        tile_(tile),
        kv_head_(kv_head),
        first_row_(first_row),
        gates_(p, p.gate, tile, kv_head, first_row) {}

  // The lane's rows [from, to). All come before `store`, and need no output yet.
  ORTOPS_DEVICE void load_gate(int from = 0, int to = kOwnRows) {
    if (!p_.gate.data) return;
    // Padding repeats the last chunk, so that no load needs a condition.
    const unsigned last = (p_.value_size >> 3) - 1;
#pragma unroll
    for (int i = from; i < to; ++i) {
      const Chunk* row = gates_[Share::row(i)];
      Share::each_slab([&](int slab) {
        gate_[i].chunks[slab] = load_chunk(row + lesser(Share::chunk(slab), last), 0, true);
      });
    }
  }

  // A row's sigmoids are found while the row before is on its way out.
  template <class Rows>
  ORTOPS_DEVICE void store(const Rows& source) const {
    const RowPlaces outputs(p_, output_of(p_), tile_, kv_head_, first_row_);
    const int rows = tile_.rows - first_row_;
    __syncwarp();
    Share shares[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) shares[i] = Share::read(source, first_row_, i);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Chunk* target = outputs[Share::row(i)];
      if (p_.gate.data) shares[i] *= gate_[i].sigmoids();
      shares[i].write(p_, target, Share::row(i) < rows);
    }
    __syncwarp();
  }

 private:
  using Share = RowShare<T, kValueWidth>;

  const Job& p_;
  const RowTile& tile_;
  int kv_head_, first_row_;
  RowPlaces gates_;
  Share gate_[kOwnRows] = {};
};

// Writes kCount rows, with the gate in a tile: `copy_gate`, `squash_gate` and then `store`, which
// another warp may do. A lane squashes only what it copied. The loops are rolled, since a short
// prompt would wait for more code to be fetched.
template <class T, int kCount, int kRows, int kWidth>
struct TileWriter {
  using Rows = Tile<kRows, kWidth>;
  using Share = RowShare<T, kWidth>;
  static constexpr int kStep = 8, kOwnRows = kStep / 4;

  const Job& p;
  Rows& gate;
  int first_row;

  ORTOPS_DEVICE void copy_gate(const RowPlaces& from) const {
#pragma unroll 1
    for (int done = 0; done < kCount; done += kStep) copy_step(from, done);
    ptx::commit_copies();
  }

  ORTOPS_DEVICE void squash_gate() const {
    ptx::wait_for_copies<0>();
#pragma unroll 1
    for (int row = first_row + Share::row(0); row < first_row + kCount; row += 4) {
      Share share;
      const auto at = [&](int slab) {
        return reinterpret_cast<Chunk*>(gate.at(row, Share::chunk(slab)));
      };
      Share::each_slab([&](int slab) { share.chunks[slab] = *at(slab); });
      share = share.sigmoids();
      Share::each_slab([&](int slab) { store_chunk(at(slab), share.chunks[slab]); });
    }
  }

  // Given `next_gate`, it does that one's `copy_gate` as this one's rows are used up.
  ORTOPS_DEVICE void store(const Rows& source, const RowTile& tile, int kv_head,
                           const RowPlaces* next_gate = nullptr) const {
    const RowPlaces outputs(p, output_of(p), tile, kv_head, first_row);
    const int rows = tile.rows - first_row;
    __syncwarp();
#pragma unroll 1
    for (int done = 0; done < kCount; done += kStep) {
      Share shares[kOwnRows];
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) shares[i] = Share::read(source, first_row + done, i);
      if (p.gate.data) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) shares[i] *= Share::read(gate, first_row + done, i);
        if (next_gate) copy_step(*next_gate, done);
      }
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const int row = done + Share::row(i);
        shares[i].write(p, outputs[row], row < rows);
      }
    }
    if (next_gate) ptx::commit_copies();
    __syncwarp();
  }

  ORTOPS_DEVICE void copy_step(const RowPlaces& from, int done) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      Chunk* row = from[done + Share::row(i)];
      Share::each_slab([&](int slab) {
        ptx::copy_async(gate.address() + Share::template offset<Rows>(first_row + done, i, slab),
                        Share::in(row, slab), Share::has(p, slab));
      });
    }
  }
};

}  // namespace ortops::cuda
