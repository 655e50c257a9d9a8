// A short prompt waits for code to be fetched, and code that it only jumps over slows it too. A job
// without the rarer features therefore gets a lean kernel, which is compiled without them.
#pragma once

#include "cuda/kernels.h"
#include "cuda/ptx/sm80.cuh"

namespace ortops::cuda {

inline bool is_lean(const Job& p) {
  return p.group_size % 4 == 0 && !p.rotary.interleaved && p.rotary.offset == 0 &&
         p.mask.span_count == 0 && p.softcap == 0.f && !p.sinks && !p.zero_sink && !p.lse;
}

// The same job, but with what `is_lean` found as constants. The copy costs nothing: the compiler
// still reads the other members from the kernel's parameters.
template <bool kIsLean>
ORTOPS_DEVICE decltype(auto) as_known(const Job& job) {
  if constexpr (kIsLean) {
    Job p = job;
    p.group_size &= ~3;
    p.rotary.interleaved = false;
    p.rotary.offset = 0;
    p.mask.span_count = 0;
    p.softcap = 0.f;
    p.sinks = nullptr;
    p.zero_sink = false;
    p.lse = nullptr;
    return p;
  } else {
    return job;
  }
}

}  // namespace ortops::cuda
