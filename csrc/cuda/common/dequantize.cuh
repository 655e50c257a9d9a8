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

  // It only loads, so that several calls overlap.
  ORTOPS_DEVICE Stored fetch(uint32_t slot, unsigned channel) const {
    const unsigned byte = channel / 8 * bits_;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(cache_.row(slot, head_)) + byte / 4;
    Stored stored{{words[0], byte % 4 + bits_ > 4 ? words[1] : 0}};
    if (cache_.scaling != Scaling::kPerGroup) return stored;
    const int64_t group = cache_.group_index(slot, head_, cache_.group_of(channel)) / 2;
    if (cache_.has_half_params) {
      stored.group.x = static_cast<const float*>(cache_.group_params)[group];
    } else {
      stored.group = static_cast<const float2*>(cache_.group_params)[group];
    }
    return stored;
  }

  ORTOPS_DEVICE void convert(const Stored& stored, unsigned channel, float (&x)[8]) const {
    const Affine map = affine(stored.group);
    const uint64_t codes =
        (uint64_t{stored.codes[1]} << 32 | stored.codes[0]) >> channel / 8 * bits_ % 4 * 8;
    const uint32_t halves[] = {uint32_t(codes), uint32_t(codes >> 4 * bits_)};
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = value(halves[i / 4] << (32 - bits_ * (i % 4 + 1)), map);
    scale_channels(channel, x);
  }

  // From the bytes of a group's parameters, if the cache has groups.
  ORTOPS_DEVICE Affine affine(float2 stored) const {
    if (cache_.scaling != Scaling::kPerGroup) return {scale_, 0.f};
    return bit_cast<Affine>(cache_.has_half_params ? unpack<Half>(__float_as_uint(stored.x))
                                                   : stored);
  }

  // Of the code in a word's top bits.
  ORTOPS_DEVICE float value(int32_t word, Affine map) const {
    const float code = __uint_as_float((word >> shift_ & mask_) ^ flip_) * factor_ + addend_;
    return code * map.scale + map.offset;
  }

  template <int kCount>
  ORTOPS_DEVICE void scale_channels(int first, float (&x)[kCount]) const {
    if (cache_.scaling != Scaling::kPerChannel) return;
    const float* scales = ptx::summed(cache_.scale + head_ * cache_.width + first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] *= first + i / 8 * 8 < cache_.width ? scales[i] : 0.f;
  }

 private:
  const Cache& cache_;
  const int head_, bits_;
  int shift_ = 9;
  uint32_t mask_, flip_ = 0;
  float factor_ = 1.f, addend_ = 0.f, scale_ = 1.f;
};

}  // namespace ortops::cuda
