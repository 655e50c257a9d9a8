#include "cuda/decode.cuh"

namespace ortops::cuda {

void launch_decode_grouped(const Job& p, Streaming streaming, Split& split, const Context& on) {
  if (p.key.format == Format::kUInt4) {
    launch_decode_of<8, Format::kUInt4, Format::kUInt4>(p, streaming, split, on);
  } else if (p.value.format == Format::kUInt4) {
    launch_decode_of<8, Format::kUInt8, Format::kUInt4>(p, streaming, split, on);
  } else {
    launch_decode_of<8, Format::kUInt8, Format::kUInt8>(p, streaming, split, on);
  }
}

}  // namespace ortops::cuda
