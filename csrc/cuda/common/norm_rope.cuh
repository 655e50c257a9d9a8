// Norm and rotary with 16-byte accesses. A lane holds two chunks of a head, chosen so that
// they turn with each other and no value crosses lanes.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/plan.h"

namespace ortops::cuda {

constexpr int kPartWidth = 16;

// The parts of a padded head. `decode` and `prepare` must agree on them, or a key's norm would be
// summed in two orders. A latent head is wider than any bucket.
ORTOPS_SHARED constexpr int parts_of(int width) {
  int parts = padded_head_dim(width) / kPartWidth;
  while (parts * kPartWidth < width) parts *= 2;
  return parts;
}

// A lane's part of a head; for angles, the cosines and sines of its eight pairs.
struct HeadPart {
  Chunk chunks[2];
};

// Where a part lies in memory. A chunk past the head's width is not real, and loads as zeros.
struct PartSource {
  const Half* chunks[2];
  bool is_real[2];

  ORTOPS_DEVICE HeadPart load() const {
    return {{load_chunk(chunks[0], 0, is_real[0]), load_chunk(chunks[1], 0, is_real[1])}};
  }

  ORTOPS_DEVICE void prefetch() const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if (is_real[c]) ptx::prefetch_line(chunks[c]);
    }
  }
};

// A token's row of the rotary tables on each axis, or -1.
struct TableRows {
  int of[kMostAxes] = {-1, -1, -1};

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
};

// The channels of one of a head's `parts`. The first parts are those that turn. The others take
// one chunk from each half of the rest, so that an access by neighbouring lanes leaves no gaps.
class HeadLayout {
 public:
  ORTOPS_DEVICE HeadLayout(const Rotary& rotary, int part, int parts)
      : column_(part * 8), parts_(parts) {
    const int pairs = rotary.cos ? rotary.pairs : 0;
    rotates_ = column_ < pairs;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int turning = rotary.interleaved ? 2 * column_ + 8 * c : column_ + c * pairs;
      const int rest = column_ - pairs + c * (parts * 8 - pairs);
      channels_[c] =
          rotates_ ? rotary.offset + turning : rest + (rest < rotary.offset ? 0 : 2 * pairs);
    }
  }

  ORTOPS_DEVICE int channel(int c) const { return channels_[c]; }
  ORTOPS_DEVICE int parts() const { return parts_; }
  ORTOPS_DEVICE bool turns() const { return rotates_; }

  ORTOPS_DEVICE PartSource locate(const void* array, int64_t head, int width) const {
    const Half* first = ptx::summed(static_cast<const Half*>(array) + head);
    return {{first + channels_[0], first + channels_[1]},
            {channels_[0] < width, channels_[1] < width}};
  }

 protected:
  int column_, parts_, channels_[2];
  bool rotates_;
};

// The whole warp calls each method.
template <class T>
class HeadTransform : public HeadLayout {
 public:
  ORTOPS_DEVICE HeadTransform(const Problem& p, const Norm& norm, const HeadLayout& layout)
      : HeadLayout(layout),
        p_(p),
        norm_(norm),
        weight_(locate(norm.weight, 0, norm.weight ? p.head_size : 0).load()) {}

  ORTOPS_DEVICE HeadTransform(const Problem& p, const Norm& norm, int part, int parts)
      : HeadTransform(p, norm, HeadLayout(p.rotary, part, parts)) {}

  // A negative row gives zeros.
  ORTOPS_DEVICE HeadPart cos_sin(int row) const {
    const int64_t index = int64_t{row} * p_.rotary.pairs + column_;
    return {{load_chunk(p_.rotary.cos, index, rotates_ && row >= 0),
             load_chunk(p_.rotary.sin, index, rotates_ && row >= 0)}};
  }

  // With M-RoPE, the columns that follow height and width come from other rows of the tables.
  ORTOPS_DEVICE HeadPart cos_sin(const TableRows& rows) const {
    HeadPart merged = cos_sin(rows.of[0]);
    if (p_.rotary.axes == 1) return merged;
    const HeadPart others[] = {cos_sin(rows.of[1]), cos_sin(rows.of[2])};
    const int first = ptx::keep(column_);  // hoisted, the masks would make decode spill
#pragma unroll
    for (int a = 0; a < 2; ++a) {
      // The copy lies so that a register's second column is 16 bits above its first.
      const uint32_t columns = p_.rotary.columns_of(a + 1, first) * 0x8001;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int c = e / 4, k = e % 4;
        const uint32_t taken = (columns >> 2 * k & 0x10001) * 0xffff;
        uint32_t& pair = merged.chunks[c].pairs[k];
        pair = (pair & ~taken) | (others[a].chunks[c].pairs[k] & taken);
      }
    }
    return merged;
  }

  // Of a head that has kCount parts in each of `lanes` lanes. own[j] transforms part(j).
  template <int kCount, class Part>
  ORTOPS_DEVICE static void normalize(const HeadTransform* own, int lanes, Part part) {
    float squares = -0.f;  // unlike 0, it costs no addition
#pragma unroll
    for (int j = 0; j < kCount; ++j) squares += squares_of(part(j));
    const float inverse = rsqrtf(lane_sum(squares, 1, lanes) * ptx::reciprocal(own->p_.head_size) +
                                 own->norm_.epsilon);
#pragma unroll
    for (int j = 0; j < kCount; ++j) own[j].scale(part(j), inverse);
  }

  // Of a head that has one part in each lane, if there is a norm.
  ORTOPS_DEVICE void normalize(HeadPart& x) const {
    if (norm_.weight) normalize<1>(this, parts_, [&](int) -> HeadPart& { return x; });
  }

  // The heads are of one token, or each of its own. Together they cost one branch.
  template <int kCount, int kTokens>
  ORTOPS_DEVICE void rotate(HeadPart (&heads)[kCount], const HeadPart (&cos_sin)[kTokens]) const {
    if (!rotates_) return;
    if (p_.rotary.interleaved) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) turn<true>(heads[i], cos_sin[i % kTokens]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) turn<false>(heads[i], cos_sin[i % kTokens]);
    }
  }

  ORTOPS_DEVICE void apply(HeadPart (&head)[1], const TableRows& rows) const {
    const HeadPart by[] = {cos_sin(rows)};
    normalize(head[0]);
    rotate(head, by);
  }

 private:
  ORTOPS_DEVICE static float at(const HeadPart& part, int i) {
    return channel_of<T>(part.chunks[i / 8], i % 8);
  }

  template <class Value>
  ORTOPS_DEVICE static HeadPart make_part(Value value) {
    return {{make_chunk<T>(value), make_chunk<T>([&](int i) { return value(8 + i); })}};
  }

  ORTOPS_DEVICE static float squares_of(const HeadPart& x) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kPartWidth; ++i) sum += at(x, i) * at(x, i);
    return sum;
  }

  ORTOPS_DEVICE void scale(HeadPart& x, float inverse) const {
    const float shift = norm_.shift * inverse;
    x = make_part([&](int i) { return at(x, i) * (at(weight_, i) * inverse + shift); });
  }

  // In T, with each product rounded, so that the result has the bits of an unfused model's.
  template <bool kInterleaved>
  ORTOPS_DEVICE static void turn(HeadPart& x, const HeadPart& cos_sin) {
    constexpr uint32_t kLowSign = 0x8000;
    const auto& [cos, sin] = cos_sin.chunks;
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

  const Problem& p_;
  const Norm& norm_;
  HeadPart weight_;
};

}  // namespace ortops::cuda
