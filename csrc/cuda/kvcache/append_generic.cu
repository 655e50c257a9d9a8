// Norm, rotary and quantization for any size and format. A warp takes one head of one token, as
// floats in shared memory.

#include "cuda/common/rows.cuh"

namespace ortops::cuda {
namespace {

constexpr int kWarps = 4;

class Row {
 public:
  ORTOPS_DEVICE Row(const Params& p, float* shared) : p_(p), x_(shared) {}

  ORTOPS_DEVICE void read(Format format, const Tokens& from, int token, int head, int width,
                          float scale) {
    __syncwarp();
    const int64_t at = from.index(token, head);
#pragma unroll 4
    for (int c = lane_index(); c < width; c += 32) x_[c] = load(format, from.data, at + c) * scale;
    __syncwarp();
  }

  ORTOPS_DEVICE void normalize(const Norm& norm) {
    if (!norm.weight) return;
    float squares = 0.f;
    for (int c = lane_index(); c < p_.head_size; c += 32) squares += x_[c] * x_[c];
    const float inverse = 1.f / sqrtf(lane_sum(squares) / p_.head_size + norm.epsilon);
    for (int c = lane_index(); c < p_.head_size; c += 32) {
      x_[c] = rounded(x_[c] * inverse * (load_float(p_.format, norm.weight, c) + norm.shift));
    }
    __syncwarp();
  }

  ORTOPS_DEVICE void rotate(const Sequence& s, int query) {
    const Rotary& rotary = p_.rotary;
    if (!rotary.cos) return;
    const bool has_row = !rotary.position_ids || is_table_row(p_, s.first_token + query);
    for (int i = lane_index(); i < rotary.pairs; i += 32) {
      const int64_t at =
          int64_t{has_row ? rotary_row(p_, s, query, rotary.axis_of(i)) : 0} * rotary.pairs + i;
      const float cos = has_row ? load_float(p_.format, rotary.cos, at) : NAN,
                  sin = load_float(p_.format, rotary.sin, at);
      float* first = x_ + rotary.offset + (rotary.interleaved ? 2 * i : i);
      float* second = first + (rotary.interleaved ? 1 : rotary.pairs);
      const float a = *first, b = *second;
      *first = rounded(rounded(a * cos) - rounded(b * sin));
      *second = rounded(rounded(b * cos) + rounded(a * sin));
    }
    __syncwarp();
  }

  ORTOPS_DEVICE void write_plain(Format format, void* target, int first, int width) const {
    for (int c = lane_index(); c < width; c += 32) store_float(format, target, c, x_[first + c]);
  }

  // Consumes the row's first `cache.width` channels.
  ORTOPS_DEVICE void write(const Cache& cache, int slot, int head) {
    const int bits = bits_of(cache.format);
    if (bits > 8) return write_plain(cache.format, cache.row(slot, head), 0, cache.width);
    if (cache.scaling == Scaling::kPerGroup) {
      quantize_groups(cache, slot, head);
    } else {
      for (int c = lane_index(); c < cache.width; c += 32) {
        to_code(cache, {cache.fixed_scale(head, c), 0.f}, c);
      }
    }
    __syncwarp();
    for (int byte = lane_index(); byte * 8 < cache.width * bits; byte += 32) {
      uint32_t packed = 0;
      for (int c = byte * 8 / bits; c < cache.width && c * bits < byte * 8 + 8; ++c) {
        packed |= __float_as_uint(x_[c]) << (c * bits - byte * 8 + 8);
      }
      cache.row(slot, head)[byte] = packed >> 8;
    }
  }

 private:
  ORTOPS_DEVICE float rounded(float x) const { return round_float(p_.format, x); }

  ORTOPS_DEVICE void to_code(const Cache& cache, Affine map, int c) {
    x_[c] = __uint_as_float(quantize(cache.format, map, x_[c]));
  }

  // The groups share the warp's lanes.
  ORTOPS_DEVICE void quantize_groups(const Cache& cache, int slot, int head) {
    int lanes = 32;
    while (lanes > 1 && lanes * cache.groups > 32) lanes /= 2;
    const int size = cache.group_size;
    for (int first = 0; first < cache.groups; first += 32 / lanes) {
      const int group = first + lane_index() / lanes, begin = group * size + lane_index() % lanes;
      const int end = lesser((group + 1) * size, cache.width);
      float low = INFINITY, high = -INFINITY;
      for (int c = begin; c < end; c += lanes) low = fminf(low, x_[c]), high = fmaxf(high, x_[c]);
      const Affine map = cache.fit_group(-lane_max(-low, 1, lanes), lane_max(high, 1, lanes));
      for (int c = begin; c < end; c += lanes) to_code(cache, map, c);
      if (group < cache.groups && lane_index() % lanes == 0)
        cache.write_group(slot, head, group, map);
    }
  }

  const Params& p_;
  float* x_;
};

// A token's rows are `kv_heads` of K, as many of V, and then `query_heads` of Q.
__global__ void __launch_bounds__(kWarps * 32, 8)
    append_generic_kernel(const __grid_constant__ Params p, int kv_heads, int query_heads,
                          void* queries, const Routing done) {
  extern __shared__ float row_shared[];
  ptx::begin_kernel();
  Row row(p, row_shared + threadIdx.x / 32 * widest(p));
  const float query_factor =
      copysignf(1.f, p.scale) * (p.query_code_scale ? *p.query_code_scale : 1.f);
  const unsigned per_token = 2 * kv_heads + query_heads;
  for (uint64_t i = thread_in_grid() / 32; i < uint64_t{per_token} * p.lengths.tokens;
       i += threads_in_grid() / 32) {
    const int token = i / per_token, index = i - uint64_t{per_token} * token;
    const bool is_key = index < kv_heads, is_query = index >= 2 * kv_heads,
               is_value = !is_key && !is_query;
    const int head = is_key ? index : index - (is_query ? 2 : 1) * kv_heads;
    const Tokens& source = is_key ? p.new_key : is_query ? p.query : p.new_value;
    const Sequence s = owner_of(p, token);
    if (!source.data || !owns(s, token) || done.is_prefill(s)) continue;
    row.read(is_query ? p.query_format : p.format, source, token, head,
             is_value ? p.value_size : p.head_size, is_query ? query_factor : 1.f);

    if (!is_value) {
      row.normalize(is_key ? p.key_norm : p.query_norm);
      row.rotate(s, token - s.first_token);
    }
    if (is_query) {
      const int64_t at = (int64_t{token} * p.heads + head) * p.head_size;
      row.write_plain(p.format, static_cast<uint8_t*>(queries) + bytes_of(p.format, at), 0,
                      p.head_size);
      continue;
    }
    const int slot = write_slot(p, s, token - s.first_token);
    if (slot == kNoSlot) continue;
    if (is_key && p.key_tail.data) {
      row.write_plain(p.key_tail.format, p.key_tail.row(slot, head), p.key.width, p.key_tail.width);
    }
    row.write(is_key ? p.key : p.value, slot, head);
  }
}

}  // namespace

void launch_append_generic(const Params& p, bool append, void* queries, const Routing& done,
                           const Context& on) {
  const int kv_heads = append ? p.kv_heads : 0, query_heads = queries ? p.heads : 0;
  LaunchShape shape =
      cover(int64_t{p.lengths.tokens} * (2 * kv_heads + query_heads) * 32, on, kWarps * 32);
  shape.smem_bytes = kWarps * widest(p) * sizeof(float);
  launch(append_generic_kernel, shape, on, p, kv_heads, query_heads, queries, done);
}

}  // namespace ortops::cuda
