// Turns a fault in the lengths into an error that names the input and its value.
#include <stdexcept>
#include <string>

#include "attention/lengths.h"
#include "cpu/steps.h"

namespace ortops::cpu {
namespace {

using std::to_string;

std::string entry(const char* name, const int32_t* values, int b) {
  return "input '" + std::string(name) + "' is " + to_string(values[b]) + " at index " +
         to_string(b);
}

std::string offsets_fault(const char* name, const int32_t* offsets, int b, int limit) {
  return entry(name, offsets, b) + " and " + to_string(offsets[b + 1]) +
         " after it; expected a running sum that never falls, from 0 to at most the " +
         to_string(limit) + " tokens";
}

std::string position_fault(const Problem& p, int b) {
  const std::string rows = "the " + to_string(p.rotary.rows) + " rows of 'cos_cache'";
  const Lengths& in = p.lengths;
  if (!p.rotary.position_ids) {
    const char* starts = in.layout == Layout::kDense ? "query_starts" : "past_seqlens";
    return (in.past ? entry(starts, in.past, b * in.past_stride)
                    : entry("seqlens_k", in.last_key, b)) +
           "; expected the positions of its new tokens to be within " + rows;
  }
  int token = read_lengths(p, b).first_token;
  while (is_table_row(p, token)) ++token;
  std::string ids;
  for (int axis = 0; axis < p.rotary.axes; ++axis) {
    ids += (axis ? ", " : "") + to_string(p.rotary.position_ids[int64_t{axis} * in.tokens + token]);
  }
  return "input 'position_ids' is " + ids + " for token " + to_string(token) +
         "; expected one of " + rows;
}

std::string dense_fault(const Problem& p, int b, Fault fault) {
  const Lengths& in = p.lengths;
  if (fault == Fault::kQueries) {
    return entry("query_seqlens", in.queries, b) + "; expected 0 to the " +
           to_string(in.padded_queries) + " tokens of 'query'";
  }
  if (in.past && fault == Fault::kPast) {
    return entry("query_starts", in.past, b * in.past_stride) +
           "; expected a magnitude of at most " + to_string(kMaxPosition);
  }
  const int queries = in.queries ? in.queries[b] : in.padded_queries;
  const int least = in.queries && !in.past ? queries : 0;
  const int64_t most = in.window_rows
                           ? in.total_limit
                           : lesser<int64_t>(in.total_limit, int64_t{in.past_limit} + queries);
  return entry("seqlens_k", in.last_key, b) + "; expected the sequence's length minus one, from " +
         to_string(least - 1) + " to " + to_string(most - 1) +
         " (what 'total_sequence_length', the cache, and any 'attention_bias' or 'key_mask' hold)";
}

std::string packed_fault(const Problem& p, int b, Fault fault) {
  const Lengths& in = p.lengths;
  const bool ragged = in.layout == Layout::kRagged;
  const std::string capacity = "the " + to_string(in.total_limit) + " that 'block_table' can map";
  if (fault == Fault::kQueryOffsets) {
    return offsets_fault(ragged ? "cumulative_query_length" : "cumulative_sequence_length",
                         in.query_offsets, b, in.tokens);
  }
  if (fault == Fault::kKeyOffsets) {
    return offsets_fault("cumulative_key_length", in.key_offsets, b, p.paging.slots);
  }
  if (in.keys && fault == Fault::kTotal) {
    return entry("kv_seqlens", in.keys, b) + "; expected 0 to " + capacity;
  }
  if (ragged || in.keys) {
    return entry(ragged ? "query_starts" : "past_seqlens", in.past, b) +
           "; expected a magnitude of at most " + to_string(kMaxPosition);
  }
  return entry("past_seqlens", in.past, b) + "; expected 0 or more, and with its " +
         to_string(in.query_offsets[b + 1] - in.query_offsets[b]) + " new tokens at most " +
         capacity;
}

bool has_bad_id(const Problem& p, const Sequence& s) {
  if (!p.rotary.cos || !p.rotary.position_ids) return false;
  for (int query = 0; query < s.queries; ++query) {
    if (!is_table_row(p, s.first_token + query)) return true;
  }
  return false;
}

}  // namespace

void check_lengths(const Problem& p) {
  for (int b = 0; b < p.lengths.batch; ++b) {
    const Sequence s = read_lengths(p, b);
    const Fault fault = has_bad_id(p, s) ? Fault::kPosition : s.fault;
    if (fault == Fault::kNone) continue;
    if (fault == Fault::kPosition) throw std::invalid_argument(position_fault(p, b));
    const bool dense = p.lengths.layout == Layout::kDense;
    throw std::invalid_argument(dense ? dense_fault(p, b, fault) : packed_fault(p, b, fault));
  }
}

}  // namespace ortops::cpu
