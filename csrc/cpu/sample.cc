// SampleTokens: one thread for each row.
#include <algorithm>

#include "cpu/steps.h"
#include "sampling/sampler.h"

namespace ortops::cpu {
namespace {

class OneThread {
 public:
  using Sum = double;  // a serial sum over a whole vocabulary drifts in fp32

  bool is_leader() const { return true; }
  sampling::Rank max(sampling::Rank value) const { return value; }
  float sum(Sum value) const { return static_cast<float>(value); }

  template <class Read, class Visit>
  void for_each(int count, Read read, Visit visit) const {
    for (int i = 0; i < count; ++i) visit(read(i), i);
  }

  template <class Fill>
  const int* histogram(Fill fill) {
    std::fill_n(counts_, sampling::kRadix, 0);
    fill([&](uint32_t digit) { ++counts_[digit]; });
    return counts_;
  }

 private:
  int counts_[sampling::kRadix] = {};
};

}  // namespace

void sample(const SampleProblem& p, Resources& on) {
  on.parallel_for(p.rows,
                  [&](size_t row) { sampling::sample_row(p, static_cast<int>(row), OneThread{}); });
}

}  // namespace ortops::cpu
