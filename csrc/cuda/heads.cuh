// Norm and rotary with 16-byte accesses. A lane holds two chunks of a head, chosen so that
// they turn with each other and no value crosses lanes.
#pragma once

#include "cuda/chunk.cuh"

namespace ortops::cuda {

constexpr int kPartWidth = 16;

// A lane's part of a head; for angles, the cosines and sines of its eight pairs.
struct HeadPart {
  Chunk chunks[2];
};

// A token's row of the rotary tables on each axis, or -1.
struct TableRows {
  int of[kMostAxes] = {-1, -1, -1};

  ORTOPS_DEVICE explicit TableRows(int row) { of[0] = row; }

  // The ids are used up inside the branch. Otherwise the wait for them, which is also a wait for
  // other loads, would stand in the path without ids too.
  ORTOPS_DEVICE TableRows(const Problem& p, const Sequence& s, int query, bool valid) {
    if (!p.rotary.position_ids) {
      if (valid) of[0] = rotary_row(p, s, query, 0);
      return;
    }
#pragma unroll
    for (int axis = 0; axis < kMostAxes; ++axis) {
      const int row = position_id(p, valid ? s.first_token + query : 0, axis);
      of[axis] = valid & (unsigned(row) < p.rotary.rows) ? row : -1;
    }
  }

  // An index that varies would move the array out of registers.
  ORTOPS_DEVICE int on(int axis) const { return axis == 0 ? of[0] : axis == 1 ? of[1] : of[2]; }
};

// `lanes` neighbouring lanes hold a head, and the whole warp calls each method. Those take arrays,
// so that many loads are in flight and each feature costs one branch.
template <class T>
class HeadTransform {
 public:
  // The first parts of a head are those that turn; the rest take the other channels in order.
  ORTOPS_DEVICE HeadTransform(const Problem& p, const Norm& norm, int part, int lanes)
      : p_(p), norm_(norm), column_(part * 8), lanes_(lanes) {
    const Rotary& rotary = p.rotary;
    const int pairs = rotary.cos ? rotary.pairs : 0;
    turns_ = column_ < pairs;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int in_order = 2 * column_ + 8 * c, other = in_order - 2 * pairs;
      const int turning = rotary.offset + (rotary.interleaved ? in_order : column_ + c * pairs);
      channels_[c] = turns_ ? turning : other < rotary.offset ? other : in_order;
    }
    weight_ = fetch(norm.weight, 0, norm.weight ? p.head_size : 0);
  }

  ORTOPS_DEVICE int channel(int c) const { return channels_[c]; }
  ORTOPS_DEVICE int lanes() const { return lanes_; }
  ORTOPS_DEVICE bool turns() const { return turns_; }

  // Channels from `width` on are zeros.
  ORTOPS_DEVICE HeadPart fetch(const void* array, int64_t head, int width) const {
    const T* first = static_cast<const T*>(array) + head;
    return {{load_chunk(first, channels_[0], channels_[0] < width),
             load_chunk(first, channels_[1], channels_[1] < width)}};
  }

  // The heads are of one token, or each of its own. table_row(i, axis) is that of token i, or
  // negative for none. Without kMayNeedIds there is one axis.
  template <int kTokens, bool kMayNeedIds, int kCount, class TableRow>
  ORTOPS_DEVICE void apply(HeadPart (&heads)[kCount], TableRow table_row) const {
    HeadPart angles[kTokens];
    fetch_angles<kMayNeedIds>(angles, table_row);
    normalize(heads);
    if (!turns_) return;
    if (p_.rotary.interleaved) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rotate<true>(heads[i], angles[i % kTokens]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rotate<false>(heads[i], angles[i % kTokens]);
    }
  }

  ORTOPS_DEVICE void apply(HeadPart (&head)[1], const TableRows& rows) const {
    apply<1, true>(head, [&](int, int axis) { return rows.on(axis); });
  }

  ORTOPS_DEVICE HeadPart angles(const TableRows& rows) const {
    HeadPart angles[1];
    fetch_angles<true>(angles, [&](int, int axis) { return rows.on(axis); });
    return angles[0];
  }

 private:
  ORTOPS_DEVICE static float at(const HeadPart& part, int i) {
    return channel_of<T>(part.chunks[i / 8], i % 8);
  }

