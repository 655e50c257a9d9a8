// The decode kernel for codes with fixed scales.

#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_scaled(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                          const Context& on) {
  launch_decode_among<false, Format::kInt8, Format::kInt4, Format::kFloat8E4M3>(p, plan, schedule,
                                                                                on);
}

}  // namespace ortops::cuda
