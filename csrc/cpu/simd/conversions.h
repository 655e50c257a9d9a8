// `decode` and `encode` of attention/formats.h, a vector at a time.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortops::cpu {
namespace {

// The kLanes codes from number `first` on, which is a multiple of kLanes.
template <int kBits>
ORTOPS_INLINE Words load_codes(const void* codes, int first) {
  const uint8_t* bytes = static_cast<const uint8_t*>(codes) + first * kBits / 8;
#ifdef __AVX2__
  const auto* packed = reinterpret_cast<const __m128i_u*>(bytes);
  if constexpr (kBits == 16) return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(packed)));
  if constexpr (kBits == 8) return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(packed)));
  if constexpr (kBits < 8) {
    uint64_t word = 0;
    memcpy(&word, bytes, kBits);
    const Words halves =
        Words(_mm256_set_m128i(_mm_set1_epi32(word >> 4 * kBits), _mm_set1_epi32(word)));
    return halves >> Words{0, 1, 2, 3, 0, 1, 2, 3} * kBits & ((1u << kBits) - 1);
  }
#else
  uint64_t word = 0;
  memcpy(&word, bytes, (kLanes * kBits + 7) / 8);
  word >>= first * kBits % 8;
  const auto code = [&](int lane) { return static_cast<uint32_t>(word >> lane * kBits); };
  return Words{code(0), code(1), code(2), code(3)} & ((1u << kBits) - 1);
#endif
}

ORTOPS_INLINE Floats from_integers(Words codes) {
  return __builtin_convertvector(Ints(codes), Floats);
}

ORTOPS_INLINE Floats from_float16(Words codes) {
#ifdef __AVX2__
  const __m256i wide = __m256i(codes);
  return _mm256_cvtph_ps(
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  const Words magnitude = codes & 0x7fff;
  Words bits = (magnitude << 13) + ((127u - 15) << 23);
  bits = Ints(magnitude) >= 0x7c00 ? bits | 0x7f800000 : bits;
  bits = Ints(magnitude) < 0x400 ? Words(from_integers(magnitude) * 0x1p-24f) : bits;
  return Floats(bits | (codes & 0x8000) << 16);
#endif
}

// A narrower float is a float16 with its bits moved up, times a power of two.
ORTOPS_INLINE Floats from_float8_e4m3(Words codes) {
  const Floats value = from_float16((codes & 0x7f) << 7 | (codes & 0x80) << 8) * 0x1p8f;
  return (codes & 0x7f) == 0x7f ? splat(__builtin_nanf("")) : value;
}

ORTOPS_INLINE Floats from_float4_e2m1(Words codes) {
  return from_float16((codes & 7) << 9 | (codes & 8) << 12) * 0x1p14f;
}

template <int kBits, class Decode>
int widen_with(const void* codes, int count, float* values, Decode decode_vector) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_floats(values + i, decode_vector(load_codes<kBits>(codes, i)));
  }
  return i;
}

int widen(Format format, const void* codes, int count, float* values) {
  const auto plain = [](Words c) { return from_integers(c); };
  switch (format) {
    case Format::kFloat32:
      memcpy(values, codes, count * sizeof(float));
      return count;
    case Format::kFloat16:
      return widen_with<16>(codes, count, values, [](Words c) { return from_float16(c); });
    case Format::kBFloat16:
      return widen_with<16>(codes, count, values, [](Words c) { return Floats(c << 16); });
    case Format::kFloat8E4M3:
      return widen_with<8>(codes, count, values, [](Words c) { return from_float8_e4m3(c); });
    case Format::kFloat8E5M2:
      return widen_with<8>(codes, count, values, [](Words c) { return from_float16(c << 8); });
    case Format::kFloat4E2M1:
      return widen_with<4>(codes, count, values, [](Words c) { return from_float4_e2m1(c); });
    case Format::kInt8:
      return widen_with<8>(codes, count, values,
                           [](Words c) { return from_integers((c ^ 128) - 128); });
    case Format::kInt4:
      return widen_with<4>(codes, count, values, [](Words c) { return from_integers(c - 8); });
    case Format::kUInt2:
      return widen_with<2>(codes, count, values, plain);
    case Format::kUInt3:
      return widen_with<3>(codes, count, values, plain);
    case Format::kUInt4:
      return widen_with<4>(codes, count, values, plain);
    case Format::kUInt5:
      return widen_with<5>(codes, count, values, plain);
    case Format::kUInt6:
      return widen_with<6>(codes, count, values, plain);
    case Format::kUInt8:
      return widen_with<8>(codes, count, values, plain);
  }
  return 0;
}

int narrow(Format format, const float* values, int count, void* codes) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  if (format == Format::kFloat32) {
    memcpy(codes, values, count * sizeof(float));
    return count;
  }
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats x = load_floats(values + i);
    Halves halves;
    if (format == Format::kBFloat16) {
      const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
      halves = __builtin_convertvector(x == x ? rounded : Words{} + 0x7fff, Halves);
#ifdef __AVX2__
    } else if (format == Format::kFloat16) {
      halves = Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
    } else {
      break;
    }
    memcpy(static_cast<uint16_t*>(codes) + i, &halves, sizeof halves);
  }
  return i;
}

}  // namespace
}  // namespace ortops::cpu
