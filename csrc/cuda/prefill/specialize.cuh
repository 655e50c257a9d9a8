// Builds of a kernel with the rarer features compiled out.
//
// A short prompt waits for code to be fetched, and code that it only jumps over slows it too. On an
// H200 a straight run of code comes at full rate up to 32 KB, and at a third of that up to 128 KB,
// which the append and the prefill kernel share. Time short prompts after any change to either.
#pragma once

#include "cuda/params.h"
#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

// What a build may take for granted.
enum Traits : unsigned {
  kCommonPositions = 1,
  kCommonSoftmax = 2,
  kNoSoftcap = 4,
  kNoKeyMaskOrMrope = 8,
  kNoGate = 16,
  kDenseCache = 32,
  kPagedCache = 64,
  kPagedAttention = 128,  // what holds for every node of that operator
};

// Calls is(member, value) for each parameter that the traits fix.
#pragma nv_exec_check_disable
template <unsigned kTraits, class AnyParams, class Is>
ORTOPS_SHARED void apply_traits(AnyParams& p, Is is) {
  if constexpr (kTraits & kCommonPositions) {
    is(p.rotary.interleaved, false);
    is(p.rotary.offset, 0);
    is(p.mask.span_count, 0);
    is(p.query_sources, nullptr);
  }
  if constexpr (kTraits & kCommonSoftmax) {
    is(p.bias.data, nullptr);
    is(p.sinks, nullptr);
    is(p.zero_sink, false);
    is(p.lse, nullptr);
  }
  if constexpr (kTraits & kNoKeyMaskOrMrope) {
    is(p.mask.keys, nullptr);
    is(p.rotary.axes, 1);
  }
  if constexpr (kTraits & kNoSoftcap) is(p.softcap, 0.f);
  if constexpr (kTraits & kNoGate) is(p.gate.data, nullptr);
  if constexpr (kTraits & (kDenseCache | kPagedCache)) {
    is(p.lengths.layout, kTraits & kDenseCache ? Layout::kDense : Layout::kPaged);
    is(p.lengths.window_rows, 0);
    is(p.lengths.keys, nullptr);
  }
  if constexpr (kTraits & kPagedAttention) {
    is(p.lengths.layout, Layout::kPaged);
    is(p.lengths.window_rows, 0);
    is(p.mask.keys, nullptr);
    is(p.bias.data, nullptr);
    is(p.query_sources, nullptr);
  }
}

// Calls `body` with the first of these sets of traits that holds, or else with none.
template <unsigned kTraits = 0, unsigned... kOthers, class Body>
void with_traits(const Params& p, Body body) {
  bool hold = true;
  apply_traits<kTraits>(p, [&](const auto& member, auto value) { hold &= member == value; });
  if (hold) return body(std::integral_constant<unsigned, kTraits>{});
  if constexpr (kTraits != 0) with_traits<kOthers...>(p, body);
}

// The same parameters, but with the traits as constants. The copy costs nothing: the compiler still
// reads the other members from the kernel's arguments.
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
