// The launch before a long step with `position_ids`: it finds the sequences that leave the rotary
// tables, and gathers each token's angles, so that prompts wait for no ids and merge no M-RoPE
// axes.

#include "cuda/kvcache/append.cuh"
#include "cuda/kvcache/positions.cuh"
#include "cuda/launch.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCheckers = sizeof(uint64_t);  // blocks for a sequence: one for each byte of its flag

ORTOPS_DEVICE void check(const Problem& p, uint64_t* flags) {
  ptx::begin_kernel();
  const Sequence s = read_lengths(p, blockIdx.x / kCheckers);
  const int thread = blockIdx.x % kCheckers * kThreads + threadIdx.x;
  const bool bad = __syncthreads_or(sees_bad_id<4>(p, s, thread, kCheckers * kThreads));
  if (threadIdx.x == 0) reinterpret_cast<uint8_t*>(flags)[blockIdx.x] = bad;
}

// `prepare` starts too late to do this during the previous kernel.
ORTOPS_DEVICE void prefetch_heads(const Problem& p, int token, int first_head, int step) {
  if (!p.new_key.data || token >= p.lengths.tokens || !is_early(p, token)) return;
#pragma unroll 1
  for (int head = first_head; head < p.kv_heads; head += step) {
    for (int line = 0; line * kLineChannels < p.head_size; ++line)
      prefetch_new_head(p, token, head, line);
  }
}

// A thread has eight pairs of one token. They are only moved, so either 16-bit type will do.
ORTOPS_DEVICE void gather(const Problem& p, const WorkList& work, int64_t thread) {
  const int parts = p.rotary.pairs / 8, token = thread / parts,
            part = thread - int64_t{token} * parts;
  prefetch_heads(p, token, part, parts);
  ptx::begin_kernel();
  const bool in_step = token < p.lengths.tokens;
  const HeadPart cos_sin =
      HeadTransform<Half>(p, Norm{}, part, parts).cos_sin(TableRows(p, Sequence{}, token, in_step));
  if (in_step) keep_angles(p, work, token, part, cos_sin);
}

__global__ void __launch_bounds__(kThreads)
    positions_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work,
                     uint64_t* flags) {
  const int64_t thread = thread_in_grid() - int64_t{p.lengths.batch} * kCheckers * kThreads;
  thread < 0 ? check(p, flags) : gather(p, work, thread);
}

}  // namespace

void launch_positions(const Params& p, const WorkList& work, uint64_t* bad_positions,
                      const Context& on) {
  const int64_t gathering = work.cos ? int64_t{p.lengths.tokens} * p.rotary.pairs / 8 : 0;
  const int64_t blocks =
      int64_t{p.lengths.batch} * kCheckers + ceil_div<int64_t>(gathering, kThreads);
  launch(positions_kernel, {dim3(blocks), kThreads}, on, p, work, bad_positions);
}

}  // namespace ortops::cuda
