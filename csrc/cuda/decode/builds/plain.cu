// The decode kernel for unquantized caches, and the choice among its other builds.

#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                   const Context& on) {
  const Format format = p.key.format;
  if (format == p.format)
    return launch_decode_of<Format::kFloat16, Format::kFloat16, false>(p, plan, schedule, on);
  if (p.key.scaling != Scaling::kPerGroup) return launch_decode_scaled(p, plan, schedule, on);
  if (!is_unsigned(format)) return launch_decode_floats(p, plan, schedule, on);
  if (decode::container_bits(format) != bits_of(format))
    return launch_decode_packed(p, plan, schedule, on);
  launch_decode_grouped(p, plan, schedule, on);
}

}  // namespace ortops::cuda
