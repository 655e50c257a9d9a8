// The one reader of the length inputs. The CPU turns a fault into an error; the GPU skips the
// sequence.
#pragma once

#include "attention/problem.h"

namespace ortops {

enum class Fault : uint8_t {
  kNone,
  kQueryOffsets,  // outside 0..M, or decreasing
  kKeyOffsets,
  kQueries,   // Q outside 0..S
  kPast,      // P negative or beyond the past
  kTotal,     // T negative or beyond `total_limit`
  kPosition,  // outside the rotary tables
};

// `past` and `total` count rows of the cache. Row 0 holds position `origin`, which is not 0 only in
// a window-sized cache; rotary, bias, key mask and spans go by position.
struct Sequence {
  int index = 0;
  int first_token = 0;
  int queries = 0;  // 0 with a fault
  int past = 0;     // the row of the first query; negative or beyond `total` if read-only
  int total = 0;
  int origin = 0;
  int first_slot = 0;  // dense and ragged
  Fault fault = Fault::kNone;
};

// The position in row 0 of a window-sized cache that has seen `total` tokens.
ORTOPS_SHARED int window_origin(const Problem& p, int total) {
  const int rows = p.lengths.window_rows;
  if (rows == 0 || total <= rows) return 0;
  return total - p.mask.left - (total - rows - 1) % (rows - p.mask.left + 1);
}

// How many rows leave the front of a window-sized cache in this step.
ORTOPS_SHARED int evicted_rows(const Problem& p, const Sequence& s) {
  return window_origin(p, s.origin + s.total) - s.origin;
}

// Whether offsets[b]..offsets[b + 1] is a range within 0..limit that keeps the order.
ORTOPS_SHARED bool is_ordered_range(const int32_t* offsets, int b, int limit) {
  const int before = b > 0 ? offsets[b - 1] : 0, begin = offsets[b], end = offsets[b + 1];
  return (0 <= begin) & (begin <= end) & (end <= limit) & ((before <= begin) | (before > limit));
}

ORTOPS_SHARED bool is_table_row(const Problem& p, int token) {
  bool inside = true;
  for (int axis = 0; axis < p.rotary.axes; ++axis) {
    const int64_t id = p.rotary.position_ids[int64_t{axis} * p.lengths.tokens + token];
    inside &= 0 <= id && id < p.rotary.rows;
  }
  return inside;
}

// Everything but the values of `position_ids`.
ORTOPS_SHARED Sequence read_lengths(const Problem& p, int b) {
  const Lengths& in = p.lengths;
  Sequence s;
  s.index = b;
  const auto reject = [&](Fault fault) {
    Sequence empty;
    empty.index = b;
    empty.fault = fault;
    return empty;
  };

  int64_t queries, past, total;
  if (in.layout == Layout::kDense) {
    total = int64_t{in.last_key[b]} + 1;
    queries = in.queries ? in.queries[b] : in.first_prompt ? total : in.padded_queries;
    past = total - queries;
    s.first_token = b * in.padded_queries;
    s.first_slot = b * p.paging.slots_per_sequence;
    if (queries < 0 || queries > in.padded_queries) {
      return reject(in.queries ? Fault::kQueries : Fault::kTotal);
    }
  } else {
    s.first_token = in.query_offsets[b];
    queries = int64_t{in.query_offsets[b + 1]} - s.first_token;
    if (in.layout == Layout::kPaged) {
      past = in.past[b];
      total = in.keys ? in.keys[b] : past + queries;
    } else {
      s.first_slot = in.key_offsets[b];
      total = int64_t{in.key_offsets[b + 1]} - s.first_slot;
      past = in.past ? in.past[b] : total - queries;
      if (!is_ordered_range(in.key_offsets, b, p.paging.slots)) return reject(Fault::kKeyOffsets);
    }
    if (!is_ordered_range(in.query_offsets, b, in.tokens)) return reject(Fault::kQueryOffsets);
  }

  const bool is_shard = in.keys || in.layout == Layout::kRagged;
  if (total < 0 || total > in.total_limit) return reject(Fault::kTotal);
  if (past < (is_shard ? -kMaxPosition : 0) || past > kMaxPosition) return reject(Fault::kPast);
  s.origin = window_origin(p, static_cast<int>(past));
  if (past - s.origin > in.past_limit) return reject(Fault::kPast);
  if (p.rotary.cos && !p.rotary.position_ids && queries > 0) {
    if (past < 0 || past + queries > p.rotary.rows) return reject(Fault::kPosition);
  }
  s.queries = static_cast<int>(queries);
  s.past = static_cast<int>(past) - s.origin;
  s.total = static_cast<int>(total) - s.origin;
  return s;
}

ORTOPS_SHARED Sequence sequence_at(const Problem& p, int b) {
  const Sequence s = read_lengths(p, b);
  if (!p.rotary.cos || !p.rotary.position_ids) return s;
  bool inside = true;
  if (p.lengths.bad_positions) {
    inside = !p.lengths.bad_positions[b];
  } else {
    for (int i = 0; i < s.queries; ++i) inside &= is_table_row(p, s.first_token + i);
  }
  if (inside) return s;
  Sequence empty;
  empty.index = b;
  empty.fault = Fault::kPosition;
  return empty;
}

ORTOPS_SHARED bool owns(const Sequence& s, int token) {
  return s.first_token <= token && token < s.first_token + s.queries;
}

// The sequence that has `token` among its queries; if there is none, one that does not own it.
ORTOPS_SHARED Sequence owner_of(const Problem& p, int token) {
  const Lengths& in = p.lengths;
  if (in.batch == 0) return {};
  if (in.layout == Layout::kDense) return sequence_at(p, token / in.padded_queries);
  int b = 0;
  for (int end = in.batch; end - b > 1;) {
    const int middle = (b + end) / 2;
    (in.query_offsets[middle] <= token ? b : end) = middle;
  }
  // Only offsets out of order can mislead the search, so the first try is nearly always the last.
  for (int tried = 0; tried < in.batch; ++tried, b = b + 1 == in.batch ? 0 : b + 1) {
    if (token < in.query_offsets[b] || token >= in.query_offsets[b + 1]) continue;
    const Sequence s = sequence_at(p, b);
    if (owns(s, token)) return s;
  }
  return {};
}

// The row of the rotary tables for a sequence's query number `query`.
ORTOPS_SHARED int rotary_row(const Problem& p, const Sequence& s, int query, int axis) {
  if (!p.rotary.position_ids) return s.origin + s.past + query;
  return static_cast<int>(
      p.rotary.position_ids[int64_t{axis} * p.lengths.tokens + s.first_token + query]);
}

}  // namespace ortops
