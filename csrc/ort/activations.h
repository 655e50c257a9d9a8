// A node's per-token tensors: Q, its gate, the new K and V, packed or separate, and the results.
#pragma once

#include "ort/inference.h"
#include "ort/run.h"
#include "ort/settings.h"

namespace ortops::ort {

// The last axis of `tensor` divided by `heads`. `meaning` names that divisor.
int64_t head_size_of(const Tensor& tensor, int64_t heads, const char* meaning);

// Of a query that is not packed.
int64_t query_head_size(const AttentionSettings& settings, bool gated, const Tensor& query);

// Where Q and its gate are, for a problem whose head size is set.
void lower_query(Problem& p, const Tensor& query, bool gated);

// Where the heads of a tensor of K or of V are.
Tokens tokens_of(const Tensor& tensor, int head_size);

// Sets the head sizes, Q, and the new K and V from three tensors. K and V have `tokens` for their
// leading axes.
void lower_separate(Problem& p, const AttentionSettings& settings, bool gated, const Tensor& query,
                    const Tensor& key, const Tensor& value, const Shape& tokens);

// The same from one. V is `value_size` wide, or as wide as K if that is 0.
void lower_packed(Problem& p, const AttentionSettings& settings, bool gated, const Tensor& query,
                  int64_t value_size);

// The width of a V that only its cache shows. Rows of packed codes fit several widths: then the
// answer is `likely` if that is one of them, else the widest.
int64_t value_size_in(const Tensor& cache, Format format, int64_t likely);

// The head size of packed input, if V is as wide as K.
int64_t even_packed_size(const AttentionSettings& settings, bool gated, int64_t width);

// Sets the output and the log-sum-exp, which are shaped after the query.
void claim_results(Problem& p, Run& run, const Tensor& query, size_t output, size_t lse);

// The head size as far as inference can tell, if V is as wide as K.
Dimension infer_head_size(const Inference& graph, const Dimension& query_width, bool packed);

// The width of V likewise, from the new V or its cache; `head_size` if the node has neither.
Dimension infer_value_size(const Inference& graph, const Declared& value, const Declared& cache,
                           const Dimension& head_size);

}  // namespace ortops::ort
