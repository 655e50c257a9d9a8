// The one reader of the length inputs. The CPU turns a fault into an error; the GPU skips the
// sequence and gives it NaN.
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
  return total - p.mask.left -
         static_cast<int>(uint32_t(total - rows - 1) % (rows - p.mask.left + 1));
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

// Axes past the last repeat it.
ORTOPS_SHARED int64_t position_id(const Problem& p, int token, int axis) {
  return p.rotary.position_ids[int64_t{lesser(axis, p.rotary.axes - 1)} * p.lengths.tokens + token];
}

ORTOPS_SHARED bool is_table_row(const Problem& p, int token) {
  bool inside = true;
  // A fixed count, so that a GPU overlaps the loads.
  for (int axis = 0; axis < kMostAxes; ++axis)
    inside &= p.rotary.has_row(position_id(p, token, axis));
  return inside;
}

ORTOPS_SHARED Sequence rejected(int b, Fault fault) {
  Sequence empty;
  empty.index = b;
  empty.fault = fault;
  return empty;
}

// It does not check the values of `position_ids`, since a bad one spoils only its own token.
ORTOPS_SHARED Sequence read_lengths(const Problem& p, int b) {
  const Lengths& in = p.lengths;
  Sequence s;
  s.index = b;
  // No early returns: on a GPU, branches here would be most of a short kernel's prologue.
  const auto expect = [&](bool holds, Fault fault) {
    s.fault = (s.fault == Fault::kNone) & !holds ? fault : s.fault;
  };

  // Unsigned, so that wild values wrap; each is checked before another is derived from it.
  uint32_t queries, past, total;
  if (in.layout == Layout::kDense) {
    total = in.last_key ? in.last_key[b] + 1u : in.total_limit;
    // A row with fewer keys than the step has tokens is a first prompt, padded on the right.
    queries =
        in.queries ? in.queries[b] : lesser<uint32_t>(in.padded_queries, in.past ? ~0u : total);
    past = in.past ? in.past[b * in.past_stride] : total - queries;
    s.first_token = b * in.padded_queries;
    s.first_slot = b * p.paging.slots_per_sequence;
    expect(queries <= uint32_t(in.padded_queries), Fault::kQueries);
  } else {
    s.first_token = in.query_offsets[b];
    queries = uint32_t(in.query_offsets[b + 1]) - s.first_token;
    if (in.layout == Layout::kPaged) {
      past = in.past[b];
      total = in.keys ? in.keys[b] : past + queries;
    } else {
      s.first_slot = in.key_offsets[b];
      total = uint32_t(in.key_offsets[b + 1]) - s.first_slot;
      past = in.past ? in.past[b] : total - queries;
      expect(is_ordered_range(in.key_offsets, b, p.paging.slots), Fault::kKeyOffsets);
    }
    expect(is_ordered_range(in.query_offsets, b, in.tokens), Fault::kQueryOffsets);
  }

  const bool is_shard =
      in.layout == Layout::kPaged ? in.keys != nullptr : in.past || in.key_offsets;
  const uint32_t below_zero = is_shard ? kMaxPosition : 0;
  expect(total <= uint32_t(in.total_limit), Fault::kTotal);
  expect(past + below_zero <= kMaxPosition + below_zero, Fault::kPast);
  s.origin = s.fault == Fault::kNone ? window_origin(p, past) : 0;
  s.queries = queries;
  s.past = past - s.origin;
  s.total = total - s.origin;
  expect(s.past <= in.past_limit, Fault::kPast);
  const bool in_tables = (s.past >= 0) & (past + queries <= uint32_t(p.rotary.rows));
  expect(in_tables | (queries == 0) | !p.rotary.cos | (p.rotary.position_ids != nullptr),
         Fault::kPosition);
  return s.fault == Fault::kNone ? s : rejected(b, s.fault);
}

ORTOPS_SHARED int position_of(const Sequence& s, int query) { return s.origin + s.past + query; }

ORTOPS_SHARED bool owns(const Sequence& s, int token) {
  return s.first_token <= token && token < s.first_token + s.queries;
}

// The sequence that has `token` among its queries; if there is none, one that does not own it.
ORTOPS_SHARED Sequence owner_of(const Problem& p, int token) {
  const Lengths& in = p.lengths;
  if (in.batch == 0) return {};
  const bool dense = in.layout == Layout::kDense;
  int b = dense ? static_cast<unsigned>(token) / in.padded_queries : 0;
  ORTOPS_ROLLED
  for (int end = in.batch; !dense && end - b > 1;) {
    const int middle = (b + end) / 2;
    (in.query_offsets[middle] <= token ? b : end) = middle;
  }
  // Only offsets out of order can mislead the search, so the first try is nearly always the last.
  ORTOPS_ROLLED
  for (int tried = 0; tried < in.batch; ++tried, b = b + 1 == in.batch ? 0 : b + 1) {
    if (!dense && (token < in.query_offsets[b] || token >= in.query_offsets[b + 1])) continue;
    const Sequence s = read_lengths(p, b);
    if (dense || owns(s, token)) return s;
  }
  return {};
}

// Of a token that no sequence owns: whether it is padding. If not, a fault has orphaned it.
ORTOPS_SHARED bool is_padding(const Problem& p, int token) {
  const Lengths& in = p.lengths;
  if (in.batch == 0) return true;
  if (in.layout == Layout::kDense) {
    const int b = unsigned(token) / in.padded_queries;
    if (!in.queries) return read_lengths(p, b).fault == Fault::kNone;
    return uint32_t(in.queries[b]) <= uint32_t(token - b * in.padded_queries);
  }
  const int32_t* offsets = in.query_offsets;
  return (token < offsets[0] && is_ordered_range(offsets, 0, in.tokens)) ||
         (token >= offsets[in.batch] && is_ordered_range(offsets, in.batch - 1, in.tokens));
}

// The row of the rotary tables for a sequence's query number `query`.
ORTOPS_SHARED int rotary_row(const Problem& p, const Sequence& s, int query, int axis) {
  if (!p.rotary.position_ids) return position_of(s, query);
  return static_cast<int>(position_id(p, s.first_token + query, axis));
}

}  // namespace ortops
