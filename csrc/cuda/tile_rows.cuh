// How a warp brings its rows of Q into a tile, and its rows of the output back to memory.
#pragma once

#include "cuda/heads.cuh"
#include "cuda/result.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

// A prompt's queries have neighbouring rows of the rotary tables, from this one on.
ORTOPS_DEVICE int first_rotary_row(const Job& p, const Sequence& s) {
  return p.angles_by_token ? s.first_token : s.origin + s.past;
}

// Normalizes and rotates kCount rows of Q, from `first_row` of the tile on. kLanes lanes take the
// parts from `first_part` on, and have registers for the angles of kMostTokens tokens. Rows past
// the tile's end repeat its last ones, so that no load needs a condition of its own.
template <class T, int kCount, int kLanes, int kMostTokens = 4, bool kMayNeedIds = false,
          bool kTurningOnly = false, int kRows, int kWidth>
ORTOPS_DEVICE void stage_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                 Tile<kRows, kWidth>& target, int first_part = 0) {
  constexpr int kAtOnce = 32 / kLanes;
  const auto stage = [&](auto rows_in_flight, auto tokens) {
    constexpr int kInFlight = rows_in_flight.value, kEach = kInFlight / tokens.value;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * kInFlight) {
      const int lane = ptx::keep(lane_index()) % 32;
      const int row = first_row + done + lane / kLanes * kInFlight;
      const auto place = [&](int token) {
        return place_of(p, kv_head, tile.first_row + lesser(row + token, tile.rows - kEach));
      };
      const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);
      HeadPart queries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [query, head] = place(i / kEach);
        const int64_t index = p.query.index(tile.sequence.first_token + query, head + i % kEach);
        queries[i] = transform.fetch(p.query.data, index, p.head_size);
      }
      transform.template apply<tokens.value, kMayNeedIds>(queries, [&](int token, int axis) {
        return kMayNeedIds ? rotary_row(p, tile.sequence, place(token).query, axis)
                           : first_rotary_row(p, tile.sequence) + place(token).query;
      });
#pragma unroll
      for (int e = 0; e < 2 * kInFlight; ++e) {
        const int i = e / 2, channel = transform.channel(e % 2);
        if (kTurningOnly ? transform.turns() : kLanes * kPartWidth == kWidth || channel < kWidth)
          store_chunk(target.at(row + i, channel >> 3), queries[i].chunks[e % 2]);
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
  ORTOPS_DEVICE RowWriter(const Job& p, const RowTile& tile, int kv_head, int first_row)
      : p_(p), tile_(tile), kv_head_(kv_head), first_row_(first_row) {}

  // Comes before `store`, and needs no rows yet.
  ORTOPS_DEVICE void load_gate() {
    if (!p_.gate.data) return;
    const Rows sources = rows_in(p_.gate);
    // Padding repeats the last chunk, so that no load needs a condition.
    each([&](int slab, int i) {
      gate_[slab][i] = load_chunk(sources.first[i], lesser(channel(slab), p_.value_size - 8), true);
    });
    each([&](int slab, int i) { gate_[slab][i] = sigmoids(gate_[slab][i]); });
  }

  // Through these, one warp can do `load_gate` for another.
  template <int kRows, int kWidth>
  ORTOPS_DEVICE void put_gate(Tile<kRows, kWidth>& target) const {
    each([&](int slab, int i) { own_chunk(target, slab, i) = gate_[slab][i]; });
  }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE void take_gate(Tile<kRows, kWidth>& source) {
    each([&](int slab, int i) { gate_[slab][i] = own_chunk(source, slab, i); });
  }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE void store(Tile<kRows, kWidth>& source) const {
    __syncwarp();
    Chunk chunks[kSlabs][kOwnRows];
    each([&](int slab, int i) { chunks[slab][i] = own_chunk(source, slab, i); });
    if (p_.gate.data) {
      each([&](int slab, int i) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          uint32_t& pair = chunks[slab][i].pairs[k];
          pair = pair_times<T>(pair, gate_[slab][i].pairs[k]);
        }
      });
    }
    const Rows targets = rows_in({p_.output, int64_t{p_.heads} * p_.value_size, p_.value_size});
    const int rows = tile_.rows;
    each([&](int slab, int i) {
      if ((row(i) < rows) & (channel(slab) < p_.value_size))
        store_chunk(targets.first[i] + channel(slab), chunks[slab][i]);
    });
    __syncwarp();
  }

 private:
  static constexpr int kSlabs = kValueWidth / kSlabWidth;
  static constexpr int kOwnRows = 4;

  struct Rows {
    T* first[kOwnRows];
  };

  // By tanh, which is one slow instruction where an exponential and a division are two.
  ORTOPS_DEVICE static Chunk sigmoids(Chunk chunk) {
#pragma unroll
    for (uint32_t& pair : chunk.pairs) {
      const float2 halves = unpack<T>(pair_times<T>(pair, pack<T>(0.5f, 0.5f)));
      pair = pack<T>(ptx::tanh(halves.x) * 0.5f + 0.5f, ptx::tanh(halves.y) * 0.5f + 0.5f);
    }
    return chunk;
  }

  template <class Visit>
  ORTOPS_DEVICE static void each(Visit visit) {
#pragma unroll
    for (int e = 0; e < kSlabs * kOwnRows; ++e) visit(e % kSlabs, e / kSlabs);
  }

  ORTOPS_DEVICE int row(int i) const { return first_row_ + i * 4 + lane_index() / 8; }
  ORTOPS_DEVICE static int channel(int slab) { return slab * kSlabWidth + lane_index() % 8 * 8; }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE Chunk& own_chunk(Tile<kRows, kWidth>& tile, int slab, int i) const {
    return *reinterpret_cast<Chunk*>(tile.at(row(i), slab * 8 + lane_index() % 8));
  }

  // Each lane finds one row, and the others ask it. Rows past the tile's end repeat its last one.
  ORTOPS_DEVICE Rows rows_in(const Tokens& array) const {
    const int own_row = lesser(first_row_ + lane_index() % 16, tile_.rows - 1);
    const RowPlace place = place_of(p_, kv_head_, tile_.first_row + own_row);
    const int64_t own_index = array.index(tile_.sequence.first_token + place.query, place.head);
    Rows rows;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      rows.first[i] =
          static_cast<T*>(array.data) + __shfl_sync(kAllLanes, own_index, row(i) - first_row_);
    }
    return rows;
  }

  const Job& p_;
  const RowTile& tile_;
  int kv_head_, first_row_;
  Chunk gate_[kSlabs][kOwnRows] = {};
};

}  // namespace ortops::cuda
