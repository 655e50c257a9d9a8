// New keys and values go to the cache, by the lanes and parts of norm_rope.cuh. kFormat is the
// cache's: T itself, codes with fixed scales, or any unsigned format for groups of 4-bit or 8-bit
// codes.
#pragma once

#include "cuda/common/norm_rope.cuh"
#include "cuda/common/rows.cuh"

namespace ortops::cuda {

template <Format kFormat, class T>
ORTOPS_DEVICE void write_codes(const Cache& cache, int slot, int head, int channel,
                               const Chunk& chunk) {
  if (slot == kNoSlot || channel >= cache.width) return;
  const auto inverse_of = [](float scale) { return scale == 0.f ? 0.f : __fdividef(1.f, scale); };
  float inverses[8];
  if (cache.scaling == Scaling::kPerChannel) {
    const float* scales = ptx::summed(cache.scale + head * cache.width + channel);
#pragma unroll
    for (int i = 0; i < 8; ++i) inverses[i] = inverse_of(scales[i]);
  } else {
    const float inverse = inverse_of(cache.fixed_scale(0, 0));
#pragma unroll
    for (float& own : inverses) own = inverse;
  }
  CodeWord<kFormat> word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = encode(kFormat, channel_of<T>(chunk, i) * inverses[i]);
    word |= CodeWord<kFormat>{code} << bits_of(kFormat) * i;
  }
  reinterpret_cast<CodeWord<kFormat>*>(cache.row(slot, head))[channel / 8] = word;
}

// The ranges of the groups that a lane's two chunks are in, as pairs of -min and max. A group is
// whole chunks, but rotary decides which lanes have them.
template <class T>
ORTOPS_DEVICE void find_ranges(const Cache& cache, int lanes, const HeadPart& part,
                               const int (&groups)[2], uint32_t (&ranges)[2]) {
  constexpr int kAtOnce = 4;  // groups, whose shuffles overlap
  const uint32_t empty = pack<T>(-INFINITY, -INFINITY);
  uint32_t own[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    float low = INFINITY, high = -INFINITY;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      low = fminf(low, channel_of<T>(part.chunks[c], i));
      high = fmaxf(high, channel_of<T>(part.chunks[c], i));
    }
    own[c] = pack<T>(-low, high);
  }
#pragma unroll 1
  for (int first = 0; first < cache.groups; first += kAtOnce) {
    uint32_t found[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      found[k] = pair_max<T>(groups[0] == first + k ? own[0] : empty,
                             groups[1] == first + k ? own[1] : empty);
    }
#pragma unroll 1
    for (int bit = 1; bit < lanes; bit *= 2) {
#pragma unroll
      for (uint32_t& range : found)
        range = pair_max<T>(range, __shfl_xor_sync(kAllLanes, range, bit));
    }
#pragma unroll
    for (int e = 0; e < 2 * kAtOnce; ++e) {
      if (groups[e % 2] == first + e / 2) ranges[e % 2] = found[e / 2];
    }
  }
}

template <class T>
ORTOPS_DEVICE void write_groups(const Cache& cache, int slot, int head, const HeadLayout& layout,
                                const HeadPart& part) {
  const bool is_wide = cache.format == Format::kUInt8;
  const float largest = is_wide ? 255.f : 15.f;

  int groups[2];
#pragma unroll
  for (int c = 0; c < 2; ++c)
    groups[c] = layout.channel(c) < cache.width ? cache.group_of(layout.channel(c)) : -1;
  uint32_t ranges[2] = {};
  find_ranges<T>(cache, layout.parts(), part, groups, ranges);

  uint8_t* row = cache.row(slot, head);
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (slot == kNoSlot || groups[c] < 0) continue;
    const float2 range = unpack<T>(ranges[c]);
    const Affine map = cache.fit_range(-range.x, range.y, largest);
    uint32_t halves[2] = {};  // four codes each
#pragma unroll
    for (int i = 7; i >= 0; --i) {
      const float above = channel_of<T>(part.chunks[c], i) - map.offset;
      const float code = map.scale == 0.f ? 0.f : __fdividef(above, map.scale);
      halves[i / 4] = halves[i / 4] * (is_wide ? 256 : 16) + round_into(code, 0.f, largest);
    }
    const unsigned channel = layout.channel(c);
    if (is_wide) {
      reinterpret_cast<uint2*>(row)[channel / 8] = {halves[0], halves[1]};
    } else {
      reinterpret_cast<uint32_t*>(row)[channel / 8] = halves[0] | halves[1] << 16;
    }
    if (channel == groups[c] * cache.group_size) cache.write_group(slot, head, groups[c], map);
  }
}

// One part of one head of a new token's K and V. Making it starts the loads.
template <class T, Format kFormat>
class NewPart {
 public:
  ORTOPS_DEVICE NewPart(const Problem& p, int token, int head, const HeadLayout& layout, bool valid)
      : p_(p),
        head_(head),
        key_{layout.load(p.new_key.data, p.new_key.index(token, head), valid ? p.head_size : 0)},
        value_(layout.load(p.new_value.data, p.new_value.index(token, head),
                           valid && p.new_value.data ? p.value_size : 0)),
        transform_(p, p.key_norm, layout) {}

  ORTOPS_DEVICE void transform(const TableRows& rows) { transform_.apply(key_, rows); }

  ORTOPS_DEVICE void write(int slot) const {
    if constexpr (is_unsigned(kFormat)) {
      // Rolled, since fetching this code takes longer than running it.
      HeadPart part = key_[0];
#pragma unroll 1
      for (int side = 0; side < (p_.new_value.data ? 2 : 1); ++side, part = value_)
        write_groups<T>(side ? p_.value : p_.key, slot, head_, transform_, part);
    } else {
      store(p_.key, slot, key_[0]);
      if (p_.new_value.data) store(p_.value, slot, value_);
    }
  }

 private:
  ORTOPS_DEVICE void store(const Cache& cache, int slot, const HeadPart& part) const {
    if constexpr (bits_of(kFormat) == 16) {
      uint8_t* row = ptx::summed(cache.row(slot, head_));
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const unsigned channel = transform_.channel(c);
        if ((slot != kNoSlot) & (channel < cache.width))
          store_chunk(row + channel * 2, part.chunks[c]);
      }
    } else {
#pragma unroll
      for (int c = 0; c < 2; ++c)
        write_codes<kFormat, T>(cache, slot, head_, transform_.channel(c), part.chunks[c]);
    }
  }

  const Problem& p_;
  int head_;
  HeadPart key_[1], value_;
  const HeadTransform<T> transform_;
};

// Writes those of a sequence's new tokens that lie in `keys`, to the block table's slots. Whole
// warps call it, `threads` in all. A block that appends the keys it is about to read waits for no
// other; blocks with other rows of the same head write the same bytes.
template <class T, Format kFormat, int kLanes>
ORTOPS_DEVICE void append_within(const Problem& p, const Sequence& s, KeyRange keys, int head,
                                 int thread, int threads) {
  const int end = keys.end - s.past;
#pragma unroll 1
  for (int first = greater(keys.begin - s.past, 0); first < end; first += threads / kLanes) {
    const int query = first + thread / kLanes;
    const bool real = query < end;
    const TableRows table_rows(p, source_of(s, query), real);
    NewPart<T, kFormat> part(p, s.first_token + query, head, {p.rotary, thread % kLanes, kLanes},
                             real);
    const Entry entry = real ? entry_of(p, s, s.past + query) : Entry{};
    part.transform(table_rows);
    part.write(real ? slot_of(p, entry) : kNoSlot);
  }
}

}  // namespace ortops::cuda
