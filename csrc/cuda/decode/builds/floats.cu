// The decode kernel for groups of small floats.

#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_floats(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                          const Context& on) {
  launch_decode_among<true, Format::kFloat4E2M1, Format::kFloat8E4M3, Format::kFloat8E5M2>(
      p, plan, schedule, on);
}

}  // namespace ortops::cuda
