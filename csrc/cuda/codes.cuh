// From 4-bit and 8-bit codes to 16-bit floats, two at a time. Each half of a word holds 2 or 4
// codes, its fields.
#pragma once

#include "cuda/chunk.cuh"

namespace ortops::cuda {

// What `widen` leaves out.
template <Format kFormat>
constexpr float kMiddleCode = is_unsigned(kFormat) ? 1 << (bits_of(kFormat) - 1) : 0;

// The exact values of one field of both halves, less the middle code.
template <class T, Format kFormat>
ORTOPS_DEVICE uint32_t widen(uint32_t word, int field) {
  // The power of two whose last mantissa bit is worth 1, so that a code can be or-ed into it.
  constexpr uint32_t kBase = kIsHalf<T> ? 0x64006400 : 0x43004300;
  if constexpr (bits_of(kFormat) == 4) {
    return pair_minus<T>(ptx::and_or(word >> 4 * field, 0x000f000f, kBase), kBase | 0x00080008);
  } else if constexpr (kFormat == Format::kFloat8E4M3) {
    // Move the exponent and mantissa into place, and multiply by the difference of the biases.
    word <<= 8 * (1 - field);
    const uint32_t magnitudes = (word & 0x7f007f00) >> (kIsHalf<T> ? 1 : 4);
    return pair_times<T>(ptx::and_or(word, 0x80008000, magnitudes),
                         kIsHalf<T> ? 0x5c005c00 : 0x7b807b80);
  } else if constexpr (bits_of(kFormat) == 8) {
    // bfloat16 has room for seven bits, so the sign bit is subtracted.
    word = (is_unsigned(kFormat) ? word ^ 0x80808080 : word) >> 8 * field;
    return pair_minus<T>(ptx::and_or(word, 0x007f007f, kBase),
                         ptx::and_or(word, 0x00800080, kBase));
  } else {
    return word;
  }
}

// A group's scale and offset, from their stored bytes. Two float16 fill only `stored.x`.
ORTOPS_DEVICE float2 widen_group(int parameter_bytes, float2 stored) {
  return parameter_bytes == 2 ? unpack<Half>(__float_as_uint(stored.x)) : stored;
}

}  // namespace ortops::cuda