  template <class Value>
  ORTOPS_DEVICE static HeadPart make_part(Value value) {
    return {{make_chunk<T>(value), make_chunk<T>([&](int i) { return value(8 + i); })}};
  }

  ORTOPS_DEVICE HeadPart fetch_row(int row) const {
    const int64_t index = int64_t{row} * p_.rotary.pairs + column_;
    return {{load_chunk(p_.rotary.cos, index, turns_ && row >= 0),
             load_chunk(p_.rotary.sin, index, turns_ && row >= 0)}};
  }

  // With M-RoPE, the columns that follow height and width come from other rows of the tables.
  template <bool kMayNeedIds, int kTokens, class TableRow>
  ORTOPS_DEVICE void fetch_angles(HeadPart (&angles)[kTokens], TableRow table_row) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) angles[i] = fetch_row(table_row(i, 0));
    if (!kMayNeedIds || p_.rotary.axes == 1) return;
    constexpr int kAtOnce = kTokens == 1 ? 2 : 1;  // axes that there are registers for
#pragma unroll 1
    for (int first = 1; first < kMostAxes; first += kAtOnce) {
      uint32_t columns = 0;
      HeadPart others[kAtOnce][kTokens];
#pragma unroll
      for (int a = 0; a < kAtOnce; ++a)
        columns |= p_.rotary.columns_of(first + a, column_) << 8 * a;
#pragma unroll
      for (int e = 0; e < kAtOnce * kTokens; ++e)
        others[e / kTokens][e % kTokens] = fetch_row(table_row(e % kTokens, first + e / kTokens));
#pragma unroll
      for (int e = 0; e < kAtOnce * kTokens * 8; ++e) {
        const int a = e / 8 / kTokens, i = e / 8 % kTokens, c = e / 4 % 2, k = e % 4;
        const uint32_t taken = columns >> (8 * a + 2 * k);
        uint32_t& pair = angles[i].chunks[c].pairs[k];
        pair = __byte_perm(pair, others[a][i].chunks[c].pairs[k],
                           0x3210 + (taken & 1) * 0x44 + (taken & 2) * 0x2200);
      }
    }
  }

  // In T, with each product rounded, so that the result has the bits of an unfused model's.
  template <bool kInterleaved>
  ORTOPS_DEVICE static void rotate(HeadPart& x, const HeadPart& angles) {
    constexpr uint32_t kLowSign = 0x8000;
    const auto& [cos, sin] = angles.chunks;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kInterleaved) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int twice = half ? 0x3232 : 0x1010;
          uint32_t& pair = x.chunks[k / 2].pairs[k % 2 * 2 + half];
          const uint32_t partners = __byte_perm(pair, 0, 0x1032) ^ kLowSign;
          pair = pair_plus<T>(pair_times<T>(pair, __byte_perm(cos.pairs[k], 0, twice)),
                              pair_times<T>(partners, __byte_perm(sin.pairs[k], 0, twice)));
        }
      } else {
        const uint32_t a = x.chunks[0].pairs[k], b = x.chunks[1].pairs[k];
        x.chunks[0].pairs[k] =
            pair_minus<T>(pair_times<T>(a, cos.pairs[k]), pair_times<T>(b, sin.pairs[k]));
        x.chunks[1].pairs[k] =
            pair_plus<T>(pair_times<T>(b, cos.pairs[k]), pair_times<T>(a, sin.pairs[k]));
      }
    }
  }

  template <int kCount>
  ORTOPS_DEVICE void normalize(HeadPart (&heads)[kCount]) const {
    if (!norm_.weight) return;
#pragma unroll
    for (HeadPart& x : heads) {
      float squares = 0.f;
#pragma unroll
      for (int i = 0; i < kPartWidth; ++i) squares += at(x, i) * at(x, i);
      const float inverse =
          rsqrtf(__fdividef(lane_sum(squares, 1, lanes_), p_.head_size) + norm_.epsilon);
      x = make_part([&](int i) { return at(x, i) * inverse * (at(weight_, i) + norm_.shift); });
    }
  }

  const Problem& p_;
  const Norm& norm_;
  int column_, lanes_, channels_[2];
  bool turns_;
  HeadPart weight_;
};

}  // namespace ortops::cuda
