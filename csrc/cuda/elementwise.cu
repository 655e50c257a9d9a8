// The kernels that only stream memory: cache moves, MergeAttention, float8 outputs and
// qk_output.

#include "cuda/common/rows.cuh"

namespace ortops::cuda {
namespace {

// The rows of one head are contiguous, so a move is one copy for each sequence and head.
template <class Word>
__global__ void move_kernel(const __grid_constant__ Params p, const CacheMove move) {
  ptx::begin_kernel();
  const int64_t row = move.row_bytes / sizeof(Word);
  const int64_t source_size = row * move.source_rows, target_size = row * move.target_rows;
  for (int head = blockIdx.y; head < p.lengths.batch * p.kv_heads; head += gridDim.y) {
    const int64_t skip = move.evict ? evicted_rows(p, read_lengths(p, head / p.kv_heads)) * row : 0;
    const Word* source = static_cast<const Word*>(move.source) + head * source_size;
    Word* target = static_cast<Word*>(move.target) + head * target_size;
#pragma unroll 4
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < target_size;
         i += gridDim.x * blockDim.x) {
      target[i] = i + skip < source_size ? source[i + skip] : Word{};
    }
  }
}

// A warp for each row.
__global__ void merge_kernel(const MergeProblem p) {
  ptx::begin_kernel();
  for (int64_t row = thread_in_grid() / 32; row < p.rows; row += threads_in_grid() / 32) {
    const float lses[2] = {p.lses[0][row], p.lses[1][row]};
    const float top = pivot(fmaxf(lses[0], lses[1]));
    const float weights[2] = {expf(lses[0] - top), expf(lses[1] - top)};
    const float sum = weights[0] + weights[1];
    for (int64_t i = row * p.width + lane_index(); i < (row + 1) * p.width; i += 32) {
      float merged = 0.f;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        // An empty side's output is not read: it may hold anything.
        if (lses[side] != -INFINITY)
          merged += weights[side] / sum * load_float(p.format, p.outputs[side], i);
      }
      store_float(p.format, p.output, i, merged);
    }
    __syncwarp();
    if (p.lse && lane_index() == 0) p.lse[row] = top + logf(sum);
  }
}

// A warp for each row.
__global__ void narrow_kernel(const __grid_constant__ Params p, const void* wide,
                              const Routing done) {
  ptx::begin_kernel();
  const Affine map{p.output_code_scale ? *p.output_code_scale : 1.f, 0.f};
  for (int64_t row = thread_in_grid() / 32; row < int64_t{p.lengths.tokens} * p.heads;
       row += threads_in_grid() / 32) {
    const int token = unsigned(row) / p.heads;
    const Sequence s = owner_of(p, token);
    if (owns(s, token) && done.is_prefill(s)) continue;
    for (int64_t i = row * p.value_size + lane_index(); i < (row + 1) * p.value_size; i += 32)
      static_cast<uint8_t*>(p.output)[i] =
          quantize(p.output_format, map, load_float(p.format, wide, i));
  }
}

// qk_output, from the prepared Q and the log-sum-exp: a thread for each entry.
__global__ void scores_kernel(const __grid_constant__ Params p) {
  ptx::begin_kernel();
  const int width = p.scores.width, padded_queries = p.lengths.padded_queries;
  const int64_t entries = int64_t{p.lengths.tokens} * p.heads * width;
  for (int64_t i = thread_in_grid(); i < entries; i += threads_in_grid()) {
    const int row = i / width, token = row / p.heads, position = i % width;
    const RowPlace place{token % padded_queries, row % p.heads};
    const Sequence s = read_lengths(p, token / padded_queries);
    const int key = position - s.origin;
    const bool in_range = owns(s, token) && visible_keys(p, s, place.query).contains(key);
    const int slot = in_range ? read_slot(p, s, key) : kNoSlot;
    float entry = owns(s, token) || is_padding(p, token) ? 0.f : NAN;
    if (slot != kNoSlot) {
      const int64_t query = p.query.index(token, place.head);
      double dot = 0.;
      for (int c = 0; c < p.head_size; ++c) {
        dot += load_float(p.format, p.query.data, query + c) *
               p.read_key(slot, place.head / p.group_size, c);
      }
      entry = full_score(p, s, place, key, dot);
      if (p.scores_are_probabilities)
        entry = p.lse[row] == -INFINITY ? 0.f : expf(entry - p.lse[row]);
    }
    store_float(p.format, p.scores.data,
                p.scores.index(s.index, place.head, place.query) + position, entry);
  }
}

}  // namespace

void launch_move(const Params& p, const CacheMove& move, const Context& on) {
  const int64_t heads = int64_t{p.lengths.batch} * p.kv_heads;
  const int64_t bytes = int64_t{move.target_rows} * move.row_bytes;
  if (heads == 0 || bytes == 0) return;
  const bool wide = (reinterpret_cast<uintptr_t>(move.source) |
                     reinterpret_cast<uintptr_t>(move.target) | move.row_bytes) %
                        sizeof(uint4) ==
                    0;
  LaunchShape shape = cover(bytes / (wide ? sizeof(uint4) : 1) / 4, on);
  shape.grid.y = lesser<int64_t>(heads, 65535);
  launch(wide ? move_kernel<uint4> : move_kernel<uint8_t>, shape, on, p, move);
}

void launch_merge(const MergeProblem& p, const Context& on) {
  launch(merge_kernel, cover(p.rows * 32, on), on, p);
}

void launch_narrow(const Params& p, const void* wide, const Routing& done, const Context& on) {
  launch(narrow_kernel, cover(int64_t{p.lengths.tokens} * p.heads * 32, on), on, p, wide, done);
}

void launch_scores(const Params& p, const Context& on) {
  launch(scores_kernel, cover(int64_t{p.lengths.tokens} * p.heads * p.scores.width, on), on, p);
}

}  // namespace ortops::cuda
