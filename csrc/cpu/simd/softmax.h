// The exponential, and the element-wise steps of attention that are built on it.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortops::cpu {
namespace {

// Weights below e^-70 are dropped, so that their products with V are not subnormal, which is slow.
constexpr float kLeastExponent = -70.f;

// e^x = power * (1 + rest), where `power` is one of two and |rest| < 0.42.
struct Exponential {
  Floats power;
  Floats rest;
};

// For x in [kLeastExponent, 88], or NaN.
ORTOPS_INLINE Exponential split_exponential(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
  const Floats rounder = splat(0x1.8p23f);
  const Floats shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Floats n = shifted - rounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const Floats r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Floats series = multiply_add(splat(1.f / 5040), r, splat(1.f / 720));
  series = multiply_add(series, r, splat(1.f / 120));
  series = multiply_add(series, r, splat(1.f / 24));
  series = multiply_add(series, r, splat(1.f / 6));
  series = multiply_add(series, r, splat(1.f / 2));
  return {Floats((Words(shifted) + 127) << 23), multiply_add(series, r * r, r)};
}

ORTOPS_INLINE Floats exponential(Floats x) {
  const auto [power, rest] = split_exponential(x);
  return x < kLeastExponent ? Floats{} : multiply_add(power, rest, power);
}

// From e^-2|x| - 1, which keeps its relative precision near zero.
ORTOPS_INLINE Floats hyperbolic_tangent(Floats x) {
  const Words sign = Words(x) & 0x80000000u;
  const Floats magnitude = Floats(Words(x) ^ sign);
  const auto [power, rest] = split_exponential(maximum(splat(kLeastExponent), -2.f * magnitude));
  const Floats less_one = multiply_add(power, rest, power - 1.f);
  return Floats(Words((0.f - less_one) / (less_one + 2.f)) ^ sign);
}

void softcap(Scores scores, float cap) {
  for (int i = 0; i < scores.keys * scores.lanes; i += kLanes) {
    store_floats(scores.data + i, cap * hyperbolic_tangent(load_floats(scores.data + i) / cap));
  }
}

void softmax(Scores scores, float* peaks, float* sums, float* keeps) {
  for (int lane = 0; lane < scores.lanes; lane += kLanes) {
    float* const first = scores.data + lane;
    const int end = scores.keys * scores.lanes;
    const Floats old_peak = load_floats(peaks + lane);
    Floats peak = old_peak;
    for (int i = 0; i < end; i += scores.lanes) peak = maximum(load_floats(first + i), peak);
    // A lane that has seen no key yet must not compute -inf minus -inf.
    const Floats origin = peak == -kInfinity ? Floats{} : peak;
    Floats sum = {};
    for (int i = 0; i < end; i += scores.lanes) {
      const Floats weight = exponential(load_floats(first + i) - origin);
      store_floats(first + i, weight);
      sum += weight;
    }
    const Floats keep = exponential(old_peak - origin);
    store_floats(peaks + lane, peak);
    store_floats(keeps + lane, keep);
    store_floats(sums + lane, multiply_add(keep, load_floats(sums + lane), sum));
  }
}

void softmax_backward(Scores scores, float* gradients, const float* lse, const float* delta,
                      float cap) {
  for (int key = 0; key < scores.keys; ++key) {
    for (int lane = 0; lane < scores.lanes; lane += kLanes) {
      const int i = key * scores.lanes + lane;
      const Floats score = load_floats(scores.data + i);
      const Floats probability = exponential(score - load_floats(lse + lane));
      Floats gradient = probability * (load_floats(gradients + i) - load_floats(delta + lane));
      if (cap > 0.f) gradient *= 1.f - (score / cap) * (score / cap);
      store_floats(scores.data + i, score == -kInfinity ? Floats{} : probability);
      store_floats(gradients + i, score == -kInfinity ? Floats{} : gradient);
    }
  }
}

}  // namespace
}  // namespace ortops::cpu
