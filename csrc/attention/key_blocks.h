// The one walk over the blocks of keys that a tile of queries visits:
//
//   for (KeyBlocks block(tile.keys, 64); block; ++block) attend(block.first_key());
#pragma once

#include "attention/mask.h"

namespace ortops {

class KeyBlocks {
 public:
  // The first block begins at a multiple of `alignment`, and so possibly before `keys`.
  ORTOPS_SHARED KeyBlocks(KeyRange keys, int size, unsigned alignment)
      : key_(keys.begin / alignment * alignment), end_(keys.end), step_(size) {}

  ORTOPS_SHARED KeyBlocks(KeyRange keys, int size) : KeyBlocks(keys, size, size) {}

  // The share of one of `workers` that take the blocks in turn.
  ORTOPS_SHARED KeyBlocks interleaved(int worker, int workers) const {
    KeyBlocks share = *this;
    share.key_ += worker * step_;
    share.step_ *= workers;
    return share;
  }

  // The block that comes `count` steps later, which may be past the end.
  ORTOPS_SHARED KeyBlocks operator+(int count) const {
    KeyBlocks later = *this;
    later.key_ += count * step_;
    return later;
  }

  ORTOPS_SHARED KeyBlocks& operator++() { return *this = *this + 1; }
  ORTOPS_SHARED explicit operator bool() const { return key_ < end_; }
  ORTOPS_SHARED int first_key() const { return key_; }

 private:
  int key_, end_, step_;
};

}  // namespace ortops
