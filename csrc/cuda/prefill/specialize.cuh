// A short prompt waits for code to be fetched, and code that it only jumps over slows it too. Jobs
// without the rarer features therefore get lean kernels, which are compiled without them.
#pragma once

#include "cuda/params.h"
#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

// What a kernel may take for granted.
enum Traits : unsigned {
  kCommonPositions = 1,
  kCommonSoftmax = 2,
  kHeadsInFours = 4,
  kNoKeyMask = 8,
  kDenseCache = 16,
  kPagedCache = 32,
};

// Calls is(member, value) for each member of the job that the facts fix.
template <unsigned kTraits, class AnyJob, class Is>
ORTOPS_SHARED void apply_traits(AnyJob& p, Is is) {
  if constexpr (kTraits & kCommonPositions) {
    is(p.rotary.interleaved, false);
    is(p.rotary.offset, 0);
    is(p.mask.span_count, 0);
  }
  if constexpr (kTraits & kCommonSoftmax) {
    is(p.softcap, 0.f);
    is(p.sinks, nullptr);
    is(p.zero_sink, false);
    is(p.lse, nullptr);
  }
  if constexpr (kTraits & kHeadsInFours) is(p.group_size, p.group_size & ~3);
  if constexpr (kTraits & kNoKeyMask) is(p.mask.keys, nullptr);
  if constexpr (kTraits & (kDenseCache | kPagedCache)) {
    is(p.lengths.layout, kTraits & kDenseCache ? Layout::kDense : Layout::kPaged);
    is(p.lengths.window_rows, 0);
    is(p.lengths.keys, nullptr);
  }
}

template <unsigned kTraits>
ORTOPS_SHARED bool has_traits(const Params& p) {
  bool hold = true;
  apply_traits<kTraits>(p, [&](const auto& member, auto value) { hold &= member == value; });
  return hold;
}

// The same job, but with the facts as constants. The copy costs nothing: the compiler still reads
// the other members from the kernel's parameters.
template <unsigned kTraits>
ORTOPS_DEVICE decltype(auto) specialized(const Params& params) {
  if constexpr (kTraits != 0) {
    Params p = params;
    apply_traits<kTraits>(p, [](auto& member, auto value) { member = value; });
    return p;
  } else {
    return params;
  }
}

}  // namespace ortops::cuda
