// What every operator lowers to. Pointers are in the memory of the back end's device, and null
// means absent. Symbols: B sequences, M tokens, N query heads, Nkv KV heads, D and Dv head sizes;
// per sequence P cached, Q new and T total tokens.
#pragma once

#include "attention/cache.h"
#include "attention/divisor.h"

namespace ortops {

// Bounds positions and windows, so that sums of a few of them fit an int.
constexpr int kMaxPosition = 1 << 29;

// Activations as (token, head, channel). Strides count elements.
struct Tokens {
  void* data = nullptr;
  int64_t token_stride = 0;
  int head_stride = 0;

  ORTOPS_SHARED int64_t index(int64_t token, int head) const {
    return token * token_stride + head * head_stride;
  }
};

enum class Layout : uint8_t { kDense, kPaged, kRagged };

// The operator's length inputs as they came. `read_lengths` in lengths.h reads them.
struct Lengths {
  Layout layout = Layout::kDense;
  int batch = 0;   // B
  int tokens = 0;  // M, or B * S

  int padded_queries = 0;             // dense: S
  const int32_t* last_key = nullptr;  // dense: T - 1; without it, T is `total_limit`
  const int32_t* queries = nullptr;   // dense, optional: Q
  int window_rows = 0;                // dense: C of a window-sized cache, else 0

  const int32_t* query_offsets = nullptr;  // paged and ragged: (B + 1)
  const int32_t* past = nullptr;         // paged: P; otherwise optional: the first query's position
  int past_stride = 1;                   // 0 if one entry serves all sequences
  const int32_t* keys = nullptr;         // paged and read-only: T
  const int32_t* key_offsets = nullptr;  // ragged: (B + 1)

  // A sequence beyond these is invalid. They follow from shapes: the cache's capacity, the widths
  // of the bias and the key mask, and the rows of a past that is copied.
  int total_limit = 0;
  int past_limit = kMaxPosition;
};

struct Paging {
  int slots = 0;                         // in the whole cache; under 2^31
  int slots_per_sequence = 0;            // dense: Nkv * C
  const int32_t* block_table = nullptr;  // paged: (B, max_blocks)
  int max_blocks = 0;
  Divisor block_size;
  int blocks = 0;
  const int32_t* slot_mapping = nullptr;  // (M): redirects the write
};

struct Norm {
  const void* weight = nullptr;  // (D), of the activation format
  float epsilon = 0.f;
  float shift = 0.f;
};

constexpr int kMostAxes = 3;  // of M-RoPE

struct Rotary {
  const void* cos = nullptr;  // (rows, pairs), of the activation format; null without do_rotary
  const void* sin = nullptr;
  int rows = 0;
  int pairs = 0;  // R
  int offset = 0;
  bool interleaved = false;
  const int64_t* position_ids = nullptr;  // (axes, M)
  int axes = 1;                           // 3 with M-RoPE
  int sections[kMostAxes] = {};
  bool sections_interleaved = false;

  ORTOPS_SHARED bool has_row(int64_t id) const { return uint64_t(id) < uint64_t(rows); }

  ORTOPS_SHARED int axis_of(int pair) const {
    if (axes == 1) return 0;
    if (!sections_interleaved) return (pair >= sections[0]) + (pair >= sections[0] + sections[1]);
    if (pair % 3 == 1 && pair < 3 * sections[1]) return 1;
    return pair % 3 == 2 && pair < 3 * sections[2] ? 2 : 0;
  }

  // Bit i says whether pair `first + i` follows `axis`, which is 1 or 2.
  ORTOPS_SHARED uint32_t columns_of(int axis, int first) const {
    const auto below = [&](int pair) { return (1u << lesser(greater(pair - first, 0), 8)) - 1; };
    if (sections_interleaved) return (0x249u << axis) >> first % 3 & below(3 * sections[axis]);
    const int begin = axis == 1 ? sections[0] : sections[0] + sections[1];
    return below(begin + sections[axis]) & ~below(begin);
  }
};

// A query at p sees the keys in (p - left, p + right]. Causal is right = 0.
struct Mask {
  int left = kMaxPosition;
  int right = 0;
  const uint8_t* keys = nullptr;  // (B, key_stride): zero hides a key
  int64_t key_stride = 0;
  const int32_t* spans = nullptr;  // (B, span_count, 2)
  int span_count = 0;
};

// (B, N, S, total) of the activation format. Strides count elements, and are 0 to broadcast.
struct ScoreTensor {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int width = 0;

