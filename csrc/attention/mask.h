// Which keys a query sees, and where they are.
#pragma once

#include "attention/lengths.h"

namespace ortops {

constexpr int kNoSlot = -1;

// Cache rows [begin, end), with 0 <= begin <= end <= T.
struct KeyRange {
  int begin = 0;
  int end = 0;

  ORTOPS_SHARED bool contains(int key) const { return begin <= key && key < end; }
};

// Neither bound falls from one query to the next, so a run of queries sees from the first one's
// begin to the last one's end.
ORTOPS_SHARED KeyRange visible_keys(const Problem& p, const Sequence& s, int query) {
  const int row = s.past + query;
  // An unbounded side stays so even for a query far outside a shard.
  const int begin = p.mask.left < kMaxPosition ? row - p.mask.left + 1 : 0;
  int end = p.mask.right < kMaxPosition ? row + p.mask.right + 1 : s.total;
  for (int i = 0; i < p.mask.span_count; ++i) {
    const int32_t* span = p.mask.spans + (int64_t{s.index} * p.mask.span_count + i) * 2;
    const int position = s.origin + row;
    if (span[0] <= position && position < span[1]) end = greater(end, span[1] - s.origin);
  }
  end = lesser(greater(end, 0), s.total);
  return {lesser(greater(begin, 0), end), end};
}

// For queries first..last.
ORTOPS_SHARED KeyRange visible_keys(const Problem& p, const Sequence& s, int first, int last) {
  return {visible_keys(p, s, first).begin, visible_keys(p, s, last).end};
}

// Where cache row `key` (below T) of a sequence lives, or kNoSlot in an unmapped block.
ORTOPS_SHARED int slot_of(const Problem& p, const Sequence& s, int key) {
  const Paging& paging = p.paging;
  if (p.lengths.layout != Layout::kPaged) return s.first_slot + key;
  const int page = static_cast<unsigned>(key) / paging.block_size;
  const int block = paging.block_table[int64_t{s.index} * paging.max_blocks + page];
  if (block < 0 || block >= paging.blocks) return kNoSlot;
  return block * paging.block_size + (key - page * paging.block_size);
}

ORTOPS_SHARED bool is_masked_out(const Problem& p, const Sequence& s, int key) {
  return p.mask.keys && !p.mask.keys[s.index * p.mask.key_stride + s.origin + key];
}

// kNoSlot for a key that is hidden from every query.
ORTOPS_SHARED int read_slot(const Problem& p, const Sequence& s, int key) {
  return is_masked_out(p, s, key) ? kNoSlot : slot_of(p, s, key);
}

// Where a query's own K and V go; kNoSlot drops them.
ORTOPS_SHARED int write_slot(const Problem& p, const Sequence& s, int query) {
  if (!p.paging.slot_mapping) return slot_of(p, s, s.past + query);
  const int slot = p.paging.slot_mapping[s.first_token + query];
  return 0 <= slot && slot < p.paging.slots ? slot : kNoSlot;
}

}  // namespace ortops
