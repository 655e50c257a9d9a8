// The tiles that forward and backward pass share: a block of queries, a run of keys, their scores.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "cpu/rows.h"

namespace ortops::cpu {

// Multiples of the product's 6 x 16 block. With heads of 128, a task's buffers fit a 512 KB cache.
constexpr int kBlockLanes = 96;
constexpr int kTileKeys = 48;

// Floats that a thread keeps from task to task, so that a step allocates nothing.
class Matrix {
 public:
  // The contents are left undefined.
  void reshape(int rows, int columns);
  void fill(float value);
  // Zeroes a row from `column` up to the padding.
  void pad(int row, int column) {
    if (column % kPadding == 0) return;
    std::fill(this->row(row) + column, this->row(row) + padded(column), 0.f);
  }

  float* row(int index) const { return rows_[index]; }
  float* data() const { return rows_[0]; }
  const float* const* rows() const { return rows_.data(); }
  int stride() const { return stride_; }

 private:
  std::vector<float> storage_;
  std::vector<float*> rows_;
  int stride_ = 0;
};

// Consecutive (query, head) pairs of one KV head. They share every key that is loaded.
struct Block {
  Sequence s;
  int kv_head = 0;
  Divisor group;
  int first_query = 0;
  int first_member = 0;  // of the group, in lane 0
  int lanes = 0;

  // The block whose lane 0 is pair number `first` of the sequence.
  Block(const Problem& p, const Sequence& s, int kv_head, int64_t first);

  int query(int lane) const { return first_query + group.quotient(first_member + lane); }
  int token(int lane) const { return s.first_token + query(lane); }
  int head(int lane) const {
    const int pair = first_member + lane;
    return kv_head * group + pair - group.quotient(pair) * group;
  }
  // Of the lane in a (M, N) tensor.
  int64_t index(const Problem& p, int lane) const {
    return int64_t{token(lane)} * p.heads + head(lane);
  }
  KeyRange keys(const Problem& p) const {
    return visible_keys(p, s, first_query, query(lanes - 1));
  }

  // Too few lanes to be worth a vector: products run along the channels instead.
  bool is_narrow() const { return lanes <= kPadding; }
};

inline int64_t pair_count(const Problem& p, const Sequence& s) {
  return int64_t{s.queries} * p.group();
}

// Up to kTileKeys keys that can be read. Hidden ones are left out, so their contents never matter.
struct KeyTile {
  int count = 0;
  int keys[kTileKeys];
  int slots[kTileKeys];
  bool consecutive = false;  // whether each slot follows the one before

  // Takes the next keys from the front of `range` whose slots `wanted` accepts; false at its end.
  template <class Wanted>
  bool take(const Problem& p, const Sequence& s, KeyRange& range, const Wanted& wanted) {
    for (count = 0; count < kTileKeys && range.begin < range.end; ++range.begin) {
      keys[count] = range.begin;
      slots[count] = read_slot(p, s, range.begin);
      count += slots[count] != kNoSlot && wanted(slots[count]);
    }
    consecutive = true;
    for (int i = 1; i < count; ++i) consecutive &= slots[i] == slots[i - 1] + 1;
    return count > 0;
  }

  bool take(const Problem& p, const Sequence& s, KeyRange& range) {
    if (p.mask.keys || p.lengths.layout == Layout::kPaged) {
      return take(p, s, range, [](int) { return true; });
    }
    const int size = std::min(kTileKeys, range.end - range.begin), first = range.begin;
    std::iota(keys, keys + size, first);
    std::iota(slots, slots + size, slot_of(p, s, first));
    range.begin += count = size;
    consecutive = true;
    return count > 0;
  }
};

// K or V of a tile, as rows of floats padded with zeros.
class TileRows {
 public:
  // `tail` holds the channels after those of `cache`, if it has any.
  void load(const Primitives& simd, const Block& block, const KeyTile& tile, const Cache& cache,
            const Cache& tail = {});

  const float* const* rows() const { return rows_; }
  // Between the rows, which are evenly spaced for a block that is not narrow.
  int stride() const { return stride_; }

 private:
  Matrix copy_;
  const float* rows_[kTileKeys];
  int stride_ = 0;
};

// Q, or the output's gradient: a row of channels for each lane of a block.
class LaneRows {
 public:
  // Calls `write(lane, row)` for each lane.
  template <class Write>
  void load(const Primitives& simd, const Block& block, int width, const Write& write) {
    width_ = width;
    by_lane_.reshape(block.lanes, width);
    for (int lane = 0; lane < block.lanes; ++lane) {
      write(lane, by_lane_.row(lane));
      by_lane_.pad(lane, width);
    }
    if (block.is_narrow()) return;
    by_channel_.reshape(width, block.lanes);
    simd.transpose({by_channel_.data(), by_channel_.stride(), rows(), block.lanes, width, false});
  }

  // The dot product of each key's row with each lane's. A narrow block waits on memory, so it
  // fetches the `upcoming` rows meanwhile.
  void multiply(const Primitives& simd, const Block& block, const TileRows& keys,
                const TileRows& upcoming, Scores out) const;

  const float* const* rows() const { return by_lane_.rows(); }

 private:
  Matrix by_lane_;
  Matrix by_channel_;
  int width_ = 0;
};

// Everything up to the softmax.
class Scorer {
 public:
  // Prepares the block's queries: norm, rotary and scale.
  void start(const Primitives& simd, const Problem& p, const Block& block);
  // Loads the tile's K and V. The scores are capped, biased, and -inf where a lane does not see a
  // key. All are valid until the next call.
  Scores score(const Primitives& simd, const Problem& p, const Block& block, const KeyTile& tile);

  bool sees(int lane, int key) const { return begins_[lane] <= key && key < ends_[lane]; }
  const LaneRows& queries() const { return queries_; }
  const TileRows& keys() const { return keys_; }
  const TileRows& values(const Problem& p) const { return p.latent ? keys_ : values_; }

 private:
  void add_bias(const Primitives& simd, const Problem& p, const Block& block, const KeyTile& tile,
                Scores scores);

  LaneRows queries_;
  TileRows keys_;
  TileRows values_;
  int begins_[kBlockLanes];  // of the keys that each lane sees
  int ends_[kBlockLanes];
  int64_t bias_rows_[kBlockLanes];
  float bias_[kBlockLanes][kTileKeys];
  alignas(64) float scores_[kTileKeys * kBlockLanes];
};

// sums[lane] = keep[lane] * sums[lane] + the rows of the tile, weighted by that lane. A null `keep`
// keeps nothing.
inline void add_weighted_rows(const Primitives& simd, const Block& block, Scores weights,
                              const float* const* rows, int width, const float* keep,
                              Matrix& sums) {
  simd.multiply({sums.data(), sums.stride(), keep, weights.data, 1, weights.lanes, rows,
                 block.lanes, padded(width), weights.keys});
}

// One per thread, made on first use.
template <class Workspace>
Workspace& thread_workspace() {
  thread_local const auto workspace = std::make_unique<Workspace>();
  return *workspace;
}

}  // namespace ortops::cpu
