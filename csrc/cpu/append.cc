// Writes the new K, after norm and rotary, and the new V to the cache.
#include "cpu/rows.h"
#include "cpu/steps.h"

namespace ortops::cpu {
namespace {

// Below this many elements, waking the thread pool costs more than it saves.
constexpr int64_t kLeastParallelWork = 1 << 14;

void append_head(const Primitives& simd, const Problem& p, int head) {
  Prologue prologue(simd, p, p.key_norm);
  float row[kMaxWidth];
  for (int b = 0; b < p.lengths.batch; ++b) {
    const Sequence s = read_lengths(p, b);
    for (int query = 0; query < s.queries; ++query) {
      const int slot = write_slot(p, s, query), token = s.first_token + query;
      if (slot == kNoSlot) continue;
      read_floats(simd, p.format, p.new_key.data, p.new_key.index(token, head), p.head_size, row);
      prologue.move_to(s, query);
      prologue.apply(row);
      if (p.key.scaling != Scaling::kNone) prologue.round(row);
      write_cache_row(simd, p.key, slot, head, row);
      if (p.key_tail.width > 0) write_cache_row(simd, p.key_tail, slot, head, row + p.key.width);
      if (p.latent) continue;
      read_floats(simd, p.format, p.new_value.data, p.new_value.index(token, head), p.value_size,
                  row);
      write_cache_row(simd, p.value, slot, head, row);
    }
  }
}

}  // namespace

// A task takes a head's tokens in order, so of two writes to one slot the later always wins.
void append(const Primitives& simd, const Problem& p, Resources& on) {
  const int64_t head_work = greater(int64_t{p.lengths.tokens} * p.head_size, int64_t{1});
  for_ranges(on, p.kv_heads, ceil_div(kLeastParallelWork, head_work), [&](int begin, int end) {
    for (int head = begin; head < end; ++head) append_head(simd, p, head);
  });
}

}  // namespace ortops::cpu
