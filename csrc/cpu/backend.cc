// The CPU back end, and its steps that only move or mix rows.
#include <algorithm>

#include "cpu/rows.h"
#include "cpu/steps.h"

namespace ortops::cpu {
namespace {

constexpr int64_t kCopyGrain = 1 << 18;  // bytes

void move_head(const Problem& p, const CacheMove& move, int64_t index) {
  const int skip = move.evict ? evicted_rows(p, read_lengths(p, index / p.kv_heads)) : 0;
  const int64_t row_bytes = move.row_bytes;
  const int64_t kept = std::clamp(move.source_rows - skip, 0, move.target_rows) * row_bytes;
  uint8_t* target = static_cast<uint8_t*>(move.target) + index * move.target_rows * row_bytes;
  if (kept > 0) {
    const int64_t first = (index * move.source_rows + skip) * row_bytes;
    memcpy(target, static_cast<const uint8_t*>(move.source) + first, kept);
  }
  memset(target + kept, 0, move.target_rows * row_bytes - kept);
}

void merge_row(const Primitives& simd, const MergeProblem& p, int64_t row) {
  const float lses[] = {p.lses[0][row], p.lses[1][row]};
  // The smaller part's weight relative to the larger's.
  const bool larger = lses[1] > lses[0];
  const float ratio = lses[!larger] == -INFINITY ? 0.f : std::exp(lses[!larger] - lses[larger]);
  if (p.lse) p.lse[row] = lses[larger] + std::log1p(ratio);

  for (int begin = 0; begin < p.width; begin += kMaxWidth) {
    const int count = std::min(kMaxWidth, p.width - begin);
    float sum[kMaxWidth], part[kMaxWidth];
    std::fill_n(sum, count, 0.f);
    for (const bool side : {false, true}) {
      if (lses[side] == -INFINITY) continue;  // its output may hold anything
      const float weight = (side == larger ? 1.f : ratio) / (1.f + ratio);
      read_floats(simd, p.format, p.outputs[side], row * p.width + begin, count, part);
      for (int i = 0; i < count; ++i) sum[i] += weight * part[i];
    }
    write_floats(simd, p.format, p.output, row * p.width + begin, count, sum);
  }
}

class CpuBackend final : public Backend {
 public:
  void check(const Problem& p) const override { check_lengths(p); }

  void copy(void* target, const void* source, size_t bytes, Resources& on) const override {
    for_ranges(on, bytes, kCopyGrain, [&](int64_t begin, int64_t end) {
      memcpy(static_cast<uint8_t*>(target) + begin, static_cast<const uint8_t*>(source) + begin,
             end - begin);
    });
  }

  void move_cache(const Problem& p, const CacheMove& move, Resources& on) const override {
    const int64_t heads = int64_t{p.lengths.batch} * p.kv_heads;
    const int64_t head_bytes = greater(int64_t{move.target_rows} * move.row_bytes, int64_t{1});
    for_ranges(on, heads, ceil_div(kCopyGrain, head_bytes), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) move_head(p, move, index);
    });
  }

  void attend(const Problem& p, Resources& on) const override {
    if (p.new_key.data) append(simd_, p, on);
    cpu::attend(simd_, p, on);
  }

  void merge(const MergeProblem& p, Resources& on) const override {
    for_ranges(on, p.rows, 256, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) merge_row(simd_, p, row);
    });
  }

  void backward(const GradProblem& grad, Resources& on) const override {
    cpu::backward(simd_, grad, on);
  }

  void sample(const SampleProblem& p, Resources& on) const override { cpu::sample(p, on); }

 private:
  const Primitives& simd_ = chosen_primitives();
};

}  // namespace
}  // namespace ortops::cpu

std::unique_ptr<ortops::Backend> ortops::make_cpu_backend() {
  return std::make_unique<cpu::CpuBackend>();
}
