#include "cuda/decode/kernel.cuh"

namespace ortops::cuda {

void launch_decode_grouped(const Params& p, Streaming streaming, SplitPlan& schedule,
                           const Context& on) {
  if (p.key.format == Format::kUInt4) {
    launch_decode_of<8, Format::kUInt4, Format::kUInt4>(p, streaming, schedule, on);
  } else if (p.value.format == Format::kUInt4) {
    launch_decode_of<8, Format::kUInt8, Format::kUInt4>(p, streaming, schedule, on);
  } else {
    launch_decode_of<8, Format::kUInt8, Format::kUInt8>(p, streaming, schedule, on);
  }
}

}  // namespace ortops::cuda
