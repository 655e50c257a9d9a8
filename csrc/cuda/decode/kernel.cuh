// Attention for few queries, at the speed of memory.
//
// The GEMMs are transposed, S' = K Q' and O' = V' P', so keys fill the 16 rows of an mma and a
// group of up to eight query rows wastes none of them. Each warp streams its own keys through one
// tile of K and one of V, refilling each as soon as it is used. Deeper queues gain nothing, and let
// some SMs take the bandwidth of others.
#pragma once

#include "cuda/decode/kv_tile.cuh"
#include "cuda/decode/state.cuh"
#include "cuda/kvcache/append.cuh"

namespace ortops::cuda {

template <class T, int kHeadDim, int kRows, Format kKeyFormat, Format kValueFormat, bool kHasGroups>
class Decode {
 public:
  static constexpr decode::Shape kShape{kHeadDim, kRows, kKeyFormat, kValueFormat, kHasGroups};
  static constexpr int kKeys = kShape.keys(), kRegisters = kShape.registers();
  static constexpr int kWarpBytes = kShape.warp_bytes(), kQueryBytes = kShape.query_bytes();
  static constexpr int kQueryStride = kHeadDim + 8;
  using KeyTile = KvTile<T, kKeyFormat, kHasGroups, kHeadDim, kKeys, false>;
  using ValueTile = KvTile<T, kValueFormat, kHasGroups, kHeadDim, kKeys, true>;
  static_assert(KeyTile::kBytes + ValueTile::kBytes <= kWarpBytes);

  ORTOPS_DEVICE Decode(const Params& p, const KeySplit& split, uint8_t* shared)
      : p_(p),
        split_(split),
        sequence_(split.tile.sequence),
        range_{uniform(split.tile.keys.begin), uniform(split.tile.keys.end)},
        queries_(reinterpret_cast<uint16_t*>(shared)),
        tiles_(shared + kQueryBytes),
        keys_(p.key, split.tile.kv_head, own_tiles()),
        values_(p.value, split.tile.kv_head, own_tiles() + KeyTile::kBytes) {}

  ORTOPS_DEVICE void run(const SplitPlan& schedule) {
    const int warps = blockDim.x / 32, step = warps * kKeys;
    KeyBlocks block = KeyBlocks(range_, kKeys, decode::kChunkKeys).interleaved(warp_index(), warps);
    Lookup next = look_up(block);

    // A warp appends the new keys of its own tiles. Those furthest from the end prepare Q, and the
    // others start loading at once.
    const int rank = unsigned(range_.end - 1 - block.first_key() + step) / kKeys % warps;
    load_queries(warps - 1 - rank);
    if (schedule.appends) append(((range_.end - 1) & -kKeys) - rank * kKeys, step);
    TileSlots slots = slots_of(next);
    next = look_up(block + 1);
    keys_.load(slots);
    values_.load(slots);
    __syncthreads();
    read_queries();

    for (; block; ++block) {
      const uint32_t visible = slots.visible;
      slots = slots_of(next);
      next = look_up(block + 2);
      Scores scores = {};
      if (visible) score(scores);
      keys_.load(slots);
      if (visible) attend(scores, block.first_key(), visible);
      values_.load(slots);
    }

    write_state();
    __syncthreads();
    finish_split(p_, schedule, split_,
                 {reinterpret_cast<float*>(tiles_), kHeadDim, warps, kWarpBytes / 4});
  }

 private:
  static constexpr int kLanes = parts_of(kHeadDim);  // that hold one head
  static constexpr int kRowBlocks = kRows / 8;
  static constexpr int kKeyBlocks = kKeys / 16;
  static constexpr bool kFixedScales = KeyTile::kFields > 1 && !kHasGroups;
  // Only PagedAttention has groups, and it has no key mask and no bias.
  static constexpr bool kIsPaged = kHasGroups;
  // The widest heads leave no registers for Q, and read it from shared memory each time.
  static constexpr bool kHoldsQueries = kHeadDim <= 256;
  using Scores = float[kRowBlocks][kKeyBlocks][4];

  // Loads return in order, so a lookup that was needed at once would wait for the tiles before it.
  struct Lookup {
    Entry entry;
    int shown = 0;
  };

  ORTOPS_DEVICE Lookup look_up(KeyBlocks block) const {
    const int key = block.first_key() + lane_index() % kKeys;
    if (!range_.contains(key)) return {};
    if (kIsPaged) return {paged_entry_of(p_, sequence_, key), 1};
    return {entry_of(p_, sequence_, key), mask_byte(p_, sequence_, key)};
  }

  ORTOPS_DEVICE TileSlots slots_of(const Lookup& found) const {
    const int slot = !found.shown ? kNoSlot
                     : kIsPaged   ? paged_slot_of(p_, found.entry)
                                  : slot_of(p_, found.entry);
    const uint32_t visible = __ballot_sync(kAllLanes, slot != kNoSlot);
    return {slot, visible, visible == kAllLanes && p_.paging.block_size % 16 == 0};
  }

