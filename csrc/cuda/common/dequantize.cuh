// From 4-bit and 8-bit codes to 16-bit floats, two at a time. Each half of a word holds 2 or 4
// codes, its fields.
#pragma once

#include "cuda/common/chunk.cuh"

namespace ortops::cuda {

// A code is `widen(..) * kCodeUnit + kMiddleCode`, exactly.
template <class T, Format kFormat>
constexpr float kCodeUnit =
    !kIsHalf<T> && bits_of(kFormat) <= 8 && kFormat != Format::kFloat8E4M3 ? 64 : 1;

template <Format kFormat>
constexpr float kMiddleCode = is_unsigned(kFormat) ? 1 << (bits_of(kFormat) - 1) : 0;

// The low byte of a number counts in equal steps: from 1024 in float16, and from 0 in bfloat16,
// whose steps there are 2^-133. A code can so stay anywhere in that byte.
template <class T, Format kFormat>
ORTOPS_DEVICE uint32_t widen_integers(uint32_t word, int field) {
  constexpr int kBits = bits_of(kFormat);
  constexpr uint32_t kBase = kIsHalf<T> ? 0x64006400 : 0;
  if (kFormat == Format::kInt8) word ^= 0x80808080;
  const int byte = field * kBits / 8, shift = field * kBits % 8;
  const uint32_t placed = kBits == 8 ? __byte_perm(word, kBase, byte ? 0x5351 : 0x5250)
                                     : ptx::and_or(word >> 8 * byte, 0x000f000f << shift, kBase);
  if constexpr (kIsHalf<T>) {
    if (shift) return pair_fma<T>(placed, 0x2c002c00, 0xd480d480);    // / 16 - 72
    return pair_minus<T>(placed, kBase | 0x00010001 << (kBits - 1));  // - 1024 - the middle
  } else {
    return pair_fma<T>(placed, shift ? 0x7d007d00 : 0x7f007f00,  // * 2^123 or 2^127
                       kBits == 4 ? 0xbe00be00 : 0xc000c000);    // - the middle / 64
  }
}

// One field of both halves.
template <class T, Format kFormat>
ORTOPS_DEVICE uint32_t widen(uint32_t word, int field) {
  if constexpr (kFormat == Format::kFloat8E4M3) {
    // Move the exponent and mantissa into place, and multiply by the difference of the biases.
    word <<= 8 * (1 - field);
    const uint32_t magnitudes = (word & 0x7f007f00) >> (kIsHalf<T> ? 1 : 4);
    return pair_times<T>(ptx::and_or(word, 0x80008000, magnitudes),
                         kIsHalf<T> ? 0x5c005c00 : 0x7b807b80);
  } else if constexpr (bits_of(kFormat) <= 8) {
    return widen_integers<T, kFormat>(word, field);
  } else {
    return word;
  }
}

// A group's scale and offset, from their stored bytes. Two float16 fill only `stored.x`.
ORTOPS_DEVICE float2 widen_group(int parameter_bytes, float2 stored) {
  return parameter_bytes == 2 ? unpack<Half>(__float_as_uint(stored.x)) : stored;
}

}  // namespace ortops::cuda
