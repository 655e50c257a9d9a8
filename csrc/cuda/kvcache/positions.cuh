// What `positions`, or in a short step `prepare`, does with `position_ids`: it finds the sequences
// that leave the rotary tables, and gathers each token's angles for the prompt kernels.
#pragma once

#include "cuda/common/norm_rope.cuh"
#include "cuda/params.h"

namespace ortops::cuda {

// Whether a thread's share of a sequence's ids has one outside the tables.
template <int kInFlight>
ORTOPS_DEVICE bool sees_bad_id(const Problem& p, const Sequence& s, int thread, int threads) {
  bool bad = false;
#pragma unroll kInFlight
  for (int i = thread; i < s.queries; i += threads) bad |= !is_table_row(p, s.first_token + i);
  return bad;
}

// The same for all the step's ids, those of padding too, so that it waits for no lengths.
ORTOPS_DEVICE bool sees_bad_id(const Problem& p, int thread, int threads) {
  constexpr int kInFlight = 6;
  const int count = p.lengths.tokens * p.rotary.axes;
  uint32_t high = 0, low = 0;
#pragma unroll 1
  for (int first = thread / 32 * 32 * kInFlight + lane_index(); first < count;
       first += kInFlight * threads) {
    const int64_t* ids = ptx::summed(p.rotary.position_ids + first);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint64_t id = i * 32 < count - first ? ids[i * 32] : 0;
      high |= id >> 32;
      low = max(low, uint32_t(id));
    }
  }
  return !p.rotary.has_row(uint64_t{high} << 32 | low);
}

// Whole warps of a block call it. Every block writes the same flags, and may then read them.
ORTOPS_DEVICE void flag_sequences(const Problem& p, uint64_t* flags, int thread, int threads) {
#pragma unroll 1
  for (int b = thread / 32; b < p.lengths.batch; b += threads / 32)
    flags[b] = __any_sync(kAllLanes, sees_bad_id<1>(p, read_lengths(p, b), lane_index(), 32));
  ptx::sync_barrier(1, threads);
}

ORTOPS_DEVICE void keep_angles(const Problem& p, const WorkList& work, int64_t token, int part,
                               const HeadPart& cos_sin) {
  const int64_t at = token * (p.rotary.pairs / 8) + part;
  store_chunk(static_cast<Chunk*>(work.cos) + at, cos_sin.chunks[0]);
  store_chunk(static_cast<Chunk*>(work.sin) + at, cos_sin.chunks[1]);
}

}  // namespace ortops::cuda
