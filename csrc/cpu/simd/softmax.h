// The exponential, and the element-wise steps of attention that are built on it.
#pragma once

#include "cpu/primitives.h"
#include "cpu/simd/vector.h"

namespace ortops::cpu {
namespace {

// Weights below e^-70 are dropped, so that their products with V are not subnormal, which is slow.
constexpr float kLeastExponent = -70.f;

// e^x = power * (1 + rest), where `power` is one of two and |rest| < 0.42.
template <class Vector>
struct Exponential {
  Vector power;
  Vector rest;
};

// For x in [kLeastExponent, 88], or NaN.
template <class Vector>
ORTOPS_INLINE Exponential<Vector> split_exponential(Vector x) {
  using Bits [[gnu::vector_size(sizeof(Vector))]] = uint32_t;
  constexpr auto all = splat<Vector>;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits, with its bias of 127.
  const Vector rounder = all(0x1.8p23f + 127);
  const Vector shifted = multiply_add(x, all(1.44269504f), rounder);
  const Vector n = shifted - rounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const Vector r = multiply_add(n, all(2.12194440e-4f), multiply_add(n, all(-0.693359375f), x));
  // A minimax fit of (e^r - 1) / r, to a relative error of 2e-8.
  Vector series = multiply_add(all(0.00138825213f), r, all(0.00836651865f));
  series = multiply_add(series, r, all(0.0416672006f));
  series = multiply_add(series, r, all(0.166665435f));
  series = multiply_add(series, r, all(0.49999997f));
  series = multiply_add(series, r, all(1.f));
  return {Vector(Bits(shifted) << 23), series * r};
}

template <class Vector>
ORTOPS_INLINE Vector exponential(Vector x) {
  const auto [power, rest] = split_exponential(x);
  return x < kLeastExponent ? Vector{} : multiply_add(power, rest, power);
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

void mask(Scores scores, const int* keys, const int* begins, const int* ends) {
  for_each_vector(scores.lanes, [=](auto vector, int lane) {
    using Vector = decltype(vector);
    const auto begin = load_floats<IntsLike<Vector>>(begins + lane);
    const auto end = load_floats<IntsLike<Vector>>(ends + lane);
    float* score = scores.data + lane;
    for (int i = 0; i < scores.keys; ++i, score += scores.lanes) {
      const Vector hidden = splat<Vector>(-kInfinity);
      const Vector after_begin = keys[i] >= begin ? load_floats<Vector>(score) : hidden;
      store_floats(score, keys[i] < end ? after_begin : hidden);
    }
  });
}

void softmax(Scores scores, float* peaks, float* sums, float* keeps) {
  for_each_vector(scores.lanes, [=](auto vector, int lane) {
    using Vector = decltype(vector);
    constexpr auto load = load_floats<Vector>;
    float* const first = scores.data + lane;
    const int stride = scores.lanes, end = scores.keys * stride;
    const Vector old_peak = load(peaks + lane);
    // From both ends at once, which halves the chain of dependent instructions.
    Vector peak = old_peak, other = old_peak;
    for (int i = 0, j = end - stride; i <= j; i += stride, j -= stride) {
      peak = maximum(load(first + i), peak);
      other = maximum(load(first + j), other);
    }
    peak = maximum(other, peak);
    // A lane that has seen no key yet must not compute -inf minus -inf.
    const Vector origin = peak == -kInfinity ? Vector{} : peak;
    Vector sum = {};
    for (int i = 0; i < end; i += stride) {
      const Vector weight = exponential(load(first + i) - origin);
      store_floats(first + i, weight);
      sum += weight;
    }
    const Vector keep = exponential(old_peak - origin);
    store_floats(peaks + lane, peak);
    store_floats(keeps + lane, keep);
    store_floats(sums + lane, multiply_add(keep, load(sums + lane), sum));
  });
}

void softmax_one_lane(Scores scores, float* peaks, float* sums, float* keeps) {
  const int64_t stride = scores.lanes;
  const auto for_each_vector_of_keys = [&](const auto& body) {
    for (int key = 0; key < scores.keys; key += kLanes) {
      float* const first = scores.data + key * stride;
      const int count = scores.keys - key;
      count >= kLanes ? body(first, kLanes) : body(first, count);
    }
  };
  const auto gather = [&](const float* first, int count) {
    Floats values = splat(-kInfinity);
    for (int i = 0; i < count; ++i) values[i] = first[i * stride];
    return values;
  };
  Floats largest = splat(*peaks);
  for_each_vector_of_keys(
      [&](float* first, int count) { largest = maximum(gather(first, count), largest); });
  float peak = largest[0];
  for (int i = 1; i < kLanes; ++i) peak = maximum(largest[i], peak);
  const float origin = peak == -kInfinity ? 0.f : peak;
  Floats sum = {};
  for_each_vector_of_keys([&](float* first, int count) {
    const Floats weights = exponential(gather(first, count) - origin);
    for (int i = 0; i < count; ++i) first[i * stride] = weights[i];
    sum += weights;
  });
  *keeps = exponential(splat(*peaks - origin))[0];
  *peaks = peak;
  *sums *= *keeps;
  for (int i = 0; i < kLanes; ++i) *sums += sum[i];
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
