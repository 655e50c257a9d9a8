// Dequantizes the keys and values that prompts will read. A prompt reads each of them many times,
// so one pass here costs less than converting in the attention's loop.

#include "cuda/chunk.cuh"
#include "cuda/prompts.cuh"

namespace ortops::cuda {
namespace {

template <class T, Format kFormat>
ORTOPS_DEVICE Chunk read_chunk(const Cache& cache, int slot, int head, int channel) {
  constexpr int kBits = bits_of(kFormat);
  const auto word = reinterpret_cast<const CodeWord<kFormat>*>(cache.row(slot, head))[channel / 8];
  const Affine first = cache.affine(slot, head, channel);
  return make_chunk<T>([&](int i) {
    const float scale =
        cache.scaling == Scaling::kPerChannel ? cache.fixed_scale(head, channel + i) : first.scale;
    return decode(kFormat, word >> kBits * i & ((1 << kBits) - 1)) * scale + first.offset;
  });
}

template <class T>
ORTOPS_DEVICE Chunk read_any(const Cache& cache, int slot, int head, int channel) {
  const bool one_group = cache.scaling != Scaling::kPerGroup || cache.group_size % 8 == 0;
  if (one_group && reinterpret_cast<uintptr_t>(cache.data) % 8 == 0) {
    switch (cache.format) {
      case Format::kInt8:
        return read_chunk<T, Format::kInt8>(cache, slot, head, channel);
      case Format::kUInt8:
        return read_chunk<T, Format::kUInt8>(cache, slot, head, channel);
      case Format::kInt4:
        return read_chunk<T, Format::kInt4>(cache, slot, head, channel);
      case Format::kUInt4:
        return read_chunk<T, Format::kUInt4>(cache, slot, head, channel);
      case Format::kFloat8E4M3:
        return read_chunk<T, Format::kFloat8E4M3>(cache, slot, head, channel);
      default:
        break;
    }
  }
  Chunk chunk{};
#pragma unroll 1
  for (int c = channel; c < channel + 8; c += 2) {
    const uint32_t pair = pack<T>(cache.read(slot, head, c), cache.read(slot, head, c + 1));
    chunk = {{chunk.pairs[1], chunk.pairs[2], chunk.pairs[3], pair}};
  }
  return chunk;
}

// A warp for each key of each prompt in turn.
template <class T>
__global__ void __launch_bounds__(256, 4)
    stage_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts) {
  ptx::begin_kernel();
  const int warps = threads_in_grid() / 32;
  for (int t = 0; t < prompts.counters->tiles;) {
    const RowTile& longest = prompts.tiles[t];
    const Sequence s = longest.sequence;
    t += longest.first_row / prompts.tile_rows + 1;
    const KeyRange keys = keys_in_use(p, s);
    // Neighbouring slots go to neighbouring warps, across sequences too.
    const int turn = (thread_in_grid() / 32 + warps - (s.first_slot + keys.begin) % warps) % warps;
    for (int key = keys.begin + turn; key < keys.end; key += warps) {
      const int slot = read_slot(p, s, key);
      if (slot == kNoSlot) continue;
#pragma unroll 1
      for (int side = 0; side < 2; ++side) {
        const Cache& target = side ? prompts.value : prompts.key;
        const unsigned chunks = target.width / 8;
        for (unsigned i = lane_index(); i < chunks * p.kv_heads; i += 32) {
          const int head = i / chunks, channel = i % chunks * 8;
          const bool in_tail = !side && channel >= p.key.width;
          const Cache& source = side ? p.value : in_tail ? p.key_tail : p.key;
          store_chunk(target.row(s.first_slot + key, head) + channel * 2,
                      read_any<T>(source, slot, head, in_tail ? channel - p.key.width : channel));
        }
      }
    }
  }
}

}  // namespace

void launch_stage(const Job& p, const Prompts& prompts, const Context& on) {
  const int64_t warps = lesser(prompts.staged_slots, on.device.multiprocessors * 64);
  with_type(p.format, [&](auto type) {
    launch(stage_kernel<decltype(type)>, cover(warps * 32, on), on, p, prompts);
  });
}

}  // namespace ortops::cuda
