#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_scaled(const Params& p, Streaming streaming, SplitPlan& schedule,
                          const Context& on) {
  if (p.key.format == Format::kInt8) {
    launch_decode_of<8, Format::kInt8, Format::kInt8>(p, streaming, schedule, on);
  } else if (p.key.format == Format::kInt4) {
    launch_decode_of<8, Format::kInt4, Format::kInt4>(p, streaming, schedule, on);
  } else {
    launch_decode_of<8, Format::kFloat8E4M3, Format::kFloat8E4M3>(p, streaming, schedule, on);
  }
}

}  // namespace ortops::cuda
