// Dequantizes a block of keys into a tile, with no memory beyond the tile's own. A thread copies a
// run of 32 codes and their groups' parameters to where the run's values belong, and later converts
// them in place.
#pragma once

#include "cuda/common/dequantize.cuh"
#include "cuda/common/smem_tile.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {

// kThreads consecutive threads call each method. Each has one row, and shares it with its
// neighbour.
template <class T, int kKeys, int kColumns, int kThreads>
class CodeRuns {
 public:
  ORTOPS_DEVICE CodeRuns(const Cache& cache, int head, Tile<T, kKeys, kColumns>& tile)
      : cache_(cache), head_(head), tile_(tile) {}

  ORTOPS_DEVICE static int own_row() { return threadIdx.x / 2 % kKeys; }

  // A row without a slot gets zeros, which are finite in every format.
  ORTOPS_DEVICE void copy(int slot) const {
    const bool valid = slot != kNoSlot;
    const int bits = bits_of(cache_.format), row_bytes = cache_.width * bits / 8;
    const bool by_chunk =
        ((bits * 4 | row_bytes | cache_.slot_stride | cache_.head_stride) & 15) == 0;
    const uint8_t* codes = ptx::summed(cache_.row(max(slot, 0), head_));
    const uint8_t* groups = static_cast<const uint8_t*>(cache_.group_params) +
                            cache_.group_index(max(slot, 0), head_, 0) * cache_.parameter_bytes();
    if (by_chunk) {
      for_each_run<kMostRuns>([&](unsigned channel) {
        const int at = channel / 8 * bits;
        ptx::copy_async(chunk(channel, 0), codes + at, valid);
        if (bits == 8)
          ptx::copy_async(chunk(channel, 1), codes + at + 16, valid && at + 16 < row_bytes);
      });
    } else {
#pragma unroll 1
      for (int byte = 0; byte < bits * 4; byte += 4) {
        for_each_run<kMostRuns>([&](unsigned channel) {
          const int at = channel / 8 * bits + byte;
          ptx::copy_async<4>(chunk(channel, byte / 16) + byte % 16, codes + at,
                             valid && at < row_bytes);
        });
      }
    }
#pragma unroll 1
    for (int half = 0; cache_.group_params && half <= has_two_groups(); ++half) {
      const auto copy_parameters = [&](auto size) {
        for_each_run<kMostRuns>([&](unsigned channel) {
          const int group = cache_.group_of(min(channel + half * kSmallestGroup, cache_.width - 1));
          ptx::copy_async<size.value>(chunk(channel, 2) + half * 8, groups + group * size.value,
                                      valid);
        });
      };
      cache_.has_half_params ? copy_parameters(Int<4>{}) : copy_parameters(Int<8>{});
    }
  }

  // After this thread's copies have landed.
  ORTOPS_DEVICE void convert() const {
    const int bits = bits_of(cache_.format);
    if (bits > 8) return;
    const ChunkReader reader(cache_, head_);
    if (bits == 8) return convert_as<8>(reader);
    if (bits == 4) return convert_as<4>(reader);
    if (bits == 2) return convert_as<2>(reader);
    if (bits == 3) return convert_as<3>(reader);
    bits == 5 ? convert_as<5>(reader) : convert_as<6>(reader);
  }

 private:
  static_assert(kThreads % (2 * kKeys) == 0);

  static constexpr int kStep = kThreads / kKeys * kRunCodes, kMostRuns = ceil_div(kColumns, kStep);

  template <int kUnrolled, class Visit>
  ORTOPS_DEVICE void for_each_run(Visit visit) const {
    // Without `keep`, what follows from each run would be hoisted out of the main loop, and
    // spilled.
    const int first =
        ptx::keep(threadIdx.x % kThreads / (2 * kKeys) * 2 + threadIdx.x % 2) * kRunCodes;
#pragma unroll kUnrolled
    for (int i = 0; i < kMostRuns; ++i) {
      if (first + i * kStep < cache_.width) visit(first + i * kStep);
    }
  }

  ORTOPS_DEVICE bool has_two_groups() const { return !has_whole_groups(cache_, kRunCodes); }

  // The address of the i-th chunk of the run that begins at `channel`.
  ORTOPS_DEVICE uint32_t chunk(unsigned channel, int i) const {
    return tile_.address() + (tile_.offset(own_row(), channel * sizeof(T) / 16) ^ i * 16);
  }

  template <int kBits>
  ORTOPS_DEVICE void convert_as(const ChunkReader& reader) const {
    for_each_run<1>([&](unsigned channel) {
      uint32_t words[3][4];  // two chunks of codes, and one of parameters
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (i != 1 || kBits > 4) ptx::load_shared(words[i], chunk(channel, i));
      }
      const float4 stored = bit_cast<float4>(words[2]);
      const Affine maps[] = {reader.affine({stored.x, stored.y}),
                             reader.affine(has_two_groups() ? float2{stored.z, stored.w}
                                                            : float2{stored.x, stored.y})};
      float x[kRunCodes];
#pragma unroll
      for (int i = 0; i < kRunCodes; ++i) {
        const int low = i * kBits / 32, high = ((i + 1) * kBits - 1) / 32;
        const uint32_t on_top = __funnelshift_l(low < high ? words[low / 4][low % 4] : 0,
                                                words[high / 4][high % 4], -(i + 1) * kBits & 31);
        x[i] = reader.value(on_top, maps[i / kSmallestGroup]);
      }
      reader.scale_channels(channel, x);
#pragma unroll
      for (int c = 0; c < kRunCodes * sizeof(T) / 16; ++c) {
        const float* own = x + c * 16 / sizeof(T);
        uint32_t values[4];
#pragma unroll
        for (int w = 0; w < 4; ++w)
          values[w] =
              sizeof(T) == 2 ? pack<T>(own[2 * w], own[2 * w + 1]) : __float_as_uint(own[w]);
        ptx::store_shared(chunk(channel, c), values);
      }
    });
  }

  const Cache& cache_;
  const int head_;
  Tile<T, kKeys, kColumns>& tile_;
};

}  // namespace ortops::cuda
