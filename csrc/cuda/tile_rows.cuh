// How a warp brings its rows of Q into a tile, and its rows of the output back to memory.
#pragma once

#include "cuda/heads.cuh"
#include "cuda/result.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {

struct Always {
  ORTOPS_DEVICE bool operator()() const { return true; }
};

// Normalizes and rotates kCount rows of Q, from `first_row` of the tile on. kLanes lanes take the
// parts from `first_part` on, and have registers for the angles of kMostTokens tokens. Rows past
// the tile's end repeat its last ones, so that no load needs a condition of its own.
// Until `has_angles()`, the previous kernel may still be gathering them; the norm then goes first.
// The latent kernel wants only the channels that turn, and has no gathered angles.
template <class T, int kCount, int kLanes, int kMostTokens = 4, bool kLatent = false, int kRows,
          int kWidth, class Test = Always>
ORTOPS_DEVICE void stage_queries(const Job& p, const RowTile& tile, int kv_head, int first_row,
                                 Tile<kRows, kWidth>& target, int first_part = 0,
                                 Test has_angles = {}) {
  constexpr int kAtOnce = 32 / kLanes;
  const auto stage = [&](auto rows_in_flight, auto tokens) {
    constexpr int kInFlight = rows_in_flight.value, kEach = kInFlight / tokens.value;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce * kInFlight) {
      const int lane = ptx::keep(lane_index()) % 32;
      const int row = first_row + done + lane / kLanes * kInFlight;
      const HeadTransform<T> transform(p, p.query_norm, first_part + lane % kLanes, kLanes);
      const Sequence& s = tile.sequence;
      const bool is_early = !has_angles();
      HeadPart queries[kInFlight], angles[tokens.value] = {};
      int table_rows[tokens.value];
#pragma unroll
      for (int t = 0; t < tokens.value; ++t) {
        const auto [query, head] =
            place_of(p, kv_head, tile.first_row + lesser(row + t, tile.rows - kEach));
        const T* source =
            static_cast<const T*>(p.query.data) + p.query.index(s.first_token + query, head);
#pragma unroll
        for (int i = 0; i < kEach; ++i, source += p.query.head_stride)
          queries[t * kEach + i] = transform.fetch(source, 0, p.head_size);
        table_rows[t] = (p.angles_by_token ? s.first_token : s.origin + s.past) + query;
        if constexpr (kLatent) {
          angles[t] = transform.angles(TableRows(p, s, query, true));
        } else if (!is_early) {
          angles[t] = transform.angles(table_rows[t]);
        }
      }
      transform.normalize(queries);
      if (is_early) {
        while (!has_angles()) continue;
#pragma unroll
        for (int t = 0; t < tokens.value; ++t) angles[t] = transform.angles(table_rows[t]);
      }
      transform.rotate(queries, angles);
#pragma unroll
      for (int e = 0; e < 2 * kInFlight; ++e) {
        const int i = e / 2, channel = transform.channel(e % 2);
        if (kLatent ? transform.turns() : kLanes * kPartWidth == kWidth || channel < kWidth)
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
template <class T, int kValueWidth, bool kGateByTile = false>
class RowWriter {
 public:
  // Each lane finds one row, and the others ask it. Rows past the tile's end repeat its last one.
  ORTOPS_DEVICE RowWriter(const Job& p, const RowTile& tile, int kv_head, int first_row)
      : p_(p), first_row_(first_row), rows_(tile.rows) {
    const int found_row = lesser<int>(first_row + lane() % 16, rows_ - 1);
    const RowPlace place = place_of(p, kv_head, tile.first_row + found_row);
    token_ = tile.sequence.first_token + place.query;
    head_ = place.head;
  }

  // Both halves come before `store`, and need no rows yet.
  ORTOPS_DEVICE void load_gate(int half) {
    if (!p_.gate.data) return;
    // Padding repeats the last chunk, so that no load needs a condition.
    const unsigned last = (p_.value_size >> 3) - 1;
    each_row(p_.gate, [&](int i, const Chunk* source) {
      if (i / 2 != half) return;
      each_slab([&](int slab) {
        gate_[slab][i] = load_chunk(source + lesser(chunk(slab), last), 0, true);
      });
    });
  }

  // With kGateByTile, in place of `load_gate`: copy, wait for the copies, squash, and then take.
  // Another warp may do the last step.
  template <int kRows, int kWidth>
  ORTOPS_DEVICE void copy_gate(Tile<kRows, kWidth>& target) const {
    each_row(p_.gate, [&](int i, const Chunk* source) {
      each_slab([&](int slab) {
        ptx::copy_async(target.address() + own_offset<kRows, kWidth>(slab, i),
                        chunk_in(source, slab), has_chunk(slab));
      });
    });
    ptx::commit_copies();
  }

  // Rolled, since a short prompt would wait for more code to be fetched.
  template <int kRows, int kWidth>
  ORTOPS_DEVICE static void squash_gate(Tile<kRows, kWidth>& tile, int first_row, int rows) {
    __syncwarp();
#pragma unroll 1
    for (int row = first_row + lane() / 8; row < first_row + rows; row += 4) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        Chunk& own = reinterpret_cast<Chunk*>(tile.bytes + slab * tile.kSlabBytes +
                                              row * kSlabRowBytes)[lane() % 8];
        store_chunk(&own, sigmoids(own));
      }
    }
    __syncwarp();
  }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE void take_gate(Tile<kRows, kWidth>& source) {
    each([&](int slab, int i) { gate_[slab][i] = own_chunk(source, slab, i); });
  }

  // Without a tile, a row's sigmoids are found while the row before is on its way out.
  template <int kRows, int kWidth>
  ORTOPS_DEVICE void store(Tile<kRows, kWidth>& source) const {
    __syncwarp();
    Chunk chunks[kSlabs][kOwnRows];
    each([&](int slab, int i) { chunks[slab][i] = own_chunk(source, slab, i); });
    if (kGateByTile && p_.gate.data)
      each([&](int slab, int i) { multiply(chunks[slab][i], gate_[slab][i]); });
    const Tokens output{p_.output, int64_t{p_.heads} * p_.value_size, p_.value_size};
    each_row(output, [&](int i, Chunk* target) {
      if (!kGateByTile && p_.gate.data)
        each_slab([&](int slab) { multiply(chunks[slab][i], sigmoids(gate_[slab][i])); });
      each_slab([&](int slab) {
        if ((first_row_ + own_row(i) < rows_) & has_chunk(slab))
          store_chunk(chunk_in(target, slab), chunks[slab][i]);
      });
    });
    __syncwarp();
  }

 private:
  static constexpr int kSlabs = kValueWidth / kSlabWidth;
  static constexpr int kOwnRows = 4;

  // By tanh, which is one slow instruction where an exponential and a division are two.
  ORTOPS_DEVICE static Chunk sigmoids(Chunk chunk) {
#pragma unroll
    for (uint32_t& pair : chunk.pairs) {
      const float2 halves = unpack<T>(pair_times<T>(pair, pack<T>(0.5f, 0.5f)));
      pair = pack<T>(ptx::tanh(halves.x) * 0.5f + 0.5f, ptx::tanh(halves.y) * 0.5f + 0.5f);
    }
    return chunk;
  }

  ORTOPS_DEVICE static void multiply(Chunk& chunk, const Chunk& factors) {
#pragma unroll
    for (int k = 0; k < 4; ++k) chunk.pairs[k] = pair_times<T>(chunk.pairs[k], factors.pairs[k]);
  }

  template <class Visit>
  ORTOPS_DEVICE static void each_slab(Visit visit) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) visit(slab);
  }

  template <class Visit>
  ORTOPS_DEVICE static void each(Visit visit) {
#pragma unroll
    for (int e = 0; e < kSlabs * kOwnRows; ++e) visit(e % kSlabs, e / kSlabs);
  }

  // Calls visit(i, the row's first chunk in `array`). The casts keep the accesses global ones.
  template <class Visit>
  ORTOPS_DEVICE void each_row(const Tokens& array, Visit visit) const {
    const size_t found =
        __cvta_generic_to_global(static_cast<T*>(array.data) + array.index(token_, head_));
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      visit(i, static_cast<Chunk*>(
                   __cvta_global_to_generic(__shfl_sync(kAllLanes, found, own_row(i)))));
  }

  ORTOPS_DEVICE static unsigned lane() { return lane_index(); }
  ORTOPS_DEVICE static int own_row(int i) { return i * 4 + lane() / 8; }
  ORTOPS_DEVICE static unsigned chunk(int slab) { return slab * 8 + lane() % 8; }
  ORTOPS_DEVICE bool has_chunk(int slab) const { return chunk(slab) * 8 < p_.value_size; }

  // Added to the pointer and not to the index, the slab is a constant of the instruction.
  template <class Pointer>
  ORTOPS_DEVICE static Pointer chunk_in(Pointer row, int slab) {
    return row + chunk(0) + slab * 8;
  }

  // The swizzle repeats after eight rows, so `first_row_` has no part in it.
  template <int kRows, int kWidth>
  ORTOPS_DEVICE int own_offset(int slab, int i) const {
    return first_row_ * kSlabRowBytes + Tile<kRows, kWidth>::offset(own_row(i), chunk(slab));
  }

  template <int kRows, int kWidth>
  ORTOPS_DEVICE Chunk& own_chunk(Tile<kRows, kWidth>& tile, int slab, int i) const {
    return *reinterpret_cast<Chunk*>(tile.bytes + own_offset<kRows, kWidth>(slab, i));
  }

  const Job& p_;
  int first_row_, rows_, token_, head_;
  Chunk gate_[kSlabs][kOwnRows] = {};
};

}  // namespace ortops::cuda
