// The length inputs of the operators whose sequences lie back to back.
#pragma once

#include "ort/tensor.h"

namespace ortops::ort {

// Sets B, M and the offsets of the queries.
void lower_query_offsets(Problem& p, Layout layout, const Tensor& query, const Tensor& offsets);

// An int32 for each sequence, or null if the input is absent.
const int32_t* per_sequence(const Problem& p, const Tensor& tensor);

// Sets the pages and the bounds that follow from them.
void lower_paging(Problem& p, const Tensor& key_cache, const Tensor& block_table);

// The shape of a tensor with one `row` for each slot and KV head.
void expect_paged(const Problem& p, const Tensor& cache, int64_t row);

}  // namespace ortops::ort
