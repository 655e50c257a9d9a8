// The decode kernel for groups of integers that straddle bytes.

#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_packed(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                          const Context& on) {
  launch_decode_among<true, Format::kUInt3, Format::kUInt5, Format::kUInt6>(p, plan, schedule, on);
}

}  // namespace ortops::cuda
