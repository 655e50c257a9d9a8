// Attention for few queries, at the speed of memory.
//
// The products are transposed, S' = K Q' and O' = V' P', so keys fill the 16 rows of an mma and a
// group of up to eight query rows wastes none of them. Each warp streams its own keys through its
// own ring of tiles, with no barrier between warps until the piece ends.
#pragma once

#include <algorithm>

#include "cuda/cache_tile.cuh"
#include "cuda/split.cuh"

namespace ortops::cuda {

constexpr int kDecodeWarps = 4;
constexpr int kDecodeChunk = 32;

template <class T, int kWidth, int kRows, Format kKeyFormat, Format kValueFormat>
class Decode {
 public:
  static constexpr int kKeys = kWidth * bits_of(kKeyFormat) >= 2048 ? 16 : 32;  // in a tile
  using KeyTile = CacheTile<T, kKeyFormat, kWidth, kKeys>;
  using ValueTile = CacheTile<T, kValueFormat, kWidth, kKeys>;

  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr int kStages = lesser(greater((24 << 10) / kStageBytes, 2), 4);
  static constexpr int kWarpBytes = kStages * kStageBytes;
  static constexpr int kQueryStride = kWidth + 8;
  static constexpr int kQueryBytes = kRows * kQueryStride * sizeof(T) + 16;  // and the key scale
  static_assert(kRows * (kWidth + 4) * sizeof(float) <= kWarpBytes,
                "a warp's state reuses its ring");

  ORTOPS_DEVICE Decode(const Job& p, const Piece& piece, uint8_t* shared)
      : p_(p),
        piece_(piece),
        keys_(p.key, piece.kv_head),
        values_(p.value, piece.kv_head),
        queries_(reinterpret_cast<uint16_t*>(shared)),
        rings_(shared + kQueryBytes),
        ring_(rings_ + warp_index() * kWarpBytes) {}

  ORTOPS_DEVICE void run(const Split& split) {
    if constexpr (!KeyTile::kGrouped) {
      if (split.appends) append();
    }
    const int step = blockDim.x / 32 * kKeys, end = piece_.tile.keys.end;
    int first_key = (piece_.tile.keys.begin & -kDecodeChunk) + warp_index() * kKeys;
    uint32_t visible[kStages];  // a bit for each key of the tiles in flight
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) visible[i] = load(i, first_key + i * step);
    stage_queries();
    __syncthreads();
    read_queries();

    for (int stage = 0; first_key < end; first_key += step) {
      const int freed = (stage == 0 ? kStages : stage) - 1;
      visible[kStages - 1] = load(freed, first_key + (kStages - 1) * step);
      ptx::wait_for_copies<kStages - 1>();
      if (visible[0]) attend(ring_ + stage * kStageBytes, first_key, visible[0]);
#pragma unroll
      for (int i = 0; i < kStages - 1; ++i) visible[i] = visible[i + 1];
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    write_state();
    __syncthreads();
    finish_piece(p_, split, piece_,
                 {reinterpret_cast<float*>(rings_), kWidth, int(blockDim.x / 32), kWarpBytes / 4});
  }

 private:
  static constexpr int kLanes = kWidth / 8;  // that hold one head
  static constexpr int kRowBlocks = kRows / 8;
  static constexpr int kKeyBlocks = kKeys / 16;
  static constexpr bool kFixedScales = KeyTile::kFields > 1 && !KeyTile::kGrouped;
  using Transform = HeadTransform<T>;

