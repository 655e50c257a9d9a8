// The scales and offsets of the groups in a warp's tile of K or V.
//
// Lane j copies those of key j, and converts them into cells. A cell has a group's scale and middle
// value, in T, for two keys that share a lane's operands: in K key by key, and in V as a pair of
// scales and a pair of middle values.
#pragma once

#include "cuda/decode/widen.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {

template <class T, class Codes, int kMostGroups, int kKeys, bool kTransposed>
class GroupTile {
 public:
  static constexpr int kStoredBytes = kMostGroups * 8 * kKeys;
  static constexpr int kCellBytes = 8, kGroupBytes = kKeys / 2 * kCellBytes;
  static constexpr int kBytes = kStoredBytes + kMostGroups * kGroupBytes;
  // What `dequantize` gives is the value over this. A scale times the codes' unit could overflow.
  static constexpr float kUnit = Codes::kDefersRebias ? power_of_two(60) : 1;

  ORTOPS_DEVICE GroupTile(const Cache& cache, int head, uint32_t address)
      : cache_(cache),
        bytes_(uniform(cache.group_index(0, 1, 0) * cache.parameter_bytes())),
        stride_(ptx::keep(cache.heads * bytes_)),
        source_(ptx::summed(static_cast<const uint8_t*>(cache.group_params) + head * bytes_)),
        stored_(ptx::keep(address + lane_index() * 16)),
        written_(ptx::keep(address + kStoredBytes + place_of_key(lane_index()))),
        read_(ptx::keep(address + kStoredBytes +
                        place_of_key(kTransposed ? lane_index() % 4 * 2 : lane_index() / 4))) {}

  ORTOPS_DEVICE void load(int slot) const {
    if (lane_index() >= kKeys) return;
    const uint8_t* source = source_ + uint64_t{stride_} * uint32_t(max(slot, 0));
    if (bytes_ == 16) return ptx::stream_async(stored_, source, slot >= 0);
    const auto copy = [&](auto size) {
#pragma unroll 1
      for (unsigned byte = 0; byte < bytes_; byte += size.value) {
        ptx::copy_async<size.value>(stored_ + byte / 16 * kKeys * 16 + byte % 16, source + byte,
                                    slot >= 0);
      }
    };
    bytes_ % 16 == 0 ? copy(Int<16>{}) : bytes_ % 8 == 0 ? copy(Int<8>{}) : copy(Int<4>{});
  }

  // After this lane's copies have landed, and before the warp synchronizes.
  ORTOPS_DEVICE void convert() const {
    if (lane_index() >= kKeys) return;
    cache_.has_half_params ? convert_as<1>() : convert_as<2>();
  }

  // Of `channel`, for the eight keys from `first_key` on; in K, for sixteen. Padding takes the last
  // group, since nothing was copied for any further one.
  ORTOPS_DEVICE uint2 cell(int first_key, int channel) const {
    const int group = cache_.group_of(lesser(channel, cache_.width - 1));
    return ptx::load_shared(read_ + group * kGroupBytes + place_of_key(first_key));
  }

  // A matrix of K has one key in each lane, which is the cell's first or second.
  ORTOPS_DEVICE static uint32_t dequantize(uint32_t codes, uint2 cell, bool is_second) {
    if constexpr (kTransposed) return pair_fma<T>(codes, cell.x, cell.y);
    const auto [scale, middle] = bit_cast<Pair<T>>(is_second ? cell.y : cell.x);
    return bit_cast<uint32_t>(
        __hfma2(bit_cast<Pair<T>>(codes), Pair<T>(scale, scale), Pair<T>(middle, middle)));
  }

 private:
  // A group's parameters take kWords words.
  template <int kWords>
  ORTOPS_DEVICE void convert_as() const {
    constexpr float kScaleFactor = Codes::kUnit / kUnit;
#pragma unroll 1
    for (int first = 0; first < cache_.groups; first += 4) {
      uint32_t words[kWords][4];
#pragma unroll
      for (int c = 0; c < kWords; ++c)
        ptx::load_shared(words[c], stored_ + (first * kWords + c * 4) * kKeys * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* own = &words[i * kWords / 4][i * kWords % 4];
        const float2 map = kWords == 1
                               ? unpack<Half>(own[0])
                               : float2{__uint_as_float(own[0]), __uint_as_float(own[kWords - 1])};
        const float scale = map.x * kScaleFactor,
                    middle = (map.y + Codes::kMiddle * map.x) * (1 / kUnit);
        const uint32_t target = written_ + (first + i) * kGroupBytes;
        if constexpr (kTransposed) {
          ptx::store_shared<16>(target, pack<T>(scale, 0.f));
          ptx::store_shared<16>(target + 4, pack<T>(middle, 0.f));
        } else {
          ptx::store_shared<32>(target, pack<T>(scale, middle));
        }
      }
    }
  }

  // Of its scale, among the cells of a group.
  ORTOPS_DEVICE static uint32_t place_of_key(unsigned key) {
    return kTransposed ? key / 2 * kCellBytes + key % 2 * 2
                       : (key / 16 * 8 + key % 8) * kCellBytes + key / 8 % 2 * 4;
  }

  const Cache& cache_;
  uint32_t bytes_, stride_;  // of a key's parameters, and from one slot's to the next
  const uint8_t* source_;
  uint32_t stored_, written_, read_;  // this lane's first addresses
};

}  // namespace ortops::cuda
