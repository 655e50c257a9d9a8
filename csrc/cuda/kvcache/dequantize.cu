// Dequantizes the keys and values that prompts will read. A prompt reads each of them many times,
// so one pass here costs less than converting in the attention's loop.
//
// A thread takes a share of the keys in one column: one chunk of one head of K or V.

#include "cuda/common/dequantize.cuh"
#include "cuda/prefill/work_list.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256, kBlocksPerSm = 3;
constexpr int kKeysInFlight = 4;

struct Column {
  const Cache& cache;
  int head, channel;
};

struct BySlot {
  uint8_t* first = nullptr;
  uint32_t stride = 0;

  template <class Value>
  ORTOPS_DEVICE Value& at(uint32_t slot) const {
    return *reinterpret_cast<Value*>(first + uint64_t{stride} * slot);
  }
};

// For a chunk that is a whole word of one group. `fetch` only loads, so that several overlap.
template <class T, Format kFormat>
class WordReader {
 public:
  struct Stored {
    CodeWord<kFormat> codes;
    float2 group;
  };

  ORTOPS_DEVICE explicit WordReader(Column column) {
    const auto& [cache, head, channel] = column;
    codes_ = {cache.row(0, head) + bytes_of(kFormat, channel), uint32_t(cache.slot_stride)};
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scales_[i] = cache.fixed_scale(head, channel + i) * kCodeUnit<T, kFormat>;
    if (cache.scaling != Scaling::kPerGroup) return;
    parameter_bytes_ = cache.parameter_bytes();
    groups_ = {static_cast<uint8_t*>(cache.group_params) +
                   cache.group_index(0, head, cache.group_of(channel)) * parameter_bytes_,
               uint32_t(cache.group_index(1, 0, 0) * parameter_bytes_)};
  }

  ORTOPS_DEVICE Stored fetch(int slot) const {
    Stored stored{codes_.at<CodeWord<kFormat>>(slot), {1.f, 0.f}};
    if (parameter_bytes_ == 2) stored.group.x = groups_.at<float>(slot);
    if (parameter_bytes_ == 4) stored.group = groups_.at<float2>(slot);
    return stored;
  }

  ORTOPS_DEVICE Chunk convert(const Stored& stored) const {
    constexpr int kFields = 16 / bits_of(kFormat);
    const float2 map = widen_group(parameter_bytes_, stored.group);
    return make_chunk<T>([&](int i) {
      const uint32_t word = uint64_t{stored.codes} >> i / (2 * kFields) * 32;
      const float2 pair = unpack<T>(widen<T, kFormat>(word, i % kFields));
      const float code = i / kFields % 2 ? pair.y : pair.x;
      return code * (scales_[i] * map.x) + (map.y + kMiddleCode<kFormat> * map.x);
    });
  }

 private:
  BySlot codes_, groups_;
  int parameter_bytes_ = 0;  // without groups
  float scales_[8];
};

// For any other.
template <class T>
struct ElementReader {
  using Stored = int;
  Column column;

  ORTOPS_DEVICE Stored fetch(int slot) const { return slot; }

  __device__ __noinline__ Chunk convert(int slot) const {
    const auto& [cache, head, channel] = column;
    Chunk chunk{};
#pragma unroll 1
    for (int c = channel; c < channel + 8; c += 2) {
      const uint32_t pair = pack<T>(cache.read(slot, head, c), cache.read(slot, head, c + 1));
      chunk = {{chunk.pairs[1], chunk.pairs[2], chunk.pairs[3], pair}};
    }
    return chunk;
  }
};

// Neighbouring staged slots go to neighbouring turns, across sequences too.
template <class Reader>
ORTOPS_DEVICE void dequantize_column(const Params& p, const WorkList& work, const Reader& reader,
                                     BySlot target, int turn, int turns) {
  for (int t = 0; t < work.counters->tiles;) {
    const WorkTile& longest = work.tiles[t];
    const Sequence s = longest.sequence;
    const int first_staged = longest.first_slot;
    t += longest.first_row / work.tile_rows + 1;
    const KeyRange keys = keys_in_use(p, s);
    const int skipped = (turn + turns - (first_staged + keys.begin) % turns) % turns;
#pragma unroll 1
    for (int first = keys.begin + skipped; first < keys.end; first += kKeysInFlight * turns) {
      int slots[kKeysInFlight];
      typename Reader::Stored stored[kKeysInFlight] = {};
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i)
        slots[i] = first + i * turns < keys.end ? read_slot(p, s, first + i * turns) : kNoSlot;
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        if (slots[i] != kNoSlot) stored[i] = reader.fetch(slots[i]);
      }
#pragma unroll
      for (int i = 0; i < kKeysInFlight; ++i) {
        if (slots[i] == kNoSlot) continue;
        store_chunk(&target.at<Chunk>(first_staged + first + i * turns), reader.convert(stored[i]));
      }
    }
  }
}

ORTOPS_SHARED int columns_of(const Problem& p, int width) { return p.kv_heads * width / 8; }

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    dequantize_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work) {
  const int thread = thread_in_grid(), columns = columns_of(p, p.head_size + p.value_size);
  const int turn = thread / columns, turns = int(threads_in_grid()) / columns;
  const int past_keys = thread % columns - columns_of(p, p.head_size);
  const bool is_key = past_keys < 0;
  const Cache& staged = is_key ? work.key : work.value;
  const int first = (is_key ? thread % columns : past_keys) * 8;
  const int head = first / staged.width, channel = first % staged.width;
  const BySlot target{staged.row(0, head) + channel * sizeof(T), uint32_t(staged.slot_stride)};
  const bool in_tail = is_key && channel >= p.key.width;
  const Column source = in_tail ? Column{p.key_tail, head, channel - p.key.width}
                                : Column{is_key ? p.key : p.value, head, channel};
  ptx::begin_kernel();
  if (turn >= turns) return;

  const auto stage = [&](const auto& reader) {
    dequantize_column(p, work, reader, target, turn, turns);
  };
  const Cache& cache = source.cache;
  const uintptr_t addresses = uintptr_t(cache.data) | uintptr_t(cache.group_params);
  if (addresses % 8 == 0 && (cache.scaling != Scaling::kPerGroup || cache.group_size % 8 == 0)) {
    switch (cache.format) {
      case Format::kInt8:
        return stage(WordReader<T, Format::kInt8>(source));
      case Format::kUInt8:
        return stage(WordReader<T, Format::kUInt8>(source));
      case Format::kInt4:
        return stage(WordReader<T, Format::kInt4>(source));
      case Format::kUInt4:
        return stage(WordReader<T, Format::kUInt4>(source));
      case Format::kFloat8E4M3:
        return stage(WordReader<T, Format::kFloat8E4M3>(source));
      default:
        break;
    }
  }
  stage(ElementReader<T>{source});
}

}  // namespace

void launch_dequantize(const Params& p, const WorkList& work, const Context& on) {
  const int64_t columns = columns_of(p, p.head_size + p.value_size);
  const int64_t resident = on.device.sm_count * kBlocksPerSm * kThreads;
  const int64_t threads = greater(lesser(columns * work.scratch_slots, resident), columns);
  with_type(p.format, [&](auto type) {
    launch(dequantize_kernel<decltype(type)>,
           {dim3(ceil_div<int64_t>(threads, kThreads)), kThreads}, on, p, work);
  });
}

}  // namespace ortops::cuda