  // Each block writes the new keys that it is about to read, so none waits for another. Blocks with
  // other rows of the same head write the same bytes.
  ORTOPS_DEVICE void append() const {
    const Sequence& s = piece_.tile.sequence;
    const int begin = greater(piece_.tile.keys.begin - s.past, 0),
              end = piece_.tile.keys.end - s.past;
    if (begin >= end) return;
    const int head = piece_.kv_head, channel = threadIdx.x % kLanes * 8;
    const Transform transform(p_, p_.key_norm, channel, kLanes);
#pragma unroll 1
    for (int first = begin; first < end; first += blockDim.x / kLanes) {
      const int query = first + threadIdx.x / kLanes, token = s.first_token + query;
      const bool valid = query < end, has_value = p_.new_value.data != nullptr;
      const auto key = transform.fetch(p_.new_key.data, p_.new_key.index(token, head), valid);
      const Chunk value = load_chunk(p_.new_value.data, p_.new_value.index(token, head) + channel,
                                     valid && has_value && channel < p_.value_size);
      const auto angles = transform.fetch_angles(s, query, valid);
      const int slot = valid ? slot_of(p_, s, s.past + query) : kNoSlot;
      write_chunk<kKeyFormat, T>(p_.key, slot, head, channel, transform.apply(key, angles));
      if (has_value) write_chunk<kValueFormat, T>(p_.value, slot, head, channel, value);
    }
    __syncthreads();
  }

  ORTOPS_DEVICE uint32_t load(int stage, int first_key) const {
    const int key = first_key + lane_index();
    const bool wanted = lane_index() < kKeys && piece_.tile.keys.contains(key);
    const int slot = wanted ? read_slot(p_, piece_.tile.sequence, key) : kNoSlot;
    const uint32_t visible = __ballot_sync(kAllLanes, slot != kNoSlot);
    if (visible) {
      keys_.load(ring_ + stage * kStageBytes, slot);
      values_.load(ring_ + stage * kStageBytes + KeyTile::kBytes, slot);
    }
    ptx::commit_copies();
    return visible;
  }

  ORTOPS_DEVICE float& key_scale() const {
    return *reinterpret_cast<float*>(queries_ + kRows * kQueryStride);
  }

