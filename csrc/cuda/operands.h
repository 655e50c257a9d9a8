// Properties of a problem's tensors, by which each kernel's config says what it can implement.
#pragma once

#include <initializer_list>

#include "attention/problem.h"
#include "cuda/device.h"

namespace ortops::cuda {

// Most kernels are built for these head sizes, and pad the others with zeros.
ORTOPS_SHARED constexpr int padded_head_dim(int size) {
  int padded = 64;
  while (padded < size) padded *= 2;
  return padded;
}

// The padded head sizes of K and V.
struct HeadDims {
  int key, value;
};

// K of 192 beside V of 128 is DeepSeek's prefill, which would pad to a third more work.
inline HeadDims prefill_head_dims(const Problem& p) {
  if (128 < p.head_size && p.head_size <= 192 && p.value_size <= 128) return {192, 128};
  return {padded_head_dim(widest(p)), padded_head_dim(widest(p))};
}

inline bool is_aligned(std::initializer_list<const void*> pointers, int64_t bytes = 16) {
  uintptr_t bits = 0;
  for (const void* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return bits % bytes == 0;
}

inline bool is_aligned(const Tokens& tokens, int elements = 8) {
  return !tokens.data ||
         (is_aligned({tokens.data}) && (tokens.token_stride | tokens.head_stride) % elements == 0);
}

// Whether each row is whole words of so many bytes.
inline bool is_aligned(const Cache& cache, int bytes = 16) {
  return is_aligned({cache.data, cache.group_params}) &&
         (cache.slot_stride | cache.head_stride) % bytes == 0 &&
         cache.width * bits_of(cache.format) % (8 * bytes) == 0;
}

// Whether Q, the gate and the output can move in chunks of eight channels.
inline bool has_chunked_activations(const Problem& p) {
  return (p.head_size | p.value_size) % 8 == 0 && is_aligned(p.query) && is_aligned(p.gate) &&
         is_aligned({p.output});
}

inline bool has_16_bit_chunks(const Problem& p) {
  return bits_of(p.format) == 16 && has_chunked_activations(p);
}

ORTOPS_SHARED bool is_plain(const Problem& p, const Cache& cache) {
  return cache.format == p.format && cache.scaling == Scaling::kNone;
}

// Whether K and V can be copied to the tensor cores as they are.
inline bool has_plain_caches(const Problem& p) {
  return is_plain(p, p.key) && is_plain(p, p.value) && is_aligned(p.key) && is_aligned(p.value) &&
         !p.key_tail.data;
}

// Whether each run of `channels` channels lies in one group, if there are groups.
ORTOPS_SHARED bool has_whole_groups(const Cache& cache, int channels) {
  return cache.scaling != Scaling::kPerGroup || cache.groups == 1 ||
         cache.group_size % channels == 0;
}

// Whether `ChunkReader` of dequantize.cuh can read it.
inline bool is_readable_by_chunk(const Cache& cache) {
  const int word = bits_of(cache.format) > 8 ? 16 : 4;
  return cache.width % 8 == 0 && is_aligned(cache, word) && has_whole_groups(cache, 8);
}

inline bool is_readable_by_chunk(const Problem& p) {
  return is_readable_by_chunk(p.key) && is_readable_by_chunk(p.value) &&
         (!p.key_tail.data || is_readable_by_chunk(p.key_tail));
}

// The tensor-core kernels dequantize so many codes at a time, in one or two groups.
constexpr int kRunCodes = 32;
constexpr int kSmallestGroup = 16;

// Whether `TileLoader::load` can read the caches.
inline bool is_readable_by_run(const Problem& p) {
  const bool has_codes = bits_of(p.key.format) <= 8;
  return is_readable_by_chunk(p) && has_whole_groups(p.key, kSmallestGroup) &&
         has_whole_groups(p.value, kSmallestGroup) &&
         !(has_codes && p.key_tail.data && p.key.width % kRunCodes);
}

// TMA's swizzle repeats every eight rows, and a box cannot span two blocks of a paged cache.
inline bool is_readable_by_tma(const Problem& p) {
  return has_plain_caches(p) && p.paging.slots > 0 &&
         (p.lengths.layout != Layout::kPaged || p.paging.block_size % 8 == 0);
}

// Whether kvcache/append.cuh can write this format.
ORTOPS_SHARED constexpr bool can_append_by_chunk(Format format, bool has_groups) {
  return has_groups ? format == Format::kUInt4 || format == Format::kUInt8
                    : format != Format::kFloat8E5M2;
}

// Whether norm_rope.cuh can apply this norm and the rotation. It sums a norm within one warp.
inline bool can_transform_by_chunk(const Problem& p, const Norm& norm) {
  const Rotary& rotary = p.rotary;
  return (!norm.weight || widest(p) <= 512) &&
         (!rotary.cos || (rotary.pairs | rotary.offset) % 8 == 0) &&
         is_aligned({norm.weight, rotary.cos, rotary.sin});
}

}  // namespace ortops::cuda
