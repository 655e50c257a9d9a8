// A chunk is eight 16-bit channels of one head: what one lane moves in one access.
#pragma once

#include "attention/mask.h"
#include "cuda/warp.cuh"

namespace ortops::cuda {

struct alignas(16) Chunk {
  uint32_t pairs[4];
};

template <class T>
constexpr Format kFormatOf = kIsHalf<T> ? Format::kFloat16 : Format::kBFloat16;

template <class T>
ORTOPS_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
ORTOPS_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(bit_cast<__half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

template <class T>
ORTOPS_DEVICE float channel_of(const Chunk& chunk, int i) {
  const float2 pair = unpack<T>(chunk.pairs[i / 2]);
  return i % 2 ? pair.y : pair.x;
}

// The chunk of value(0) .. value(7).
template <class T, class Value>
ORTOPS_DEVICE Chunk make_chunk(Value value) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < 4; ++i) chunk.pairs[i] = pack<T>(value(2 * i), value(2 * i + 1));
  return chunk;
}

// `index` counts 16-bit elements.
ORTOPS_DEVICE Chunk load_chunk(const void* array, int64_t index, bool valid = true) {
  uint4 bits{};
  if (valid) bits = __ldg(reinterpret_cast<const uint4*>(static_cast<const Half*>(array) + index));
  return {{bits.x, bits.y, bits.z, bits.w}};
}

ORTOPS_DEVICE void store_chunk(void* target, const Chunk& chunk) {
  *static_cast<uint4*>(target) = {chunk.pairs[0], chunk.pairs[1], chunk.pairs[2], chunk.pairs[3]};
}

// RMS norm and rotation of one chunk. `lanes` neighbouring lanes hold a head, and the whole warp
// calls `apply`. Fetching is apart from applying, so that callers can have many loads in flight.
template <class T>
class HeadTransform {
 public:
  struct Angles {
    Chunk cos, sin;
  };
  struct Input {
    Chunk own, partner;  // the channels that `own` turns with
  };

  ORTOPS_DEVICE HeadTransform(const Problem& p, const Norm& norm, int channel, int lanes)
      : p_(p), norm_(norm), channel_(channel), lanes_(lanes) {
    const Rotary& rotary = p.rotary;
    const int within = channel - rotary.offset;
    turns_ = rotary.cos && 0 <= within && within < 2 * rotary.pairs;
    leads_ = within < rotary.pairs;
    column_ = rotary.interleaved ? within / 2 : leads_ ? within : within - rotary.pairs;
    weight_ = fetch(norm.weight, 0, norm.weight != nullptr);
  }

  ORTOPS_DEVICE Input fetch(const void* array, int64_t head, bool valid) const {
    const int partner = channel_ + (leads_ ? p_.rotary.pairs : -p_.rotary.pairs);
    return {load_chunk(array, head + channel_, valid && channel_ < p_.head_size),
            load_chunk(array, head + partner, valid && turns_ && !p_.rotary.interleaved)};
  }

  ORTOPS_DEVICE Angles fetch_angles(const Sequence& s, int query, bool valid) const {
    valid &= turns_;
    Angles angles = fetch_axis(s, query, 0, valid);
    if (p_.rotary.axes == 1) return angles;
#pragma unroll 1
    for (int axis = 1; axis < 3; ++axis) {
      const Angles other = fetch_axis(s, query, axis, valid);
      const uint32_t columns = p_.rotary.columns_of(axis, column_ & ~7);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t taken = (columns >> 2 * i & 1) * 0x44 + (columns >> 2 * i & 2) * 0x2200;
        angles.cos.pairs[i] = __byte_perm(angles.cos.pairs[i], other.cos.pairs[i], 0x3210 + taken);
        angles.sin.pairs[i] = __byte_perm(angles.sin.pairs[i], other.sin.pairs[i], 0x3210 + taken);
      }
    }
    return angles;
  }

  ORTOPS_DEVICE Chunk apply(Input x, Angles angles) const {
    if (norm_.weight) x = normalize(x);
    if (!turns_) return x.own;
    uint32_t sign = leads_ ? 0x80008000 : 0;
    if (p_.rotary.interleaved) {
      sign = 0x00008000;
      angles = {spread(angles.cos), spread(angles.sin)};
#pragma unroll
      for (int i = 0; i < 4; ++i) x.partner.pairs[i] = __byte_perm(x.own.pairs[i], 0, 0x1032);
    }
#pragma unroll
    for (uint32_t& pair : x.partner.pairs) pair ^= sign;
    return make_chunk<T>([&](int i) {
      return channel_of<T>(x.own, i) * channel_of<T>(angles.cos, i) +
             channel_of<T>(x.partner, i) * channel_of<T>(angles.sin, i);
    });
  }

 private:
  ORTOPS_DEVICE Angles fetch_axis(const Sequence& s, int query, int axis, bool valid) const {
    const int row = valid ? rotary_row(p_, s, query, axis) : 0;
    const int64_t index = int64_t{row} * p_.rotary.pairs + (column_ & ~7);
    return {load_chunk(p_.rotary.cos, index, valid), load_chunk(p_.rotary.sin, index, valid)};
  }

  // Interleaved channels use four of the eight columns, each twice.
  ORTOPS_DEVICE Chunk spread(const Chunk& columns) const {
    const uint32_t low = column_ & 4 ? columns.pairs[2] : columns.pairs[0];
    const uint32_t high = column_ & 4 ? columns.pairs[3] : columns.pairs[1];
    return {{__byte_perm(low, 0, 0x1010), __byte_perm(low, 0, 0x3232), __byte_perm(high, 0, 0x1010),
             __byte_perm(high, 0, 0x3232)}};
  }

  ORTOPS_DEVICE Input normalize(const Input& x) const {
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += channel_of<T>(x.own, i) * channel_of<T>(x.own, i);
    const float mean = __fdividef(lane_sum(squares, 1, lanes_), p_.head_size);
    const float inverse = rsqrtf(mean + norm_.epsilon);
    const auto scaled = [&](const Chunk& chunk, const Chunk& weight) {
      return make_chunk<T>([&](int i) {
        return channel_of<T>(chunk, i) * inverse * (channel_of<T>(weight, i) + norm_.shift);
      });
    };
    return {scaled(x.own, weight_.own), scaled(x.partner, weight_.partner)};
  }

  const Problem& p_;
  const Norm& norm_;
  int channel_, lanes_, column_;
  bool turns_, leads_;
  Input weight_;
};

template <Format kFormat, class T>
ORTOPS_DEVICE void write_codes(const Cache& cache, int slot, int head, int channel,
                               const Chunk& chunk) {
  constexpr int kBits = bits_of(kFormat);
  using Word = std::conditional_t<kBits == 8, uint64_t, uint32_t>;
  Word word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Affine map{cache.fixed_scale(head, channel + i), 0.f};
    word |= Word{quantize(kFormat, map, channel_of<T>(chunk, i))} << kBits * i;
  }
  reinterpret_cast<Word*>(cache.row(slot, head))[channel / 8] = word;
}

// Stores a chunk in a cache of kFormat: T itself, or codes with fixed scales.
template <Format kFormat, class T>
ORTOPS_DEVICE void write_chunk(const Cache& cache, int slot, int head, int channel,
                               const Chunk& chunk) {
  if (slot == kNoSlot || channel >= cache.width) return;
  if constexpr (bits_of(kFormat) == 16) {
    store_chunk(cache.row(slot, head) + channel * 2, chunk);
  } else {
    write_codes<kFormat, T>(cache, slot, head, channel, chunk);
  }
}

}  // namespace ortops::cuda
