// Division by a number that the host knows. A GPU has no instruction for it.
#pragma once

#include "attention/formats.h"

namespace ortops {

class Divisor {
 public:
  Divisor() = default;

  // The reciprocal is 2^(31 + shift) / value, rounded up by less than 1. That adds less than
  // 1 / value to the quotient of any int, which so keeps its whole part.
  constexpr explicit Divisor(int value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    reciprocal_ = ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value);
  }

  ORTOPS_SHARED constexpr operator int() const { return value_; }

  // Of a number that is not negative.
  ORTOPS_SHARED constexpr int quotient(int dividend) const {
    return uint32_t(uint64_t{2u * dividend} * reciprocal_ >> 32) >> shift_;
  }

 private:
  int value_ = 0;
  int shift_ = 0;
  uint32_t reciprocal_ = 0;
};

static_assert(Divisor(1).quotient(INT32_MAX) == INT32_MAX);
static_assert(Divisor(7).quotient(INT32_MAX - 2) == INT32_MAX / 7 - 1);
static_assert(Divisor(7).quotient(INT32_MAX - 1) == INT32_MAX / 7);
static_assert(Divisor(INT32_MAX).quotient(INT32_MAX - 1) == 0);
static_assert(Divisor(INT32_MAX).quotient(INT32_MAX) == 1);

}  // namespace ortops
