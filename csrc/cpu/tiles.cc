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
  if (is_ready && tail.width == 0 && (block.is_narrow() || tile.consecutive)) {
    const auto* first = reinterpret_cast<const float*>(cache.row(0, block.kv_head));
    const int stride = static_cast<int>(cache.slot_stride / sizeof(float));
    const int count = tile.count;
    if (tile.consecutive) {
      const float* row = first + int64_t{tile.slots[0]} * stride;
      for (int i = 0; i < count; ++i, row += stride) rows_[i] = row;
    } else {
      for (int i = 0; i < count; ++i) rows_[i] = first + int64_t{tile.slots[i]} * stride;
    }
    stride_ = stride;
    return;
  }
  copy_.reshape(kTileKeys, cache.width + tail.width);
  stride_ = copy_.stride();
  for (int i = 0; i < tile.count; ++i) {
    float* row = copy_.row(i);
    read_cache_row(simd, cache, tile.slots[i], block.kv_head, row);
    if (tail.width > 0) read_cache_row(simd, tail, tile.slots[i], block.kv_head, row + cache.width);
    copy_.pad(i, cache.width + tail.width);
    rows_[i] = row;
  }
}

void LaneRows::multiply(const Primitives& simd, const Block& block, const TileRows& keys,
                        const TileRows& upcoming, Scores out) const {
  if (block.is_narrow()) {
    // The processor's own prefetching stops at each page, which costs a long decode 40%.
    constexpr int64_t kRowsAhead = 8;
    std::fill_n(out.data, out.keys * out.lanes, 0.f);
    simd.dots({out.data, out.lanes, keys.rows(), rows(), upcoming.rows(),
               kRowsAhead * keys.stride(), out.keys, block.lanes, padded(width_)});
    return;
  }
  // One chain of additions over a very wide head would round too often for fp32 results.
  constexpr int kChain = 256;
  float ones[kTileKeys];
  std::fill_n(ones, kTileKeys, 1.f);
  for (int first = 0; first < width_; first += kChain) {
    simd.multiply({out.data, out.lanes, first > 0 ? ones : nullptr, keys.rows()[0] + first,
                   keys.stride(), 1, by_channel_.rows() + first, out.keys, out.lanes,
                   std::min(kChain, width_ - first)});
  }
}

void Scorer::start(const Primitives& simd, const Problem& p, const Block& block) {
  Prologue prologue(simd, p, p.query_norm);
  const auto first_of = [&](int lane) {
    return p.query.index(block.token(lane), block.head(lane));
  };
  for (int lane = 0; lane < block.lanes; ++lane) {
    prefetch(p.query_format, p.query.data, first_of(lane), p.head_size);
  }
  const float code_scale = p.query_code_scale ? *p.query_code_scale : 1.f;
  int query = -1;
  KeyRange visible;
  queries_.load(simd, block, p.head_size, [&](int lane, float* row) {
    if (query != block.query(lane)) {
      query = block.query(lane);
      prologue.move_to(block.s, query);
      visible = visible_keys(p, block.s, query);
    }
    begins_[lane] = visible.begin;
    ends_[lane] = visible.end;
    bias_rows_[lane] = p.bias.index(block.s.index, block.head(lane), query) + block.s.origin;
    const float* head =
        view_floats(simd, p.query_format, p.query.data, first_of(lane), p.head_size, row);
    if (!prologue.changes_heads()) return simd.scale(row, head, p.head_size, code_scale * p.scale);
    simd.scale(row, head, p.head_size, code_scale);
    prologue.apply(row);
    simd.scale(row, row, p.head_size, p.scale);
  });
}

Scores Scorer::score(const Primitives& simd, const Problem& p, const Block& block,
                     const KeyTile& tile) {
  const Scores scores = {scores_, tile.count, padded(block.lanes)};
  keys_.load(simd, block, tile, p.key, p.key_tail);
  if (!p.latent) values_.load(simd, block, tile, p.value);
  queries_.multiply(simd, block, keys_, values(p), scores);
  if (p.softcap > 0.f) simd.softcap(scores, p.softcap);
  if (p.bias.data) add_bias(simd, p, block, tile, scores);
  // Neither bound falls from one lane to the next, so two corners tell whether all is visible.
  if (!sees(block.lanes - 1, tile.keys[0]) || !sees(0, tile.keys[tile.count - 1])) {
    simd.mask(scores, tile.keys, begins_, ends_);
  }
  return scores;
}

void Scorer::add_bias(const Primitives& simd, const Problem& p, const Block& block,
                      const KeyTile& tile, Scores scores) {
  const int first = tile.keys[0];
  const bool has_holes = tile.keys[tile.count - 1] - first >= tile.count;
  const float* rows[kBlockLanes];
  for (int lane = 0; lane < block.lanes; ++lane) {
    const int64_t row = bias_rows_[lane];
    float* buffer = bias_[lane];
    for (int i = 0; has_holes && i < tile.count; ++i) {
      buffer[i] = load(p.format, p.bias.data, row + tile.keys[i]);
    }
    rows[lane] = has_holes
                     ? buffer
                     : view_floats(simd, p.format, p.bias.data, row + first, tile.count, buffer);
  }
  simd.transpose({scores.data, scores.lanes, rows, block.lanes, tile.count, true});
}

}  // namespace ortops::cpu