  ORTOPS_DEVICE uint8_t* own_tiles() const { return tiles_ + threadIdx.x / 32 * kWarpBytes; }

  ORTOPS_DEVICE float& key_scale() const {
    return *reinterpret_cast<float*>(queries_ + kRows * kQueryStride);
  }

  // From the warp's last tile backwards. There is nearly always just one with new keys.
  ORTOPS_DEVICE void append(int last_key, int step) const {
    if constexpr (can_append_by_chunk(kKeyFormat, kHasGroups)) {
#pragma unroll 1
      for (int key = last_key; key + kKeys > greater(range_.begin, sequence_.past); key -= step) {
        const KeyRange keys{greater(key, range_.begin), lesser(key + kKeys, range_.end)};
        append_within<T, kKeyFormat, kLanes>(p_, sequence_, keys, split_.tile.kv_head, lane_index(),
                                             32);
      }
      __syncwarp();
    }
  }

  // Brings Q to shared memory, after its norm and rotation. `turn` numbers the warps.
  ORTOPS_DEVICE void load_queries(int turn) const {
    const RowTile& tile = split_.tile;
    if (turn * 32 / kLanes >= tile.rows) return;
    const HeadLayout layout(p_.rotary, threadIdx.x % kLanes, kLanes);
    // K's scales go into Q, relative to the largest so that fp16 does not underflow.
    const bool per_channel = kFixedScales && p_.key.scaling == Scaling::kPerChannel;
    float scales[kPartWidth] = {}, largest = kFixedScales ? p_.key.fixed_scale(0, 0) : 1.f;
    if (per_channel) {
      largest = 1e-30f;
#pragma unroll
      for (int i = 0; i < kPartWidth; ++i) {
        scales[i] = p_.key.fixed_scale(split_.tile.kv_head,
                                       lesser(layout.channel(i / 8), p_.head_size - 8) + i % 8);
        largest = fmaxf(largest, fabsf(scales[i]));
      }
      largest = lane_max(largest, 1, kLanes);
    }
#pragma unroll 1
    for (int first = turn * 32 / kLanes; first < tile.rows; first += blockDim.x / kLanes) {
      const int row = first + lane_index() / kLanes;
      const bool real = row < tile.rows;
      const RowPlace place = place_of(p_, split_.tile.kv_head, tile.first_row + row);
      const int64_t at = p_.query.index(sequence_.first_token + place.query, place.head);
      const TableRows table_rows(p_, source_of(sequence_, place.query), real);
      HeadPart query[1] = {layout.load(p_.query.data, at, real ? p_.head_size : 0)};
      // Made ahead of the loop, it would wait for the norm's weights before these loads start.
      HeadTransform<T>(p_, p_.query_norm, layout).apply(query, table_rows);
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        Chunk& chunk = query[0].chunks[c];
        if (per_channel) {
          chunk = make_chunk<T>([&](int i) {
            return channel_of<T>(chunk, i) * __fdividef(scales[c * 8 + i], largest);
          });
        }
        if (real) store_chunk(queries_ + row * kQueryStride + layout.channel(c), chunk);
      }
    }
    if (turn == 0 && lane_index() == 0) key_scale() = largest * KeyTile::kUnit;
  }

  // Lane 4g+t holds row g of Q, but rows 2t and 2t+1 of the scores and the output.
  ORTOPS_DEVICE int row_of(int block, int i) const { return block * 8 + lane_index() % 4 * 2 + i; }

  ORTOPS_DEVICE RowPlace place_of_row(int block, int i) const {
    return place_in(p_, split_.tile, row_of(block, i));
  }

  // The part of Q that meets chunk c of K, with its channels in the order of K's fields.
  ORTOPS_DEVICE void read_query(int n, int c, uint32_t (&fields)[KeyTile::kFields]) const {
    constexpr int kFields = KeyTile::kFields;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(
        queries_ + query_rows_[n] * kQueryStride + (c * 8 + lane_index() % 4 * 2) * kFields);
#pragma unroll
    for (int i = 0; i < kFields; ++i) {
      const int halves = i % 2 ? 0x7632 : 0x5410;
      fields[i] =
          kFields == 1 ? words[0] : __byte_perm(words[i / 2], words[(kFields + i) / 2], halves);
    }
  }

  ORTOPS_DEVICE void read_queries() {
#pragma unroll
    for (int n = 0; n < kRowBlocks; ++n) {
      query_rows_[n] = lesser(n * 8 + lane_index() / 4, split_.tile.rows - 1);
#pragma unroll
      for (int c = 0; c < (kHoldsQueries ? KeyTile::kChunks : 0); ++c)
        read_query(n, c, query_[n][c]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        seen_[n][i] = visible_keys(p_, sequence_, place_of_row(n, i).query);
        max_[n][i] = -INFINITY;
      }
    }
    scale_ = p_.scale * key_scale() * (p_.softcap > 0.f ? __fdividef(1.f, p_.softcap) : kLog2E);
  }

