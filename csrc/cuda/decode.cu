#include "cuda/decode.cuh"

namespace ortops::cuda {

void launch_decode(const Job& p, Split& split, const Context& on) {
  if (p.key.scaling == Scaling::kPerGroup) return launch_decode_grouped(p, split, on);
  if (p.key.format != p.format) return launch_decode_scaled(p, split, on);
  const int rows = 1 << split.tile_rows_log2;
  if (rows == 8) return launch_decode_of<8>(p, split, on);
  if (rows == 16) return launch_decode_of<16>(p, split, on);
  launch_decode_of<32>(p, split, on);
}

}  // namespace ortops::cuda
