// Reads a quantized cache eight channels at a time, in fp32. The format is a run-time value, so one
// copy of the code serves them all. The decode kernel has faster means, in decode/widen.cuh.
#pragma once

#include "cuda/common/chunk.cuh"

namespace ortops::cuda {

class ChunkReader {
 public:
  // What `fetch` has loaded.
  struct Stored {
    uint32_t codes[2] = {};
    float2 group = {};
  };

  // A code moves into a float's top mantissa bits, or a small float's fields into a large one's.
  // One fma then gives its value exactly.
  ORTOPS_DEVICE ChunkReader(const Cache& cache, int head)
      : cache_(cache), head_(head), bits_(bits_of(cache.format)) {
    const Format format = cache.format;
    const int exponent_bits = exponent_bits_of(format);
    if (exponent_bits) {
      shift_ = 8 - exponent_bits;
      mask_ = 1u << 31 | ((1u << (bits_ - 1)) - 1) << (24 - bits_ + exponent_bits);
      factor_ = __uint_as_float((255 - (1u << (exponent_bits - 1))) << 23);
    } else {
      mask_ = ((1u << bits_) - 1) << (23 - bits_);
      flip_ = (127u + bits_) << 23 | (format == Format::kInt8) << 22;
      addend_ = (is_unsigned(format) ? -1.f : -1.5f) * (1 << bits_);
    }
    if (cache.scaling == Scaling::kPerTensor) scale_ = *cache.scale;
  }

  struct Row {
    const uint32_t* words;
    const float* groups;
  };

  ORTOPS_DEVICE Row row(uint32_t slot) const {
    const int64_t groups = cache_.group_index(slot, head_, 0) >> cache_.has_half_params;
    return {ptx::summed(reinterpret_cast<const uint32_t*>(cache_.row(slot, head_))),
            ptx::summed(static_cast<const float*>(cache_.group_params) + groups)};
  }

  // It only loads, so that several calls overlap.
  ORTOPS_DEVICE Stored fetch(const Row& row, unsigned channel) const {
    const unsigned byte = channel / 8 * bits_;
    Stored stored{{row.words[byte / 4], byte % 4 + bits_ > 4 ? row.words[byte / 4 + 1] : 0}};
    if (cache_.scaling != Scaling::kPerGroup) return stored;
    const unsigned group = cache_.group_of(channel);
    if (cache_.has_half_params) {
      stored.group.x = row.groups[group];
    } else {
      stored.group = reinterpret_cast<const float2*>(row.groups)[group];
    }
    return stored;
  }

  ORTOPS_DEVICE void convert(const Stored& stored, unsigned channel, float (&x)[8]) const {
    const float2 map = cache_.scaling != Scaling::kPerGroup ? float2{scale_, 0.f}
                       : cache_.has_half_params ? unpack<Half>(__float_as_uint(stored.group.x))
                                                : stored.group;
    const uint64_t codes =
        (uint64_t{stored.codes[1]} << 32 | stored.codes[0]) >> channel / 8 * bits_ % 4 * 8;
    const uint32_t halves[] = {uint32_t(codes), uint32_t(codes >> 4 * bits_)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int32_t on_top = halves[i / 4] << (32 - bits_ * (i % 4 + 1));
      x[i] =
          (__uint_as_float((on_top >> shift_ & mask_) ^ flip_) * factor_ + addend_) * map.x + map.y;
    }
    if (cache_.scaling != Scaling::kPerChannel) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= cache_.scale[head_ * cache_.width + channel + i];
  }

 private:
  const Cache& cache_;
  const int head_, bits_;
  int shift_ = 9;
  uint32_t mask_, flip_ = 0;
  float factor_ = 1.f, addend_ = 0.f, scale_ = 1.f;
};

}  // namespace ortops::cuda
