// Copies the keys and values that a prefill kernel will read to scratch memory, in the activations'
// type. It reads each of them many times, so one pass here costs less than converting in its loop.
//
// A thread takes a share of the keys in one column: eight channels of one head of K or V.

#include "cuda/common/dequantize.cuh"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256, kBlocksPerSm = 3;
constexpr int kKeysInFlight = 4;

// `ChunkReader` for a cache whose chunks are not whole words of one group.
struct ElementReader {
  using Stored = int;
  const Cache& cache;
  int head;

  ORTOPS_DEVICE Stored fetch(int slot, int) const { return slot; }

  ORTOPS_DEVICE void convert(int slot, int channel, float (&x)[8]) const {
#pragma unroll 1
    for (int c = channel; c < channel + 8; ++c) {
#pragma unroll
      for (int i = 0; i < 7; ++i) x[i] = x[i + 1];
      x[7] = cache.read(slot, head, c);
    }
  }
};

// Neighbouring scratch slots go to neighbouring turns, across sequences too.
template <class T, class Reader>
ORTOPS_DEVICE void copy_column(const Params& p, const WorkList& work, const Reader& reader,
                               int channel, uint8_t* target, uint32_t stride, int turn, int turns) {
  for_each_listed_sequence(work, [&](const WorkTile& tile) {
    const Sequence s = tile.sequence;
    const int first_slot = tile.first_slot;
    const KeyRange keys = keys_in_use(p, s);
    const int skipped = (turn + turns - (first_slot + keys.begin) % turns) % turns;
#pragma unroll 1
    for (int first = keys.begin + skipped; first < keys.end; first += kKeysInFlight * turns) {
      int slots[kKeysInFlight];
      typename Reader::Stored stored[kKeysInFlight] = {};
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i)
        slots[i] = first + i * turns < keys.end ? read_slot(p, s, first + i * turns) : kNoSlot;
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        if (slots[i] != kNoSlot) stored[i] = reader.fetch(slots[i], channel);
      }
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        if (slots[i] == kNoSlot) continue;
        float x[8] = {};
        reader.convert(stored[i], channel, x);
        uint8_t* row = target + uint64_t{stride} * uint32_t(first_slot + first + i * turns);
        store_channels<T>(x, [&](int part) { return row + part * 16; });
      }
    }
  });
}

ORTOPS_SHARED int columns_of(const Problem& p, int width) { return p.kv_heads * width / 8; }

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dequantize_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                      bool by_chunk) {
  const int thread = thread_in_grid(), columns = columns_of(p, p.head_size + p.value_size);
  const int turn = thread / columns, turns = int(threads_in_grid()) / columns;
  const int past_keys = thread % columns - columns_of(p, p.head_size);
  const bool is_key = past_keys < 0;
  const Cache& copy = is_key ? work.key : work.value;
  const int first = (is_key ? thread % columns : past_keys) * 8;
  const int head = first / copy.width, channel = first % copy.width;
  const bool in_tail = is_key && channel >= p.key.width;
  const Cache& source = in_tail ? p.key_tail : is_key ? p.key : p.value;
  ptx::begin_kernel();
  if (turn >= turns) return;

  const auto copy_with = [&](const auto& reader) {
    copy_column<T>(p, work, reader, in_tail ? channel - p.key.width : channel,
                   copy.row(0, head) + channel * sizeof(T), copy.slot_stride, turn, turns);
  };
  if (by_chunk && bits_of(source.format) <= 8) return copy_with(ChunkReader(source, head));
  copy_with(ElementReader{source, head});
}

}  // namespace

void launch_dequantize(const Params& p, const WorkList& work, const Context& on) {
  const int64_t columns = columns_of(p, p.head_size + p.value_size);
  const int64_t resident = on.device.sm_count * kBlocksPerSm * kThreads;
  const int64_t threads = greater(lesser(columns * work.scratch_slots, resident), columns);
  with_any_type(p.format, [&](auto type) {
    launch(dequantize_kernel<decltype(type)>,
           {dim3(ceil_div<int64_t>(threads, kThreads)), kThreads}, on, p, work,
           is_readable_by_chunk(p));
  });
}

}  // namespace ortops::cuda
