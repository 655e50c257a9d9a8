// The decode kernel for groups of 2-, 4- and 8-bit integers.

#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_grouped(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                           const Context& on) {
  if (p.key.format != p.value.format)
    return launch_decode_of<Format::kUInt8, Format::kUInt4, true>(p, plan, schedule, on);
  launch_decode_among<true, Format::kUInt2, Format::kUInt4, Format::kUInt8>(p, plan, schedule, on);
}

}  // namespace ortops::cuda