  ORTOPS_DEVICE void score(Scores& scores) {
    keys_.wait();
#pragma unroll
    for (int c = 0; c < KeyTile::kChunks; c += 2) {
      if constexpr (!kHoldsQueries) {
        read_query(0, c, query_[0][c]);
        read_query(0, c + 1, query_[0][c + 1]);
      }
#pragma unroll
      for (int m = 0; m < kKeyBlocks; ++m) {
        uint32_t keys[KeyTile::kFields][4];
        keys_.read(keys, m * 16, c);
#pragma unroll
        for (int i = 0; i < KeyTile::kFields; ++i) {
#pragma unroll
          for (int n = 0; n < kRowBlocks; ++n) {
            ptx::mma<T>(scores[n][m], keys[i], query_[n][c][i], query_[n][c + 1][i]);
          }
        }
      }
    }
    __syncwarp();
  }

  ORTOPS_DEVICE void attend(Scores& scores, int first_key, uint32_t visible) {
    uint32_t weights[kRowBlocks][kKeyBlocks][2];
#pragma unroll
    for (int n = 0; n < kRowBlocks; ++n) {
      modify_scores(scores[n], n, first_key, visible);
      exponentiate(scores[n], weights[n], n);
    }

    values_.wait();
#pragma unroll
    for (int m = 0; m < kKeyBlocks; ++m) {
#pragma unroll
      for (int c = 0; c < ValueTile::kChunks; c += 2) {
        uint32_t values[ValueTile::kFields][4];
        values_.read(values, m * 16, c);
#pragma unroll
        for (int i = 0; i < ValueTile::kFields; ++i) {
#pragma unroll
          for (int n = 0; n < kRowBlocks; ++n) {
            ptx::mma<T>(output_[n][c / 2][i], values[i], weights[n][m][0], weights[n][m][1]);
          }
        }
      }
    }
    __syncwarp();
  }

  // Scale, softcap, bias and mask.
  ORTOPS_DEVICE void modify_scores(float (&scores)[kKeyBlocks][4], int n, int first_key,
                                   uint32_t visible) const {
    const auto each = [&](auto change) {
#pragma unroll
      for (int e = 0; e < kKeyBlocks * 4; ++e) {
        change(scores[e / 4][e % 4], e % 2, e / 2 * 8 + lane_index() / 4);
      }
    };
    each([&](float& score, int, int) { score *= scale_; });
    if (p_.softcap > 0.f) {
      each([&](float& score, int, int) { score = ptx::tanh(score) * (p_.softcap * kLog2E); });
    }
    if (!kIsPaged && p_.bias.data) {
      const T* rows[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const RowPlace place = place_of_row(n, i);
        rows[i] = static_cast<const T*>(p_.bias.data) +
                  p_.bias.index(sequence_.index, place.head, place.query) + sequence_.origin +
                  first_key;
      }
      each([&](float& score, int i, int key) {
        if (first_key + key < seen_[n][i].end) score += to_log2(rows[i][key]);
      });
    }
    const bool sees_all =
        seen_[n][0].covers(first_key, kKeys) && seen_[n][1].covers(first_key, kKeys);
    if (visible == kAllLanes && sees_all) return;
    each([&](float& score, int i, int key) {
      if (!(visible >> key & 1) || !seen_[n][i].contains(first_key + key)) score = -INFINITY;
    });
  }

  // The online softmax. A row's maximum soon needs no raising, and then no lane needs another's.
  ORTOPS_DEVICE void exponentiate(const float (&scores)[kKeyBlocks][4],
                                  uint32_t (&weights)[kKeyBlocks][2], int n) {
    float top[2] = {max_[n][0], max_[n][1]};
#pragma unroll
    for (int e = 0; e < kKeyBlocks * 4; ++e) top[e % 2] = fmaxf(top[e % 2], scores[e / 4][e % 4]);
    if (__any_sync(kAllLanes, (top[0] > max_[n][0] + kRescaleThreshold) |
                                  (top[1] > max_[n][1] + kRescaleThreshold))) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        top[i] = lane_max(top[i], 4);
        const float rescale = ptx::exp2(max_[n][i] - pivot(top[i]));
        max_[n][i] = top[i];
        sum_[n][i] *= rescale;
        for_each_output(n, i, [&](float& value, int) { value *= rescale; });
      }
    }
