// Number formats of activations and caches: one element at a time, on the CPU and on the GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define ORTOPS_SHARED __host__ __device__ __forceinline__
#else
#define ORTOPS_SHARED inline
#endif

// For loops that are short or rare. Code that a kernel runs once costs by its size.
#ifdef __CUDA_ARCH__
#define ORTOPS_ROLLED _Pragma("unroll 1")
#else
#define ORTOPS_ROLLED
#endif

namespace ortops {

enum class Format : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat4E2M1,
  kInt8,
  kInt4,  // stored as value + 8
  kUInt2,
  kUInt3,
  kUInt4,
  kUInt5,
  kUInt6,
  kUInt8,
};

template <class T>
ORTOPS_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ORTOPS_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ORTOPS_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
ORTOPS_SHARED constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class To, class From>
ORTOPS_SHARED To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// Without a branch, since kernels ask it at run time.
ORTOPS_SHARED constexpr int bits_of(Format format) {
  // One hexadecimal digit for each format of codes, from the last to the first.
  constexpr uint64_t kCodeBits = 0x865432'48'488'000;
  return format == Format::kFloat32    ? 32
         : format <= Format::kBFloat16 ? 16
                                       : kCodeBits >> 4 * int(format) & 15;
}

static_assert(bits_of(Format::kFloat8E4M3) == 8 && bits_of(Format::kInt4) == 4 &&
              bits_of(Format::kUInt2) == 2 && bits_of(Format::kUInt8) == 8);

// Of a float of at most 8 bits, and otherwise 0.
ORTOPS_SHARED constexpr int exponent_bits_of(Format format) {
  return format == Format::kFloat8E5M2   ? 5
         : format == Format::kFloat8E4M3 ? 4
         : format == Format::kFloat4E2M1 ? 2
                                         : 0;
}

ORTOPS_SHARED constexpr bool is_unsigned(Format format) { return format >= Format::kUInt2; }

ORTOPS_SHARED constexpr int64_t bytes_of(Format format, int64_t count) {
  return (count * bits_of(format) + 7) / 8;
}

// Where a format of at most 8 bits saturates.
ORTOPS_SHARED constexpr float largest_of(Format format) {
  switch (format) {
    case Format::kFloat8E4M3:
      return 448.f;
    case Format::kFloat8E5M2:
      return 57344.f;
    case Format::kFloat4E2M1:
      return 6.f;
    case Format::kInt8:
      return 127.f;
    case Format::kInt4:
      return 7.f;
    default:
      return static_cast<float>((int64_t{1} << bits_of(format)) - 1);
  }
}

// The finite values of a float with a sign, kExponent and kMantissa bits.
template <int kExponent, int kMantissa>
struct SmallFloat {
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kSign = 1u << (kExponent + kMantissa);
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr float kSubnormalsPerUnit = 1 << (kBias - 1 + kMantissa);

  static ORTOPS_SHARED float decode(uint32_t code) {
    const uint32_t magnitude = code & (kSign - 1);
    const float value = magnitude >> kMantissa ? bit_cast<float>((magnitude << kDropped) + kRebias)
                                               : magnitude / kSubnormalsPerUnit;
    return code & kSign ? -value : value;
  }

  // Rounds half to even; magnitudes from `limit` up give its code.
  static ORTOPS_SHARED uint32_t encode(float value, float limit) {
    const uint32_t sign = bit_cast<uint32_t>(value) >> 31 ? kSign : 0;
    const float magnitude = fminf(fabsf(value), limit);
    const float subnormals = magnitude * kSubnormalsPerUnit;
    if (subnormals < (1 << kMantissa)) return sign | static_cast<uint32_t>(rintf(subnormals));
    const uint32_t bits = bit_cast<uint32_t>(magnitude) - kRebias;
    return sign | (bits + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  }
};

ORTOPS_SHARED float decode_float16(uint32_t code) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(code));
#else
  if ((code & 0x7c00) != 0x7c00) return SmallFloat<5, 10>::decode(code);
  return code & 0x3ff ? NAN : code & 0x8000 ? -INFINITY : INFINITY;
#endif
}

ORTOPS_SHARED uint32_t encode_float16(float value) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(value));
#else
  return value != value ? 0x7fff : SmallFloat<5, 10>::encode(value, 65536.f);  // the code of Inf
#endif
}

