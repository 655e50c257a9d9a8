// Vectors for the instruction set that this file is compiled for.
//
// Everything in simd/ has internal linkage and calls no inline function from elsewhere: the linker
// could otherwise give an AVX2 copy of that function to code that runs on any processor.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define ORTOPS_INLINE inline __attribute__((always_inline))

namespace ortops::cpu {
namespace {

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 or NEON
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class Vector = Floats>
ORTOPS_INLINE Vector load_floats(const void* source) {
  Vector vector;
  memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
ORTOPS_INLINE void store_floats(void* target, Vector vector) {
  memcpy(target, &vector, sizeof vector);
}

// Subtracting zero changes no value, so compilers leave only the broadcast.
template <class Vector = Floats>
ORTOPS_INLINE Vector splat(float value) {
  return value - Vector{};
}

// `b` if either is NaN.
template <class Vector>
ORTOPS_INLINE Vector maximum(Vector a, Vector b) {
  return a > b ? a : b;
}

ORTOPS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __AVX2__
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

#ifdef __AVX512F__
// Axes are padded to half of this, so a loop that uses it may end on `Floats`.
using WideFloats = float __attribute__((vector_size(64)));

ORTOPS_INLINE WideFloats multiply_add(WideFloats a, WideFloats b, WideFloats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// To `Floats` with the same sum.
ORTOPS_INLINE Floats fold(WideFloats v) {
  return Floats{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]} +
         Floats{v[8], v[9], v[10], v[11], v[12], v[13], v[14], v[15]};
}
#endif

ORTOPS_INLINE Floats fold(Floats v) { return v; }

// The vector of integers that is as wide as one of floats.
template <class Vector>
using IntsLike = decltype(Vector{} < Vector{});

// Calls body(vector, first) over the front of 0..count, and returns how many elements that covered.
// Only the type of `vector` counts: the widest that fits.
template <class Body>
ORTOPS_INLINE int for_each_vector(int count, const Body& body) {
  int first = 0;
#ifdef __AVX512F__
  for (; first + 16 <= count; first += 16) body(WideFloats{}, first);
#endif
  for (; first + kLanes <= count; first += kLanes) body(Floats{}, first);
  return first;
}

// That address may lie outside any array, which a prefetch allows and pointer arithmetic does not.
ORTOPS_INLINE void prefetch_past(const float* start, int64_t floats) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(start) + floats * sizeof(float)));
}

// Stores the sum of the lanes of each of four vectors.
ORTOPS_INLINE void store_sums(float* target, const Floats (&v)[4]) {
#ifdef __AVX2__
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  _mm_storeu_ps(target, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#else
  for (int i = 0; i < 4; ++i) target[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
#endif
}

}  // namespace
}  // namespace ortops::cpu
