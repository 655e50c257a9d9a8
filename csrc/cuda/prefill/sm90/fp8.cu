// The e4m3 builds of Hopper's prefill kernel, and the copy of K and V that they read.

#include "cuda/prefill/sm90/kernel.cuh"

namespace ortops::cuda {
namespace {

using namespace sm90;

constexpr int kRunKeys = 32;

// The key that a lane's accumulators hold where an e4m3 operand has its k-th, among 16.
ORTOPS_DEVICE constexpr int key_at(int k) { return k / 4 * 2 + k % 4 / 2 * 8 + k % 2; }

// Word `column` of each of a run's keys, and zeros for the hidden ones.
ORTOPS_DEVICE void load_column(const Cache& cache, int head, int column, int own_slot,
                               uint32_t (&words)[kRunKeys]) {
#pragma unroll
  for (int key = 0; key < kRunKeys; ++key) {
    const int slot = __shfl_sync(kAllLanes, own_slot, key);
    const bool real = slot != kNoSlot && column * 4 < cache.width;
    words[key] = real ? reinterpret_cast<const uint32_t*>(cache.row(slot, head))[column] : 0;
  }
}

// A warp takes a run of keys of one head, and each lane four channels. K goes to consecutive slots.
// V is transposed to (block, head, channel, key), since wgmma wants the keys of an e4m3 operand in
// a row.
__global__ void gather_kernel(const __grid_constant__ Params p,
                              const __grid_constant__ WorkList work) {
  ptx::begin_kernel();
  // The softmax needs a positive scale, so K takes the sign.
  const uint32_t signs = has_query_codes(p) && code_product_scale(p) < 0.f ? 0x80808080 : 0;
  const unsigned warp = thread_in_grid() / 32, warps = threads_in_grid() / 32;
  for_each_listed_sequence(work, [&](const WorkTile& tile) {
    const Sequence s = tile.sequence;
    const KeyRange in_use = keys_in_use(p, s), keys = copied_keys(p, work, s);
    // Neighbouring slots go to neighbouring warps, across sequences too.
    const unsigned before = unsigned(tile.first_slot + keys.begin) / kRunKeys * p.kv_heads % warps;
    for (unsigned i = (warp + warps - before) % warps; i < keys.size() / kRunKeys * p.kv_heads;
         i += warps) {
      const int head = i % p.kv_heads, first_key = keys.begin + i / p.kv_heads * kRunKeys;
      const int key = first_key + lane_index(), first_slot = tile.first_slot + first_key;
      const int slot = in_use.contains(key) ? read_slot(p, s, key) : kNoSlot;
      for (int column = lane_index(); (column & -32) * 4 < widest(p); column += 32) {
        uint32_t k[kRunKeys], v[kRunKeys];
        load_column(p.key, head, column, slot, k);
        load_column(p.value, head, column, slot, v);
#pragma unroll
        for (int j = 0; j < kRunKeys; ++j) {
          if (column * 4 < p.head_size)
            reinterpret_cast<uint32_t*>(work.key.row(first_slot + j, head))[column] = k[j] ^ signs;
        }
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int byte = e / 2, half = e % 2 * 16, pick = byte * 0x11 + 0x40;
          const auto pair = [&](int at) {
            return __byte_perm(v[half + key_at(at)], v[half + key_at(at + 1)], pick);
          };
          Chunk chunk;
#pragma unroll
          for (int w = 0; w < 4; ++w)
            chunk.pairs[w] = __byte_perm(pair(4 * w), pair(4 * w + 2), 0x5410);
          const int64_t row =
              int64_t{first_slot / kFp8Keys * p.kv_heads + head} * p.value_size + column * 4 + byte;
          if (column * 4 < p.value_size)
            store_chunk(work.value.data + row * kFp8Keys + first_slot % kFp8Keys + half, chunk);
        }
      }
    }
  });
}

}  // namespace

void launch_prefill_sm90_fp8(const Params& p, const WorkList& work, const Context& on) {
  launch(gather_kernel, cover(int64_t{work.scratch_slots} * p.kv_heads, on, 128), on, p, work);
  with_type(p.format, [&](auto type) {
    with_constant<128, 256>(shape_for(p, true).head_dim, [&](auto head_dim) {
      constexpr int kHeadDim = head_dim.value;
      const int blocks = work.scratch_slots / kFp8Keys * p.kv_heads;
      const CacheMap values{make_map<Float8>(work.value.data, kFp8Keys,
                                             {p.value_size, kFp8Keys, kHeadDim},
                                             {blocks, p.value_size * kFp8Keys, 1})};
      with_traits<kHeadDim == 128 ? kCommon : 0>(p, [&](auto traits) {
        launch_prefill<Block<decltype(type), Float8, kHeadDim, 128, traits.value>>(p, work, values,
                                                                                   on);
      });
    });
  });
}

}  // namespace ortops::cuda