ORTOPS_SHARED float decode(Format format, uint32_t code) {
  switch (format) {
    case Format::kFloat32:
      return bit_cast<float>(code);
    case Format::kFloat16:
      return decode_float16(code);
    case Format::kBFloat16:
      return bit_cast<float>(code << 16);
    case Format::kFloat8E4M3:
      return (code & 0x7f) == 0x7f ? NAN : SmallFloat<4, 3>::decode(code);
    case Format::kFloat8E5M2:
      return decode_float16(code << 8);
    case Format::kFloat4E2M1:
      return SmallFloat<2, 1>::decode(code);
    case Format::kInt8:
      return static_cast<int8_t>(code);
    case Format::kInt4:
      return static_cast<float>(code) - 8.f;
    default:
      return static_cast<float>(code);
  }
}

ORTOPS_SHARED int round_into(float value, float low, float high) {
  return static_cast<int>(rintf(fminf(fmaxf(value, low), high)));
}

// Rounds half to even. Formats of at most 8 bits saturate.
ORTOPS_SHARED uint32_t encode(Format format, float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  switch (format) {
    case Format::kFloat32:
      return bits;
    case Format::kFloat16:
      return encode_float16(value);
    case Format::kBFloat16:
      return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case Format::kFloat8E4M3:
#ifdef __CUDA_ARCH__
      return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
#else
      return value != value ? 0x7f : SmallFloat<4, 3>::encode(value, largest_of(format));
#endif
    case Format::kFloat8E5M2:
      return value != value ? 0x7f : SmallFloat<5, 2>::encode(value, largest_of(format));
    case Format::kFloat4E2M1:
      return SmallFloat<2, 1>::encode(value, largest_of(format));
    case Format::kInt8:
      return round_into(value, -128.f, 127.f) & 0xff;
    case Format::kInt4:
      return round_into(value, -8.f, 7.f) + 8;
    default:
      return round_into(value, 0.f, largest_of(format));
  }
}

// The nearest value that the format holds.
ORTOPS_SHARED float round_to(Format format, float value) {
  return decode(format, encode(format, value));
}

// Codes fill an array from the low bit, and may straddle bytes.
ORTOPS_SHARED uint32_t load_code(Format format, const void* array, int64_t index) {
  const int bits = bits_of(format);
  if (bits == 32) return static_cast<const uint32_t*>(array)[index];
  if (bits == 16) return static_cast<const uint16_t*>(array)[index];
  const uint8_t* bytes = static_cast<const uint8_t*>(array) + (index * bits >> 3);
  const int shift = index * bits & 7;
  const uint32_t word = shift + bits > 8 ? bytes[0] | bytes[1] << 8 : bytes[0];
  return word >> shift & ((1u << bits) - 1);
}

ORTOPS_SHARED float load(Format format, const void* array, int64_t index) {
  return decode(format, load_code(format, array, index));
}

// `load` and `store` for float32, float16 and bfloat16 alone, in far less code.
ORTOPS_SHARED float load_float(Format format, const void* array, int64_t index) {
  if (format == Format::kFloat32) return static_cast<const float*>(array)[index];
  const uint32_t code = static_cast<const uint16_t*>(array)[index];
  return format == Format::kFloat16 ? decode_float16(code) : decode(Format::kBFloat16, code);
}

ORTOPS_SHARED void store_float(Format format, void* array, int64_t index, float value) {
  if (format == Format::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = static_cast<uint16_t>(
        format == Format::kFloat16 ? encode_float16(value) : encode(Format::kBFloat16, value));
  }
}

ORTOPS_SHARED float round_float(Format format, float value) {
  if (format == Format::kFloat32) return value;
  return format == Format::kFloat16 ? round_to(Format::kFloat16, value)
                                    : round_to(Format::kBFloat16, value);
}

// For formats of whole bytes.
ORTOPS_SHARED void store(Format format, void* array, int64_t index, float value) {
  const uint32_t code = encode(format, value);
  if (bits_of(format) == 32) {
    static_cast<uint32_t*>(array)[index] = code;
  } else if (bits_of(format) == 16) {
    static_cast<uint16_t*>(array)[index] = static_cast<uint16_t>(code);
  } else {
    static_cast<uint8_t*>(array)[index] = static_cast<uint8_t>(code);
  }
}

}  // namespace ortops