  ORTOPS_SHARED int64_t index(int sequence, int head, int query) const {
    return sequence * batch_stride + head * head_stride + query * query_stride;
  }
};

struct Problem {
  // Of activations, tables, norm weights, bias and sinks. With a float8 query it is bfloat16
  // unless one of those is given.
  Format format = Format::kFloat32;
  Format query_format = Format::kFloat32;   // `format`, or a float8
  Format output_format = Format::kFloat32;  // `format`, or a float8
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int value_size = 0;

  Lengths lengths;
  // What the host knows, to size launches: shapes, tightened by attention_metadata.
  int max_queries = 0;
  int max_keys = 0;

  Tokens query;
  Tokens gate;       // laid out like the query
  Tokens new_key;    // absent: nothing is appended
  Tokens new_value;  // absent in the latent layout
  Norm query_norm;
  Norm key_norm;
  Rotary rotary;

  Paging paging;
  Cache key;
  Cache key_tail;  // latent, optional: K's channels from key.width on, unquantized
  Cache value;
  bool latent = false;

  Mask mask;
  ScoreTensor bias;
  float scale = 1.f;
  float softcap = 0.f;
  const void* sinks = nullptr;  // (N)
  bool zero_sink = false;       // smooth softmax; `sinks` overrides it
  float output_scale = 1.f;
  const float* query_code_scale = nullptr;   // float8: value = code * scale
  const float* output_code_scale = nullptr;  // likewise
  bool batch_invariant = false;
  bool fp8_compute = false;  // prompts may round Q and the probabilities to e4m3

  void* output = nullptr;  // (M, N, Dv); zero for padding, NaN for a sequence with a fault
  float* lse = nullptr;    // (M, N); -inf for padding
  ScoreTensor scores;      // qk_output; zero where masked
  bool scores_are_probabilities = false;

  ORTOPS_SHARED int group() const { return heads / kv_heads; }

  // -inf adds nothing to the softmax.
  ORTOPS_SHARED float sink(int head) const {
    return sinks ? load_float(format, sinks, head) : zero_sink ? 0.f : -INFINITY;
  }

  ORTOPS_SHARED float read_key(int64_t slot, int head, int channel) const {
    return channel < key.width ? key.read(slot, head, channel)
                               : key_tail.read(slot, head, channel - key.width);
  }
};

ORTOPS_SHARED int widest(const Problem& p) { return greater(p.head_size, p.value_size); }

// Moves a dense cache between buffers of different row counts: target row r is source row
// r + skip, or zero where the source has none.
struct CacheMove {
  const void* source = nullptr;  // (B, Nkv, source_rows, row_bytes)
  void* target = nullptr;        // (B, Nkv, target_rows, row_bytes); never overlaps the source
  int source_rows = 0;
  int target_rows = 0;
  int row_bytes = 0;
  bool evict = false;  // skip is `evicted_rows` of lengths.h, else 0
};

struct MergeProblem {
  Format format = Format::kFloat32;
  int64_t rows = 0;  // M * N
  int width = 0;     // Dv
  const void* outputs[2] = {};
  const float* lses[2] = {};
  void* output = nullptr;
  float* lse = nullptr;
};

struct GradProblem {
  Problem forward;                    // read-only and paged; its output and lse are inputs here
  const void* output_grad = nullptr;  // (M, N, Dv)
  void* query_grad = nullptr;         // (M, N, D)
  void* key_grad = nullptr;           // like the caches; written whole
  void* value_grad = nullptr;
};

}  // namespace ortops
