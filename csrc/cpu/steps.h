// The work of the CPU back end, a file each. Lengths have passed `check_lengths`.
#pragma once

#include "attention/backend.h"
#include "cpu/primitives.h"

namespace ortops::cpu {

void check_lengths(const Problem& p);
void append(const Primitives& simd, const Problem& p, Resources& on);
void attend(const Primitives& simd, const Problem& p, Resources& on);
void backward(const Primitives& simd, const GradProblem& grad, Resources& on);
void sample(const SampleProblem& p, Resources& on);

// Calls body(begin, end) on the thread pool, over ranges of `grain` items that cover 0..count.
template <class Body>
void for_ranges(Resources& on, int64_t count, int64_t grain, const Body& body) {
  on.parallel_for(ceil_div(count, grain), [&](size_t index) {
    const int64_t begin = static_cast<int64_t>(index) * grain;
    body(begin, lesser(begin + grain, count));
  });
}

}  // namespace ortops::cpu
