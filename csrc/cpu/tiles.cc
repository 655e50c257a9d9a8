#include "cpu/tiles.h"

namespace ortops::cpu {

void Matrix::reshape(int rows, int columns) {
  constexpr int kLine = 16;
  // An odd number of cache lines, so that a column spreads over all the sets of the cache.
  const int stride = (ceil_div(columns, kLine) | 1) * kLine;
  if (stride == stride_ && rows == static_cast<int>(rows_.size())) return;
  stride_ = 0;  // until nothing can throw
  storage_.resize(std::max<size_t>(storage_.size(), rows * stride + kLine));
  rows_.resize(rows);
  stride_ = stride;
  float* first = storage_.data();
  while (reinterpret_cast<uintptr_t>(first) % (kLine * sizeof(float)) != 0) ++first;
  for (int i = 0; i < rows; ++i) rows_[i] = first + i * stride;
}

void Matrix::fill(float value) { std::fill_n(data(), rows_.size() * stride_, value); }

Block::Block(const Problem& p, const Sequence& sequence, int head, int64_t first)
    : s(sequence),
      kv_head(head),
      group(p.group()),
      first_query(static_cast<int>(first / group)),
      first_member(static_cast<int>(first % group)),
      lanes(static_cast<int>(std::min<int64_t>(kBlockLanes, pair_count(p, s) - first))) {}

void TileRows::load(const Primitives& simd, const Block& block, const KeyTile& tile,
                    const Cache& cache, const Cache& tail) {
  const bool is_ready = cache.format == Format::kFloat32 && cache.width % kPadding == 0;
  if (is_ready && tail.width == 0 && block.is_narrow()) {
    for (int i = 0; i < tile.count; ++i) {
      rows_[i] = reinterpret_cast<const float*>(cache.row(tile.slots[i], block.kv_head));
    }
    return;
  }
  copy_.reshape(kTileKeys, cache.width + tail.width);
  for (int i = 0; i < tile.count; ++i) {
    float* row = copy_.row(i);
    read_cache_row(simd, cache, tile.slots[i], block.kv_head, row);
    if (tail.width > 0) read_cache_row(simd, tail, tile.slots[i], block.kv_head, row + cache.width);
    copy_.pad(i, cache.width + tail.width);
    rows_[i] = row;
  }
}

void LaneRows::transpose(int lanes) {
  by_channel_.reshape(width_, lanes);
  for (int channel = 0; channel < width_; ++channel) {
    float* column = by_channel_.row(channel);
    const float* source = by_lane_.data() + channel;
    for (int lane = 0; lane < lanes; ++lane) column[lane] = source[lane * by_lane_.stride()];
    by_channel_.pad(channel, lanes);
  }
}

void LaneRows::multiply(const Primitives& simd, const Block& block, const TileRows& keys,
                        const TileRows& upcoming, Scores out) const {
  if (block.is_narrow()) {
    std::fill_n(out.data, out.keys * out.lanes, 0.f);
    simd.dots({out.data, out.lanes, keys.rows(), rows(), upcoming.rows(), out.keys, block.lanes,
               padded(width_)});
    return;
  }
  // One chain of additions over a very wide head would round too often for fp32 results.
  constexpr int kChain = 256;
  float ones[kTileKeys];
  std::fill_n(ones, kTileKeys, 1.f);
  for (int first = 0; first < width_; first += kChain) {
    simd.multiply({out.data, out.lanes, first > 0 ? ones : nullptr, keys.matrix().data() + first,
                   keys.matrix().stride(), 1, by_channel_.rows() + first, out.keys, out.lanes,
                   std::min(kChain, width_ - first)});
  }
}

void Scorer::start(const Primitives& simd, const Problem& p, const Block& block) {
  Prologue prologue(simd, p, p.query_norm);
  const auto scale_by = [size = p.head_size](float factor, float* row) {
    for (int i = 0; i < size; ++i) row[i] *= factor;
  };
  queries_.load(block, p.head_size, [&](int lane, float* row) {
    const int query = block.query(lane);
    if (lane == 0 || query != block.query(lane - 1)) {
      prologue.move_to(block.s, query);
      visible_[lane] = visible_keys(p, block.s, query);
    } else {
      visible_[lane] = visible_[lane - 1];
    }
    read_floats(simd, p.query_format, p.query.data,
                p.query.index(block.token(lane), block.head(lane)), p.head_size, row);
    if (p.query_code_scale) scale_by(*p.query_code_scale, row);
    prologue.apply(row);
    scale_by(p.scale, row);
  });
}

Scores Scorer::score(const Primitives& simd, const Problem& p, const Block& block,
                     const KeyTile& tile) {
  const Scores scores = {scores_, tile.count, padded(block.lanes)};
  keys_.load(simd, block, tile, p.key, p.key_tail);
  if (!p.latent) values_.load(simd, block, tile, p.value);
  queries_.multiply(simd, block, keys_, values(p), scores);
  if (p.softcap > 0.f) simd.softcap(scores, p.softcap);

  const int first = tile.keys[0], last = tile.keys[tile.count - 1];
  for (int lane = 0; lane < block.lanes; ++lane) {
    float* column = scores_ + lane;
    if (p.bias.data) {
      const int64_t row =
          p.bias.index(block.s.index, block.head(lane), block.query(lane)) + block.s.origin;
      float bias[kTileKeys];
      if (last - first < tile.count) {
        read_floats(simd, p.format, p.bias.data, row + first, tile.count, bias);
      } else {
        for (int i = 0; i < tile.count; ++i)
          bias[i] = load(p.format, p.bias.data, row + tile.keys[i]);
      }
      for (int i = 0; i < tile.count; ++i) column[i * scores.lanes] += bias[i];
    }
    if (sees(lane, first) && sees(lane, last)) continue;
    for (int i = 0; i < tile.count; ++i) {
      if (!sees(lane, tile.keys[i])) column[i * scores.lanes] = -INFINITY;
    }
  }
  return scores;
}

}  // namespace ortops::cpu
