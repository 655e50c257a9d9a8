// The prologue's and the epilogue's further steps when the GEMMs run on e4m3.
#pragma once

#include "cuda/common/smem_tile.cuh"
#include "cuda/prefill/epilogue.cuh"

namespace ortops::cuda::sm90 {

// Whether Q comes as e4m3 already.
ORTOPS_DEVICE bool has_query_codes(const Params& p) { return p.query_format != p.format; }

// From the product of a code of such a Q and one of K to a dot product.
ORTOPS_DEVICE float code_product_scale(const Params& p) {
  return (p.query_code_scale ? *p.query_code_scale : 1.f) * p.key.fixed_scale(0, 0);
}

// Multiplies kCount rows by K's scales and rounds them to e4m3 in place, each row with the scale
// that takes its largest magnitude to 448. `scales` gets the factors from products to scores.
template <int kCount, class T, int kRows, int kHeadDim>
ORTOPS_DEVICE void quantize_queries(const Params& p, int kv_head, int first_row,
                                    Tile<T, kRows, kHeadDim>& queries, float (&scales)[kRows]) {
  constexpr int kOwn = kHeadDim / 8;  // channels of a lane, in runs of 16
  constexpr float kLeast = 1e-30f;    // a scale of 0 would turn a masked score into NaN
  const int lane = lane_index() % 8;
  __syncwarp();
  if (has_query_codes(p)) {
    if (lane_index() < kCount)
      scales[first_row + lane_index()] = fmaxf(fabsf(code_product_scale(p)) * p.scale, kLeast);
    return;
  }
#pragma unroll 1
  for (int row = first_row + lane_index() / 8; row < first_row + kCount; row += 4) {
    float x[kOwn], top = kLeast;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int channel = i / 16 * 128 + lane * 16 + i % 16;
      const Chunk chunk =
          *reinterpret_cast<const Chunk*>(queries.at(row, i / 16 * 16 + lane * 2 + i / 8 % 2));
      x[i] = channel_of<T>(chunk, i % 8) *
             p.key.fixed_scale(kv_head, lesser(channel, p.head_size - 1));
      top = fmaxf(top, fabsf(x[i]));
    }
    const float scale = lane_max(top, 1, 8) / largest_of(Format::kFloat8E4M3),
                inverse = 1.f / scale;
    __syncwarp();
    const auto pair = [&](int i) { return float2{x[i] * inverse, x[i + 1] * inverse}; };
#pragma unroll
    for (int run = 0; run < kOwn / 16; ++run) {
      Chunk codes;
#pragma unroll
      for (int w = 0; w < 4; ++w)
        codes.pairs[w] = pack_float8(pair(run * 16 + w * 4), pair(run * 16 + w * 4 + 2));
      store_chunk(queries.at(row, run * 8 + lane), codes);
    }
    if (lane == 0) scales[row] = fmaxf(scale * p.scale, kLeast);
  }
}

// Applies V's scales, and the scale of a float8 output.
template <int kBlocks>
ORTOPS_DEVICE void scale_output(const Params& p, int kv_head, float (&o)[kBlocks][4],
                                float (&factors)[2]) {
  const bool per_channel = p.value.scaling == Scaling::kPerChannel;
  const float code =
      p.output_format != p.format && p.output_code_scale ? *p.output_code_scale : 1.f;
  const float common = code == 0.f ? 0.f : __fdividef(per_channel ? 1.f : *p.value.scale, code);
  factors[0] *= common;
  factors[1] *= common;
  if (!per_channel) return;
  const float* scales = p.value.scale + kv_head * p.value_size;
  for_each_element(o, [&](float& value, int, int column) {
    value *= scales[lesser(column + lane_index() % 4 * 2, p.value_size - 1)];
  });
}

template <class T>
struct StoreChunkOrCodes {
  ORTOPS_DEVICE void operator()(const Params& p, bool valid, int64_t index,
                                const Chunk& chunk) const {
    if (p.output_format == p.format) return StoreChunk()(p, valid, index, chunk);
    const auto codes = [&](int w) {
      const float2 low = unpack<T>(chunk.pairs[2 * w]), high = unpack<T>(chunk.pairs[2 * w + 1]);
      return p.output_format == Format::kFloat8E4M3 ? pack_float8(low, high)
                                                    : pack_float8(low, high, __NV_E5M2);
    };
    ptx::store_global_if(valid, static_cast<uint8_t*>(p.output) + index, uint2{codes(0), codes(1)});
  }
};

}  // namespace ortops::cuda::sm90