  ORTOPS_DEVICE void stage_queries() const {
    const RowTile& tile = piece_.tile;
    const int channel = threadIdx.x % kLanes * 8;
    const Transform transform(p_, p_.query_norm, channel, kLanes);
    // K's scales go into Q, relative to the largest so that fp16 does not underflow.
    float scales[8], largest = 0.f;
    if constexpr (kFixedScales) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        scales[i] = channel < p_.head_size ? p_.key.fixed_scale(piece_.kv_head, channel + i) : 0.f;
      }
#pragma unroll
      for (float scale : scales) largest = fmaxf(largest, fabsf(scale));
      largest = fmaxf(lane_max(largest, 1, kLanes), 1e-30f);
    }
    if (threadIdx.x == 0) key_scale() = kFixedScales ? largest : 1.f;
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; row < kRows; row += blockDim.x / kLanes) {
      const bool valid = row < tile.rows;
      const RowPlace place = place_of(p_, piece_.kv_head, tile.first_row + row);
      const int64_t at = p_.query.index(tile.sequence.first_token + place.query, place.head);
      const auto input = transform.fetch(p_.query.data, at, valid);
      Chunk query =
          transform.apply(input, transform.fetch_angles(tile.sequence, place.query, valid));
      if constexpr (kFixedScales) {
        query = make_chunk<T>(
            [&](int i) { return channel_of<T>(query, i) * __fdividef(scales[i], largest); });
      }
      store_chunk(queries_ + row * kQueryStride + channel, valid ? query : Chunk{});
    }
  }

  // Lane 4g+t holds row g of Q, but rows 2t and 2t+1 of the scores and the output.
  ORTOPS_DEVICE int row_of(int block, int i) const { return block * 8 + lane_index() % 4 * 2 + i; }

  ORTOPS_DEVICE void read_queries() {
    constexpr int kFields = KeyTile::kFields;
    const int g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
    for (int n = 0; n < kRowBlocks; ++n) {
#pragma unroll
      for (int c = 0; c < KeyTile::kChunks; ++c) {
        const uint32_t* words = reinterpret_cast<const uint32_t*>(
            queries_ + (n * 8 + g) * kQueryStride + (c * 8 + 2 * t) * kFields);
#pragma unroll
        for (int i = 0; i < kFields; ++i) {
          const int halves = kFields == 1 ? 0x3210 : i % 2 ? 0x7632 : 0x5410;
          query_[n][c][i] = __byte_perm(words[i / 2], words[(kFields + i) / 2], halves);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const RowPlace place = place_of(p_, 0, piece_.tile.first_row + row_of(n, i));
        const bool valid = row_of(n, i) < piece_.tile.rows;
        seen_[n][i] = valid ? visible_keys(p_, piece_.tile.sequence, place.query) : KeyRange{};
        max_[n][i] = -INFINITY;
      }
    }
    scale_ = p_.scale * key_scale() * (p_.softcap > 0.f ? __fdividef(1.f, p_.softcap) : kLog2E);
  }

  ORTOPS_DEVICE void attend(uint8_t* key_tile, int first_key, uint32_t visible) {
    uint8_t* value_tile = key_tile + KeyTile::kBytes;
    keys_.settle(key_tile);
    values_.settle(value_tile);
    __syncwarp();

    float scores[kRowBlocks][kKeyBlocks][4] = {};
#pragma unroll
    for (int c = 0; c < KeyTile::kChunks; c += 2) {
#pragma unroll
      for (int m = 0; m < kKeyBlocks; ++m) {
        uint32_t keys[KeyTile::kFields][4];
        keys_.template read<false>(keys, key_tile, m * 16, c);
#pragma unroll
        for (int i = 0; i < KeyTile::kFields; ++i) {
#pragma unroll
          for (int n = 0; n < kRowBlocks; ++n) {
            ptx::mma<T>(scores[n][m], keys[i], query_[n][c][i], query_[n][c + 1][i]);
          }
        }
      }
    }

    uint32_t weights[kRowBlocks][kKeyBlocks][2];
#pragma unroll
    for (int n = 0; n < kRowBlocks; ++n) {
      shape_scores(scores[n], n, first_key, visible);
      weigh(scores[n], weights[n], n);
    }

#pragma unroll
    for (int m = 0; m < kKeyBlocks; ++m) {
#pragma unroll
      for (int c = 0; c < ValueTile::kChunks; c += 2) {
        uint32_t values[ValueTile::kFields][4];
        values_.template read<true>(values, value_tile, m * 16, c);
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
  ORTOPS_DEVICE void shape_scores(float (&scores)[kKeyBlocks][4], int n, int first_key,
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
    if (p_.bias.data) {
      const Sequence& s = piece_.tile.sequence;
      each([&](float& score, int i, int key) {
        if (!seen_[n][i].contains(first_key + key)) return;
        const RowPlace place = place_of(p_, piece_.kv_head, piece_.tile.first_row + row_of(n, i));
        const int64_t at = p_.bias.index(s.index, place.head, place.query) + s.origin + first_key;
        score += kLog2E * ortops::load(kFormatOf<T>, p_.bias.data, at + key);
      });
    }
    each([&](float& score, int i, int key) {
      if (!(visible >> key & 1) || !seen_[n][i].contains(first_key + key)) score = -INFINITY;
    });
  }

  // The online softmax. A row's maximum soon stops growing, and then no lane needs another's.
  ORTOPS_DEVICE void weigh(const float (&scores)[kKeyBlocks][4], uint32_t (&weights)[kKeyBlocks][2],
                           int n) {
    float top[2] = {max_[n][0], max_[n][1]};
#pragma unroll
    for (int e = 0; e < kKeyBlocks * 4; ++e) top[e % 2] = fmaxf(top[e % 2], scores[e / 4][e % 4]);
    if (__any_sync(kAllLanes, top[0] > max_[n][0] || top[1] > max_[n][1])) {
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
      const float even = ptx::exp2(scores[e / 4][e % 4] - pivot(top[0]));
      const float odd = ptx::exp2(scores[e / 4][e % 4 + 1] - pivot(top[1]));
      sum_[n][0] += even;
      sum_[n][1] += odd;
      weights[e / 4][e / 2 % 2] = ptx::transpose_matrix(pack<T>(even, odd));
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
#pragma unroll
    for (int e = 0; e < kRowBlocks * 2; ++e) {
      const int n = e / 2, i = e % 2;
      float* row = reinterpret_cast<float*>(ring_) + row_of(n, i) * (kWidth + 4);
      for_each_output(n, i, [&](float value, int channel) {
        if constexpr (kFixedScales) {
          value *= p_.value.fixed_scale(piece_.kv_head, lesser(channel, p_.value_size - 1));
        }
        row[channel] = value;
      });
      const float sum = lane_sum(sum_[n][i], 4);
      if (lane_index() < 4) *reinterpret_cast<float2*>(row + kWidth) = {max_[n][i], sum};
    }
  }

  const Job& p_;
  const Piece& piece_;
  const KeyTile keys_;
  const ValueTile values_;
  uint16_t* const queries_;
  uint8_t* const rings_;
  uint8_t* const ring_;

  float scale_;
  uint32_t query_[kRowBlocks][KeyTile::kChunks][KeyTile::kFields];
  KeyRange seen_[kRowBlocks][2];
  float max_[kRowBlocks][2];
  float sum_[kRowBlocks][2] = {};
  float output_[kRowBlocks][ValueTile::kChunks / 2][ValueTile::kFields][4] = {};
};

template <class Kernel>
__global__ void __launch_bounds__(kDecodeWarps * 32, 2)
    decode_kernel(const __grid_constant__ Job p, const __grid_constant__ Split split) {
  alignas(128) extern __shared__ uint8_t decode_shared[];
  __shared__ SplitWalk walk;
  ptx::begin_kernel();
  for (walk.start(p, split); walk.has_piece(); walk.advance(p, split)) {
    Kernel(p, walk.piece(), decode_shared).run(split);
  }
}

template <class Kernel>
void launch_decode_kernel(const Job& p, Split& split, const Context& on) {
  const int room = on.device.block_shared_bytes - kBlockSharedOverhead - Kernel::kQueryBytes;
  const int warps = lesser(room / Kernel::kWarpBytes, kDecodeWarps);
  const int needed = Kernel::kQueryBytes + warps * Kernel::kWarpBytes;
  // Two blocks hide each other's prologues. Asking for over a third of the shared memory keeps a
  // third block away, which would leave another multiprocessor short.
  const int all = on.device.multiprocessor_shared_bytes;
  lay_out_split(p, kDecodeChunk, 2 * (needed + kBlockSharedOverhead) <= all ? 2 : 1, split, on);
  launch(decode_kernel<Kernel>,
         {dim3(split.team_size, split.teams), warps * 32, greater(needed, all / 3)}, on, p, split);
}

// Without formats, the cache has the activations' type.
template <int kRows, Format... kFormats>
void launch_decode_of(const Job& p, Split& split, const Context& on) {
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    with_bucket(p, [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      if constexpr (sizeof...(kFormats) > 0) {
        launch_decode_kernel<Decode<T, kWidth, kRows, kFormats...>>(p, split, on);
      } else {
        constexpr int kFitting = lesser(kRows, 4096 / kWidth);  // the plan asks for no more
        launch_decode_kernel<Decode<T, kWidth, kFitting, kFormatOf<T>, kFormatOf<T>>>(p, split, on);
      }
    });
  });
}

// In files of their own, so that they compile side by side.
void launch_decode_scaled(const Job& p, Split& split, const Context& on);
void launch_decode_grouped(const Job& p, Split& split, const Context& on);

}  // namespace ortops::cuda
