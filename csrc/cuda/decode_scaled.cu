#include "cuda/decode.cuh"

namespace ortops::cuda {

void launch_decode_scaled(const Job& p, Streaming streaming, Split& split, const Context& on) {
  if (p.key.format == Format::kInt8) {
    launch_decode_of<8, Format::kInt8, Format::kInt8>(p, streaming, split, on);
  } else if (p.key.format == Format::kInt4) {
    launch_decode_of<8, Format::kInt4, Format::kInt4>(p, streaming, split, on);
  } else {
    launch_decode_of<8, Format::kFloat8E4M3, Format::kFloat8E4M3>(p, streaming, split, on);
  }
}

}  // namespace ortops::cuda
