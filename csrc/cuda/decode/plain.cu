#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode(const Params& p, Streaming streaming, SplitPlan& schedule, const Context& on) {
  if (p.key.scaling == Scaling::kPerGroup) return launch_decode_grouped(p, streaming, schedule, on);
  if (p.key.format != p.format) return launch_decode_scaled(p, streaming, schedule, on);
  if (1 << schedule.tile_rows_log2 == 8) return launch_decode_of<8>(p, streaming, schedule, on);
  launch_decode_of<16>(p, streaming, schedule, on);
}

}  // namespace ortops::cuda
