// The tile sizes of the kernels that split keys, and the problems that each takes.
#pragma once

#include "cuda/operands.h"

namespace ortops::cuda {

// Keys that an SM starts on their way to L2 while the previous kernel ends.
constexpr int kPrefetchedKeys = 256;

namespace decode {

constexpr int kChunkKeys = 32;

// Codes of 3, 5 and 6 bits are unpacked in shared memory, to the next power of two.
ORTOPS_SHARED constexpr int container_bits(Format format) {
  const int bits = bits_of(format);
  return bits == 3 ? 4 : bits == 5 || bits == 6 ? 8 : bits;
}

// ldmatrix needs rows of two 16-byte chunks.
constexpr int least_head_dim(Format format) { return container_bits(format) == 2 ? 128 : 64; }

// More rows than the registers hold go to several blocks, which share L2's copy of the keys.
constexpr int most_rows(int head_dim, Format format) {
  return head_dim <= 128 && bits_of(format) == 16 ? 16 : 8;
}

struct Shape {
  int head_dim;
  int rows;
  Format key, value;
  bool has_groups;

  // In a warp's tile.
  constexpr int keys() const { return head_dim * container_bits(key) >= 2048 ? 16 : 32; }

  // Each group has its parameters as stored, up to 8 bytes, and 4 more once converted.
  constexpr int tile_bytes(Format format) const {
    const int parameters = has_groups ? head_dim / kSmallestGroup * 12 : 0;
    return keys() * (head_dim * container_bits(format) / 8 + parameters);
  }

  // A warp's softmax state takes the place of its tiles.
  constexpr int warp_bytes() const {
    return round_up(greater(tile_bytes(key) + tile_bytes(value), rows * (head_dim + 4) * 4), 128);
  }

  // Rows are padded against bank conflicts, and K's scale follows them.
  constexpr int query_bytes() const { return rows * (head_dim + 8) * 2 + 128; }

  // Where they suffice, fewer than a block could have: other blocks then fit beside it.
  constexpr int registers() const {
    if (head_dim > 128 || rows > 8) return has_groups || head_dim > 256 ? 255 : 208;
    return has_groups ? 168 : bits_of(key) == 4 ? 136 : 128;
  }

  constexpr int smem_bytes(int warps) const { return query_bytes() + warps * warp_bytes(); }
};

inline Shape shape_for(const Problem& p, int64_t wanted_rows) {
  const int dim = greater(padded_head_dim(widest(p)), least_head_dim(p.key.format));
  return {dim, wanted_rows > 8 ? most_rows(dim, p.key.format) : 8, p.key.format, p.value.format,
          p.key.scaling == Scaling::kPerGroup};
}

inline bool can_read(const Problem& p, const Cache& cache) {
  const int bits = bits_of(cache.format), container = container_bits(cache.format);
  if (cache.scaling != Scaling::kPerGroup) {
    return is_aligned(cache) && (is_plain(p, cache) || cache.format != Format::kFloat8E5M2);
  }
  // Unpacking takes 32 codes at a time, and a register of codes must lie in one group.
  const bool has_words = bits == container
                             ? is_aligned(cache)
                             : cache.width % 32 == 0 && is_aligned(cache, bits % 2 ? 4 : 8);
  return has_words && has_whole_groups(cache, greater(32 / container, 8)) &&
         (cache.groups == 1 || cache.group_size >= kSmallestGroup);
}

// It is built for K and V of one format, and for 8-bit K beside 4-bit V.
inline bool can_implement(const Problem& p, const Device& device) {
  const Cache &key = p.key, &value = p.value;
  const bool is_built =
      (key.scaling == Scaling::kPerGroup) == (value.scaling == Scaling::kPerGroup) &&
      (key.format == value.format ||
       (key.format == Format::kUInt8 && value.format == Format::kUInt4));
  return has_16_bit_chunks(p) && widest(p) <= 512 && is_built && can_read(p, key) &&
         can_read(p, value) && !p.key_tail.data && device.fits(shape_for(p, 8).smem_bytes(2));
}

}  // namespace decode

namespace mla {

constexpr int kHeadDim = 576;
constexpr int kValueDim = 512;
constexpr int kRows = 64;
constexpr int kKeys = 64;
constexpr int kStages = 2;
constexpr int kWarps = 8;

// Q, the stages of K, the probabilities with their rescaling factors, and the alignment.
constexpr int kSmemBytes =
    2 * (kRows + kStages * kKeys) * kHeadDim + 2 * kRows * kKeys + 1024 + kTileAlignment;

// Narrower latent heads would pad to more than twice their work.
inline bool can_implement(const Problem& p, const Device& device) {
  return device.has_wgmma && p.latent && has_16_bit_chunks(p) && 256 < p.head_size &&
         p.head_size <= kHeadDim && p.value_size <= kValueDim && is_readable_by_run(p) &&
         device.fits(kSmemBytes);
}

}  // namespace mla

namespace generic {

constexpr int kRows = 8;
constexpr int kKeys = 32;
constexpr int kMostWarps = 4;

// In floats. Q is [channel][row]. Each warp then has a block of keys, their weights, and its state.
struct SmemLayout {
  static constexpr int kScratch = kKeys * (32 + 1) + kKeys * kRows;
  int queries, state_width, warp;

  ORTOPS_SHARED explicit SmemLayout(const Problem& p)
      : queries(round_up(p.head_size, 32) * kRows),
        state_width(round_up(p.value_size, 32)),
        warp(kScratch + kRows * (state_width + 4)) {}

  int bytes(int warps) const { return (queries + warps * warp) * sizeof(float); }
};

}  // namespace generic
}  // namespace ortops::cuda
