// A chunk is eight 16-bit channels of one head: what one lane moves in one access.
#pragma once

#include "attention/mask.h"
#include "cuda/common/warp.cuh"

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

// Arithmetic on both halves of a register. No two of these fuse into one rounding.
template <class T>
using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

template <class T>
ORTOPS_DEVICE uint32_t pair_max(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmax2(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
ORTOPS_DEVICE uint32_t pair_plus(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hadd2_rn(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
ORTOPS_DEVICE uint32_t pair_minus(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hsub2_rn(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

template <class T>
ORTOPS_DEVICE uint32_t pair_times(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2_rn(bit_cast<Pair<T>>(a), bit_cast<Pair<T>>(b)));
}

// a * b + c, with one rounding.
template <class T>
ORTOPS_DEVICE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  using P = Pair<T>;
  return bit_cast<uint32_t>(__hfma2(bit_cast<P>(a), bit_cast<P>(b), bit_cast<P>(c)));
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

// Four values as float8 codes, which saturate.
ORTOPS_DEVICE uint32_t pack_float8(float2 low, float2 high,
                                   __nv_fp8_interpretation_t kind = __NV_E4M3) {
  return __nv_cvt_float2_to_fp8x2(low, __NV_SATFINITE, kind) |
         uint32_t{__nv_cvt_float2_to_fp8x2(high, __NV_SATFINITE, kind)} << 16;
}

// `index` counts 16-bit elements. Without `valid` it reads nothing, and each word is `fill`.
ORTOPS_DEVICE Chunk load_chunk(const void* array, int64_t index, bool valid, uint32_t fill = 0) {
  uint4 bits{fill, fill, fill, fill};
  if (valid) bits = *reinterpret_cast<const uint4*>(static_cast<const Half*>(array) + index);
  return {{bits.x, bits.y, bits.z, bits.w}};
}

ORTOPS_DEVICE void store_chunk(void* target, const Chunk& chunk) {
  *static_cast<uint4*>(target) = {chunk.pairs[0], chunk.pairs[1], chunk.pairs[2], chunk.pairs[3]};
}

// Stores eight channels as T, the first four at target(0). As floats, the others go to target(1).
template <class T, class Target>
ORTOPS_DEVICE void store_channels(const float (&x)[8], Target target) {
  if constexpr (sizeof(T) == 2) {
    store_chunk(target(0), make_chunk<T>([&](int i) { return x[i]; }));
  } else {
    *reinterpret_cast<float4*>(target(0)) = {x[0], x[1], x[2], x[3]};
    *reinterpret_cast<float4*>(target(1)) = {x[4], x[5], x[6], x[7]};
  }
}

// Eight codes of 8 or 4 bits.
template <Format kFormat>
using CodeWord = std::conditional_t<bits_of(kFormat) == 8, uint64_t, uint32_t>;

}  // namespace ortops::cuda
