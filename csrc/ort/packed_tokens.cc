#include "ort/packed_tokens.h"

#include <algorithm>
#include <climits>

namespace ortops::ort {

void lower_query_offsets(Problem& p, Layout layout, const Tensor& query, const Tensor& offsets) {
  offsets.expect(kInt32, {kAny}, "(batch + 1)");
  require(offsets.shape[0] > 0, "input '", offsets.name,
          "' is empty; expected batch + 1 entries, the first of them 0");
  p.lengths.layout = layout;
  p.lengths.batch = offsets.extent(0) - 1;
  p.lengths.tokens = p.max_queries = query.extent(0);
  p.lengths.query_offsets = offsets.as<int32_t>();
}

const int32_t* per_sequence(const Problem& p, const Tensor& tensor) {
  return tensor ? tensor.expect(kInt32, {p.lengths.batch}, "(batch)").as<int32_t>() : nullptr;
}

void lower_paging(Problem& p, const Tensor& key_cache, const Tensor& block_table) {
  Paging& paging = p.paging;
  key_cache.expect_shape({kAny, kAny, p.kv_heads, kAny},
                         "(blocks, block size, kv_num_heads, head size)");
  require(key_cache.shape[1] > 0, "input 'key_cache' has shape ", key_cache.shape,
          "; expected a block size of at least 1");
  block_table.expect(kInt32, {p.lengths.batch, kAny}, "(batch, blocks per sequence)");
  paging.blocks = key_cache.extent(0);
  paging.block_size = Divisor(key_cache.extent(1));
  paging.slots = narrow_count(int64_t{paging.blocks} * paging.block_size, INT_MAX,
                              "cache slots (blocks * block size)");
  paging.block_table = block_table.as<int32_t>();
  paging.max_blocks = block_table.extent(1);
  p.lengths.total_limit = p.max_keys = static_cast<int>(
      std::min<int64_t>(int64_t{paging.max_blocks} * paging.block_size, kMaxPosition));
}

void expect_paged(const Problem& p, const Tensor& cache, int64_t row) {
  cache.expect_shape({p.paging.blocks, p.paging.block_size, p.kv_heads, row},
                     "(blocks, block size, kv_num_heads, head size as stored)");
}

}  // namespace ortops::ort
