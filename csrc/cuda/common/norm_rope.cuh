// Norm and rotary with 16-byte accesses. A lane holds two chunks of a head, chosen so that
// they rotate with each other and no value crosses lanes.
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/operands.h"
#include "cuda/params.h"

namespace ortops::cuda {

constexpr int kPartWidth = 16;

// The parts of a padded head. The kernels that append must agree on them, or a key's norm would be
// summed in two orders.
ORTOPS_SHARED constexpr int parts_of(int head_size) {
  return padded_head_dim(head_size) / kPartWidth;
}

// A lane's part of a head; for `cos_sin`, the cosines and sines of its eight pairs.
struct HeadPart {
  Chunk chunks[2];
};

// A token's row of the rotary tables on each axis, or -1 if it has none.
struct TableRows {
  int of[kMostAxes] = {-1, -1, -1};

  // The ids are used up inside the branch. Otherwise the wait for them, which is also a wait for
  // other loads, would stand in the path without ids too.
  ORTOPS_DEVICE TableRows(const Problem& p, QuerySource source, bool valid = true) {
    if (!p.rotary.position_ids) {
      if (valid) of[0] = source.position;
      return;
    }
    const int token = valid ? source.token : 0;
    valid &= is_table_row(p, token);
#pragma unroll
    for (int axis = 0; axis < kMostAxes; ++axis)
      of[axis] = valid ? position_id(p, token, axis) : -1;
  }
};

// The channels of one of a head's `parts`. The first parts are those that rotate. The others take
// one chunk from each half of the rest, so that an access by neighbouring lanes leaves no gaps.
class HeadLayout {
 public:
  ORTOPS_DEVICE HeadLayout(const Rotary& rotary, int part, int parts)
      : column_(part * 8), parts_(parts) {
    const int pairs = rotary.cos ? rotary.pairs : 0;
    rotates_ = column_ < pairs;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const int rotated = rotary.interleaved ? 2 * column_ + 8 * c : column_ + c * pairs;
      const int rest = column_ - pairs + c * (parts * 8 - pairs);
      channels_[c] =
          rotates_ ? rotary.offset + rotated : rest + (rest < rotary.offset ? 0 : 2 * pairs);
    }
  }

  ORTOPS_DEVICE int channel(int c) const { return channels_[c]; }
  ORTOPS_DEVICE int parts() const { return parts_; }

  // `head` counts elements. Channels from `width` on are zeros.
  ORTOPS_DEVICE HeadPart load(const void* array, int64_t head, int width) const {
    const Half* first = ptx::summed(static_cast<const Half*>(array) + head);
    return {{load_chunk(first, channels_[0], channels_[0] < width),
             load_chunk(first, channels_[1], channels_[1] < width)}};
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
        weight_(load(norm.weight, 0, norm.weight ? p.head_size : 0)) {}

  ORTOPS_DEVICE HeadTransform(const Problem& p, const Norm& norm, int part, int parts)
      : HeadTransform(p, norm, HeadLayout(p.rotary, part, parts)) {}

  // A negative row gives NaN, which a bad position id so passes on to its token's output.
  ORTOPS_DEVICE HeadPart cos_sin(int row) const {
    const int64_t index = int64_t{row} * p_.rotary.pairs + column_;
    return {{load_chunk(p_.rotary.cos, index, rotates_ && row >= 0, ~0u),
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

  ORTOPS_DEVICE void normalize(HeadPart& x) const {
    if (!norm_.weight) return;
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < kPartWidth; ++i) squares += at(x, i) * at(x, i);
    const float inverse =
        rsqrtf(lane_sum(squares, 1, parts_) * ptx::reciprocal(p_.head_size) + norm_.epsilon);
    const float shift = norm_.shift * inverse;
    const auto normed = [&](int i) { return at(x, i) * (at(weight_, i) * inverse + shift); };
    x = {{make_chunk<T>(normed), make_chunk<T>([&](int i) { return normed(8 + i); })}};
  }

  // Several heads together cost one branch.
  template <int kCount>
  ORTOPS_DEVICE void rotate(HeadPart (&heads)[kCount], const HeadPart (&cos_sin)[kCount]) const {
    if (!rotates_) return;
    if (p_.rotary.interleaved) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rotate_part<true>(heads[i], cos_sin[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) rotate_part<false>(heads[i], cos_sin[i]);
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

  // In T, with each product rounded, so that the result has the bits of an unfused model's.
  template <bool kInterleaved>
  ORTOPS_DEVICE static void rotate_part(HeadPart& x, const HeadPart& cos_sin) {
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
