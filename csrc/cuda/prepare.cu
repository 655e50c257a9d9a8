// The launch before a prompt or a separate append: K and V go to the cache in 16-byte accesses,
// outputs that no kernel will write are cleared, and one block lists the prompts' tiles.
//
// After `launch_positions`, which has waited for all inputs, it starts early: it takes every id for
// valid, and waits only when nothing else is left to do.

#include "cuda/append.cuh"
#include "cuda/prompts.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 128;

// The most that leave a thread enough registers not to spill.
constexpr int blocks_per_multiprocessor(int heads) { return heads > 1 ? 5 : 7; }

// A thread has one part of a set of heads of one token.
struct AppendShape {
  int lanes_log2;  // for a set
  int sets;        // for a token
  int first_block;
};

ORTOPS_SHARED bool starts_early(const Problem& p) { return p.lengths.bad_positions; }

template <class T, Format kFormat, int kHeads>
ORTOPS_DEVICE void append(const Job& p, const AppendShape& shape, int64_t thread) {
  const unsigned set = thread >> shape.lanes_log2, lanes = 1 << shape.lanes_log2;
  const int token = set / shape.sets, parts = shape.sets * lanes;
  const bool in_step = token < p.lengths.tokens, is_early = starts_early(p);
  if (!is_early && in_step) prefetch_new_heads(p, token, thread - int64_t{token} * parts, parts);
  is_early ? ptx::drop_stale_lines() : ptx::begin_kernel();
  NewPart<T, kFormat, kHeads> part(p, token, set % shape.sets * kHeads, thread & (lanes - 1), lanes,
                                   in_step);
  const Sequence s = in_step ? owner_of(p, token, /*checks_ids=*/!is_early) : Sequence{};
  const bool owned = owns(s, token);
  HeadPart angles{};
  if (!p.angles_by_token) angles = part.angles(TableRows(p, s, token - s.first_token, owned));
  int slot = owned ? write_slot(p, s, token - s.first_token) : kNoSlot;
  part.normalize();
  if (is_early) {
    ptx::begin_kernel();
    if (p.angles_by_token) angles = part.angles(owned ? token : -1);
    if (p.lengths.bad_positions[s.index]) slot = kNoSlot;
  }
  part.rotate(angles);
  part.write(slot);
}

ORTOPS_DEVICE bool has_bad_positions(const Problem& p) {
  bool bad = false;
#pragma unroll 1
  for (int b = threadIdx.x; b < p.lengths.batch; b += kThreads)
    bad |= p.lengths.bad_positions[b] != 0;
  return __syncthreads_or(bad);
}

// The first block lists, the next ones clear, and the rest append: none waits for another's job.
template <class T, Format kFormat, int kHeads = 1>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(kHeads))
    prepare_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts,
                   const AppendShape shape) {
  const int others = shape.first_block * kThreads;
  if (blockIdx.x >= shape.first_block)
    return append<T, kFormat, kHeads>(p, shape, thread_in_grid() - others);
  bool checks_ids = !starts_early(p);
  checks_ids ? ptx::begin_kernel() : ptx::drop_stale_lines();
#pragma unroll 1
  for (;; checks_ids = true) {
    if (blockIdx.x > 0) {
      clear_unowned_outputs(p, thread_in_grid() - kThreads, others - kThreads, checks_ids);
    } else if (prompts.tiles) {
      list_prompt_tiles<kThreads>(p, prompts, checks_ids);
    }
    if (checks_ids) return;
    ptx::begin_kernel();
    if (!has_bad_positions(p)) return;
  }
}

Cache staged_cache(const Job& p, int width, int slots, const Context& on) {
  Cache cache;
  cache.format = p.format;
  cache.width = width;
  cache.heads = p.kv_heads;
  cache.head_stride = bytes_of(p.format, width);
  cache.slot_stride = cache.head_stride * p.kv_heads;
  cache.data = on.scratch<uint8_t>(cache.slot_stride * slots);
  return cache;
}

}  // namespace

Prompts make_prompts(const Job& p, const Plan& plan, const Context& on) {
  Prompts prompts;
  if (plan.prompt == PromptKernel::kNone) return prompts;
  prompts.routing.threshold = plan.prompt_threshold;
  prompts.tile_rows = plan.prompt_rows;
  const int most_prompts = lesser(p.lengths.batch, p.lengths.tokens / (plan.prompt_threshold + 1));
  prompts.max_tiles = p.lengths.tokens * p.group_size / plan.prompt_rows + greater(most_prompts, 1);
  prompts.tiles = on.scratch<RowTile>(prompts.max_tiles);
  prompts.counters = on.scratch<Prompts::Counters>(1);
  prompts.heads_per_pass = plan.heads_per_pass;
  prompts.key = p.key;
  prompts.value = p.value;
  prompts.staged_slots = plan.staged_slots;
  if (plan.staged_slots) {
    prompts.routing.staged_at = on.scratch<int32_t>(p.lengths.batch);
    prompts.key = staged_cache(p, p.head_size, plan.staged_slots, on);
    prompts.value = staged_cache(p, p.value_size, plan.staged_slots, on);
  }
  if (plan.check_positions && !plan.prepare_query) {
    const int64_t bytes = bytes_of(p.format, int64_t{p.lengths.tokens} * p.rotary.pairs);
    prompts.cos = on.scratch<uint8_t>(bytes);
    prompts.sin = on.scratch<uint8_t>(bytes);
  }
  return prompts;
}

void launch_prepare(const Job& p, bool append, const Prompts& prompts, const Context& on) {
  const int widest = greater(p.head_size, p.value_size);
  const Format format = append ? p.key.format : p.format;
  AppendShape shape{};
  while (kPartWidth << shape.lanes_log2 < widest) ++shape.lanes_log2;
  // With two heads in a set, more are loaded before an early start has to wait. Otherwise more
  // blocks are better, and quantizing lacks the registers.
  const int heads = starts_early(p) && bits_of(format) == 16 ? 2 : 1;
  shape.sets = append ? ceil_div(p.kv_heads, heads) : 0;
  shape.first_block = 1 + (prompts.tiles ? ceil_div(p.lengths.tokens, kThreads) : 0);
  const int64_t threads = int64_t{p.lengths.tokens} * shape.sets << shape.lanes_log2;
  const Geometry geometry{dim3(shape.first_block + ceil_div<int64_t>(threads, kThreads)), kThreads};
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    auto kernel = prepare_kernel<T, kFormatOf<T>>;
    if (heads == 2) kernel = prepare_kernel<T, kFormatOf<T>, 2>;
    if (format == Format::kInt8) kernel = prepare_kernel<T, Format::kInt8>;
    if (format == Format::kInt4) kernel = prepare_kernel<T, Format::kInt4>;
    if (format == Format::kFloat8E4M3) kernel = prepare_kernel<T, Format::kFloat8E4M3>;
    if (is_unsigned(format)) kernel = prepare_kernel<T, Format::kUInt8>;
    launch(kernel, geometry, on, p, prompts, shape);
  });
}

}  // namespace ortops::cuda
