#include "cuda/decode.cuh"

namespace ortops::cuda {

void launch_decode(const Job& p, Streaming streaming, Split& split, const Context& on) {
  if (p.key.scaling == Scaling::kPerGroup) return launch_decode_grouped(p, streaming, split, on);
  if (p.key.format != p.format) return launch_decode_scaled(p, streaming, split, on);
  if (1 << split.tile_rows_log2 == 8) return launch_decode_of<8>(p, streaming, split, on);
  launch_decode_of<16>(p, streaming, split, on);
}

}  // namespace ortops::cuda
