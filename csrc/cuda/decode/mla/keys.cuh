// How blocks of a latent cache reach shared memory: by TMA, or through dequantization. Both keep
// two stages. Every thread calls each method, with the block of keys that is being attended.
#pragma once

#include "cuda/common/tile_loader.cuh"
#include "cuda/common/tma_loader.cuh"
#include "cuda/decode/config.h"

namespace ortops::cuda::mla {

constexpr int kThreads = kWarps * 32;

template <class T>
using KeyTile = Tile<T, kKeys, kHeadDim>;

struct KeyBarriers {
  ptx::Barrier full[kStages];
  KeyBits<kKeys> visible[kStages];
};

// The second warpgroup has time to spare, so one of its warps is the producer.
template <class T>
class TmaKeys {
 public:
  static constexpr bool kCanAppend = true;

  ORTOPS_DEVICE TmaKeys(const Params& p, const CacheMap& cache, KeyTile<T>* stages,
                        KeyBarriers& barriers)
      : p_(p), cache_(cache), stages_(stages), barriers_(barriers) {}

  // Starts the blocks from `first` up to `end` of a split's first two.
  ORTOPS_DEVICE void start(const RowTile& tile, KeyBlocks block, int first, int end) const {
#pragma unroll 1
    for (int i = first; i < end && warp_ == kProducer && block + i; ++i)
      produce(look_up(tile, block + i), (state_ + i) % kStages);
  }

  ORTOPS_DEVICE KeyTile<T>& current() const { return stages_[uniform(state_ % kStages)]; }

  ORTOPS_DEVICE KeyBits<kKeys> acquire(const RowTile& tile, KeyBlocks block) {
    if (warp_ == kProducer) next_ = look_up(tile, block + kStages);
    barriers_.full[state_ % kStages].wait(state_ / kStages);
    const KeyBits<kKeys> visible = barriers_.visible[state_ % kStages];
    if (!__all_sync(kAllLanes, visible.all())) {
      zero_hidden_rows(current(), visible, warp_, kWarps);
      __syncthreads();
    }
    return visible;
  }

  ORTOPS_DEVICE void while_multiplying(KeyBlocks) const {}

  ORTOPS_DEVICE void release(KeyBlocks block) {
    if (warp_ < 4) {
      ptx::arrive_at_barrier(kKeysUsed, kThreads);
    } else {
      ptx::sync_barrier(kKeysUsed, kThreads);
      if (warp_ == kProducer && block + kStages) produce(next_, state_ % kStages);
    }
    ++state_;
  }

 private:
  static constexpr int kProducer = 4;  // a warp
  static constexpr int kKeysUsed = 3;  // a named barrier

  ORTOPS_DEVICE TmaLoad<kKeys> look_up(const RowTile& tile, KeyBlocks block) const {
    return {p_, cache_, tile.sequence, tile.sequence.first_slot, tile.keys, block.first_key()};
  }

  ORTOPS_DEVICE void produce(const TmaLoad<kKeys>& load, unsigned stage) const {
    if (lane_index() == 0) barriers_.visible[stage] = load.visible;
    load.template start</*kReadOnce=*/true>(cache_, stages_[stage], 0, 0, barriers_.full[stage]);
  }

  const Params& p_;
  const CacheMap& cache_;
  KeyTile<T>* const stages_;
  KeyBarriers& barriers_;
  const int warp_ = warp_index();
  TmaLoad<kKeys> next_;
  unsigned state_ = 0;
};

// The next block's codes load during Q K', and all threads convert them during P V.
template <class T>
class ConvertedKeys {
 public:
  static constexpr bool kCanAppend = false;

  ORTOPS_DEVICE ConvertedKeys(const Params& p, const CacheMap&, KeyTile<T>* stages, KeyBarriers&)
      : p_(p), stages_(stages) {}

  ORTOPS_DEVICE void start(const RowTile& tile, KeyBlocks block, int first, int) {
    if (first > 0) return;
    next_ = Loader(p_, tile, block.first_key());
    load_next(tile, block, stage_);
    convert(stage_);
  }

  ORTOPS_DEVICE KeyTile<T>& current() const { return stages_[stage_]; }

  ORTOPS_DEVICE KeyBits<kKeys> acquire(const RowTile& tile, KeyBlocks block) {
    const KeyBits<kKeys> visible = visible_;
    __syncthreads();
    if (block + 1) load_next(tile, block + 1, stage_ ^ 1);
    return visible;
  }

  ORTOPS_DEVICE void while_multiplying(KeyBlocks block) const {
    if (block + 1) convert(stage_ ^ 1);
  }

  ORTOPS_DEVICE void release(KeyBlocks) { stage_ ^= 1; }

 private:
  using Loader = TileLoader<kKeys, kThreads>;

  ORTOPS_DEVICE void load_next(const RowTile& tile, KeyBlocks block, int stage) {
    visible_ = next_.visible();
    next_.load(p_.key, p_.key_tail, 0, stages_[stage]);
    next_ = Loader(p_, tile, (block + 1).first_key());
  }

  ORTOPS_DEVICE void convert(int stage) const {
    Loader::finish_load(p_.key, 0, stages_[stage]);
    ptx::fence_async_proxy();
    __syncwarp();
  }

  const Params& p_;
  KeyTile<T>* const stages_;
  Loader next_;
  KeyBits<kKeys> visible_;  // of the block that was last loaded
  int stage_ = 0;
};

}  // namespace ortops::cuda::mla
