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
  ORTOPS_SHARED bool covers(int first, int count) const {
    return begin <= first && first + count <= end;
  }
  ORTOPS_SHARED int size() const { return end - begin; }
};

// Neither bound falls from one query to the next, so a run of queries sees from the first one's
// begin to the last one's end.
ORTOPS_SHARED KeyRange visible_keys(const Problem& p, const Sequence& s, int first, int last) {
  // An unbounded side stays so even for a query far outside a shard.
  const int begin = p.mask.left < kMaxPosition ? s.past + first - p.mask.left + 1 : 0;
  int end = p.mask.right < kMaxPosition ? s.past + last + p.mask.right + 1 : s.total;
  if (p.mask.span_count > 0) {
    const int32_t* span = p.mask.spans + int64_t{s.index} * p.mask.span_count * 2;
    const int position = position_of(s, last);
    ORTOPS_ROLLED
    for (int i = 0; i < p.mask.span_count; ++i, span += 2) {
      if (span[0] <= position && position < span[1]) end = greater(end, span[1] - s.origin);
    }
  }
  end = lesser(greater(end, 0), s.total);
  return {lesser(greater(begin, 0), end), end};
}

ORTOPS_SHARED KeyRange visible_keys(const Problem& p, const Sequence& s, int query) {
  return visible_keys(p, s, query, query);
}

// The keys that any of a sequence's queries sees.
ORTOPS_SHARED KeyRange keys_in_use(const Problem& p, const Sequence& s) {
  return visible_keys(p, s, 0, s.queries - 1);
}

// The inverse of `visible_keys`, without spans: the queries that see any of `keys`.
ORTOPS_SHARED KeyRange queries_that_see(const Problem& p, const Sequence& s, KeyRange keys) {
  const int begin = p.mask.right < kMaxPosition ? keys.begin - s.past - p.mask.right : 0;
  const int end = p.mask.left < kMaxPosition ? keys.end - 1 - s.past + p.mask.left : s.queries;
  return {lesser(greater(begin, 0), s.queries), lesser(greater(end, 0), s.queries)};
}

// A cache row as the block table has it, unchecked. Without a table there is one block.
struct Entry {
  int block = 0;
  int row = 0;
};

// `key` is a cache row below T.
ORTOPS_SHARED Entry paged_entry_of(const Problem& p, const Sequence& s, int key) {
  const Paging& paging = p.paging;
  const int page = paging.block_size.quotient(key);
  return {paging.block_table[int64_t{s.index} * paging.max_blocks + page],
          key - page * paging.block_size};
}

ORTOPS_SHARED Entry entry_of(const Problem& p, const Sequence& s, int key) {
  if (p.lengths.layout != Layout::kPaged) return {0, s.first_slot + key};
  return paged_entry_of(p, s, key);
}

// kNoSlot in an unmapped block.
ORTOPS_SHARED int paged_slot_of(const Problem& p, Entry entry) {
  if (entry.block < 0 || entry.block >= p.paging.blocks) return kNoSlot;
  return entry.block * p.paging.block_size + entry.row;
}

ORTOPS_SHARED int slot_of(const Problem& p, Entry entry) {
  return p.lengths.layout != Layout::kPaged ? entry.row : paged_slot_of(p, entry);
}

ORTOPS_SHARED int slot_of(const Problem& p, const Sequence& s, int key) {
  return slot_of(p, entry_of(p, s, key));
}

// Zero hides the key.
ORTOPS_SHARED int mask_byte(const Problem& p, const Sequence& s, int key) {
  return p.mask.keys ? p.mask.keys[s.index * p.mask.key_stride + s.origin + key] : 1;
}

// kNoSlot for a key that is hidden from every query.
ORTOPS_SHARED int read_slot(const Problem& p, const Sequence& s, int key) {
  return mask_byte(p, s, key) ? slot_of(p, s, key) : kNoSlot;
}

// Where a query's own K and V go; kNoSlot drops them.
ORTOPS_SHARED int write_slot(const Problem& p, const Sequence& s, int query) {
  if (!p.paging.slot_mapping) return slot_of(p, s, s.past + query);
  const int slot = p.paging.slot_mapping[s.first_token + query];
  return 0 <= slot && slot < p.paging.slots ? slot : kNoSlot;
}

}  // namespace ortops
