// The launch before a prompt or a separate append: K and V go to the cache in 16-byte accesses,
// outputs that no kernel will write are cleared, and one block lists the prompts' tiles.

#include "cuda/append.cuh"
#include "cuda/prompts.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 128;

// A thread has one part of one head of one token.
struct AppendShape {
  int lanes_log2;   // for a head
  int64_t threads;  // whole blocks
};

template <class T, Format kFormat>
ORTOPS_DEVICE void append(const Job& p, const AppendShape& shape, int64_t thread) {
  const unsigned row = thread >> shape.lanes_log2, lanes = 1 << shape.lanes_log2;
  const int token = row / p.kv_heads;
  const bool in_step = token < p.lengths.tokens;
  // The kernel that checks positions has waited for all inputs, so K and V can load meanwhile.
  const bool overlaps = p.lengths.bad_positions;
  if (!overlaps) ptx::begin_kernel();
  NewPart<T, kFormat> part(p, token, row % p.kv_heads, thread & (lanes - 1), lanes, in_step);
  if (overlaps) ptx::begin_kernel();
  const Sequence s = in_step ? owner_of(p, token) : Sequence{};
  part.transform(p.angles_by_token ? TableRows(owns(s, token) ? token : -1)
                                   : TableRows(p, s, token - s.first_token, owns(s, token)));
  part.write(owns(s, token) ? write_slot(p, s, token - s.first_token) : kNoSlot);
}

// The first block lists, the next ones append, and the rest clear: none waits for another's job.
template <class T, Format kFormat>
__global__ void __launch_bounds__(kThreads, 8)
    prepare_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts,
                   const AppendShape shape) {
  const int64_t thread = thread_in_grid() - kThreads;
  if (blockIdx.x > 0 && thread < shape.threads) return append<T, kFormat>(p, shape, thread);
  ptx::begin_kernel();
  if (blockIdx.x > 0) {
    clear_unowned_outputs(p, thread - shape.threads, threads_in_grid() - kThreads - shape.threads);
  } else if (prompts.tiles) {
    list_prompt_tiles<kThreads>(p, prompts);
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
  AppendShape shape{};
  while (kPartWidth << shape.lanes_log2 < widest) ++shape.lanes_log2;
  const int64_t threads = int64_t{p.lengths.tokens} * p.kv_heads << shape.lanes_log2;
  shape.threads = append ? round_up<int64_t>(threads, kThreads) : 0;
  const int64_t clearing = prompts.tiles ? ceil_div(p.lengths.tokens, kThreads) : 0;
  const Geometry geometry{dim3(1 + shape.threads / kThreads + clearing), kThreads};
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    const Format format = append ? p.key.format : p.format;
    auto kernel = prepare_kernel<T, kFormatOf<T>>;
    if (format == Format::kInt8) kernel = prepare_kernel<T, Format::kInt8>;
    if (format == Format::kInt4) kernel = prepare_kernel<T, Format::kInt4>;
    if (format == Format::kFloat8E4M3) kernel = prepare_kernel<T, Format::kFloat8E4M3>;
    if (is_unsigned(format)) kernel = prepare_kernel<T, Format::kUInt8>;
    launch(kernel, geometry, on, p, prompts, shape);
  });
}

}  // namespace ortops::cuda