#pragma unroll
    for (int e = 0; e < kKeyBlocks * 4; e += 2) {
      const uint32_t pair = pack<T>(ptx::exp2(scores[e / 4][e % 4] - pivot(max_[n][0])),
                                    ptx::exp2(scores[e / 4][e % 4 + 1] - pivot(max_[n][1])));
      // Summed as rounded, so that the error of a dominant weight cancels in the quotient.
      sum_[n][0] += unpack<T>(pair).x;
      sum_[n][1] += unpack<T>(pair).y;
      weights[e / 4][e / 2 % 2] = ptx::transpose_matrix(pair);
    }
  }

  // Calls visit(value, channel) for what this lane holds of row `row_of(n, i)`.
  template <class Visit>
  ORTOPS_DEVICE void for_each_output(int n, int i, Visit visit) {
#pragma unroll
    for (int c = 0; c < ValueTile::kChunks; ++c) {
#pragma unroll
      for (int field = 0; field < ValueTile::kFields; ++field) {
        visit(output_[n][c / 2][field][c % 2 * 2 + i],
              (c * 8 + lane_index() / 4) * ValueTile::kFields + field);
      }
    }
  }

  ORTOPS_DEVICE void write_state() {
    const bool per_tensor = kFixedScales && p_.value.scaling == Scaling::kPerTensor;
    const float common = ValueTile::kUnit * (per_tensor ? p_.value.fixed_scale(0, 0) : 1.f);
#pragma unroll
    for (int e = 0; e < kRowBlocks * 2; ++e) {
      const int n = e / 2, i = e % 2;
      float* row = reinterpret_cast<float*>(own_tiles()) + row_of(n, i) * (kHeadDim + 4);
      for_each_output(n, i, [&](float value, int channel) {
        if (kFixedScales && p_.value.scaling == Scaling::kPerChannel) {
          value *= p_.value.fixed_scale(split_.tile.kv_head, lesser(channel, p_.value_size - 1));
        }
        row[channel] = value * common;
      });
      const float sum = lane_sum(sum_[n][i], 4);
      if (lane_index() < 4) *reinterpret_cast<float2*>(row + kHeadDim) = {max_[n][i], sum};
    }
  }

  const Params& p_;
  const KeySplit& split_;  // in shared memory; the main loop has its own copies
  const Sequence sequence_;
  const KeyRange range_;
  uint16_t* const queries_;
  uint8_t* const tiles_;
  const KeyTile keys_;
  const ValueTile values_;

  float scale_;
  int query_rows_[kRowBlocks];
  uint32_t query_[kRowBlocks][KeyTile::kChunks][KeyTile::kFields];
  KeyRange seen_[kRowBlocks][2];
  float max_[kRowBlocks][2];
  float sum_[kRowBlocks][2] = {};
  float output_[kRowBlocks][ValueTile::kChunks / 2][ValueTile::kFields][4] = {};
};

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    decode_kernel(const __grid_constant__ Params p, const __grid_constant__ SplitPlan schedule) {
  alignas(128) extern __shared__ uint8_t decode_shared[];
  __shared__ SplitScheduler scheduler;

  for (scheduler.start_early(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule))
    Kernel(p, scheduler.split(), decode_shared).run(schedule);
}

// Launches the build for these formats. Plain ones stand for the activations' type.
template <Format kKeyFormat, Format kValueFormat, bool kHasGroups>
void launch_decode_of(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                      const Context& on) {
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    constexpr bool kIsPlain = bits_of(kKeyFormat) == 16;
    with_constant<64, 128, 256, 512>(padded_head_dim(widest(p)), [&](auto head_dim) {
      constexpr int kHeadDim = greater(head_dim.value, decode::least_head_dim(kKeyFormat));
      with_constant<8, decode::most_rows(kHeadDim, kKeyFormat)>(plan.rows, [&](auto rows) {
        using Kernel = Decode<T, kHeadDim, rows.value, kIsPlain ? kFormatOf<T> : kKeyFormat,
                              kIsPlain ? kFormatOf<T> : kValueFormat, kHasGroups>;
        launch(decode_kernel<Kernel>,
               {dim3(schedule.team_size, schedule.teams), plan.warps * 32, plan.smem_bytes}, on, p,
               schedule);
      });
    });
  });
}

// For K and V of one of these formats.
template <bool kHasGroups, Format... kFormats>
void launch_decode_among(const Params& p, const DecodePlan& plan, const SplitPlan& schedule,
                         const Context& on) {
  with_constant<kFormats...>(p.key.format, [&](auto format) {
    launch_decode_of<format.value, format.value, kHasGroups>(p, plan, schedule, on);
  });
}

// In files of their own, so that they compile side by side.
using DecodeLauncher = void(const Params&, const DecodePlan&, const SplitPlan&, const Context&);
DecodeLauncher launch_decode_scaled, launch_decode_grouped, launch_decode_packed,
    launch_decode_floats;

}  // namespace ortops::cuda
