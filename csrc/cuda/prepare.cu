// The launch before a prompt or a separate append: K and V go to the cache in 16-byte accesses,
// outputs that no kernel will write are cleared, and one block lists the prompts' tiles.

#include "cuda/chunk.cuh"
#include "cuda/prompts.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 4;  // they share a token's lookups and angles

// A thread has one chunk of some heads of one token.
struct AppendShape {
  int lanes;  // for a head: a power of two, or whole warps
  int head_sets;
  int64_t threads;  // whole warps
};

template <class T>
ORTOPS_DEVICE void write_any(const Cache& cache, int slot, int head, int channel,
                             const Chunk& chunk) {
  if (cache.format == kFormatOf<T>) {
    write_chunk<kFormatOf<T>, T>(cache, slot, head, channel, chunk);
  } else if (cache.format == Format::kInt8) {
    write_chunk<Format::kInt8, T>(cache, slot, head, channel, chunk);
  } else if (cache.format == Format::kInt4) {
    write_chunk<Format::kInt4, T>(cache, slot, head, channel, chunk);
  } else {
    write_chunk<Format::kFloat8E4M3, T>(cache, slot, head, channel, chunk);
  }
}

template <class T>
ORTOPS_DEVICE void append(const Job& p, const AppendShape& shape, uint64_t thread) {
  const unsigned row = thread / shape.lanes;
  const int channel = (thread - uint64_t{row} * shape.lanes) * 8;
  const int token = row / shape.head_sets, first_head = row % shape.head_sets * kHeadsPerThread;
  const bool in_step = token < p.lengths.tokens, has_value = p.new_value.data != nullptr;

  const HeadTransform<T> transform(p, p.key_norm, channel, shape.lanes);
  typename HeadTransform<T>::Input keys[kHeadsPerThread];
  Chunk values[kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int head = first_head + i;
    const bool valid = in_step && head < p.kv_heads;
    keys[i] = transform.fetch(p.new_key.data, p.new_key.index(token, head), valid);
    values[i] = load_chunk(p.new_value.data, p.new_value.index(token, head) + channel,
                           valid && has_value && channel < p.value_size);
  }
  const Sequence s = in_step ? owner_of(p, token) : Sequence{};
  const bool owned = owns(s, token);
  const auto angles = transform.fetch_angles(s, token - s.first_token, owned);
  const int slot = owned ? write_slot(p, s, token - s.first_token) : kNoSlot;
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    const int head = first_head + i;
    const Chunk key = transform.apply(keys[i], angles);
    if (head >= p.kv_heads) continue;
    write_any<T>(p.key, slot, head, channel, key);
    if (has_value) write_any<T>(p.value, slot, head, channel, values[i]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    prepare_kernel(const __grid_constant__ Job p, const __grid_constant__ Prompts prompts,
                   const AppendShape shape) {
  ptx::begin_kernel();
  if (blockIdx.x == 0) {
    if (prompts.tiles) list_prompt_tiles<kThreads>(p, prompts);
    return;
  }
  const int64_t first = thread_in_grid() - kThreads, threads = threads_in_grid() - kThreads;
  for (int64_t thread = first; thread < shape.threads; thread += threads)
    append<T>(p, shape, thread);
  if (prompts.tiles) clear_unowned_outputs(p, first, threads);
}

// A block for each sequence.
__global__ void check_positions_kernel(const __grid_constant__ Job p, int32_t* bad_positions) {
  ptx::begin_kernel();
  const Sequence s = read_lengths(p, blockIdx.x);
  bool bad = false;
  for (int i = threadIdx.x; i < s.queries; i += blockDim.x)
    bad |= !is_table_row(p, s.first_token + i);
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) bad_positions[blockIdx.x] = bad;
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
  return prompts;
}

void launch_prepare(const Job& p, bool append, const Prompts& prompts, const Context& on) {
  const int widest = greater(p.head_size, p.value_size);
  AppendShape shape{};
  shape.lanes = widest <= 256 ? width_bucket(widest) / 8 : ceil_div(widest, 256) * 32;
  shape.head_sets = ceil_div(p.kv_heads, kHeadsPerThread);
  const int64_t threads = int64_t{p.lengths.tokens} * shape.head_sets * shape.lanes;
  shape.threads = append ? ceil_div<int64_t>(threads, 32) * 32 : 0;
  Geometry geometry = cover(threads, on, kThreads);
  geometry.grid.x += 1;
  with_type(p.format, [&](auto type) {
    launch(prepare_kernel<decltype(type)>, geometry, on, p, prompts, shape);
  });
}

void launch_check_positions(const Job& p, int32_t* bad_positions, const Context& on) {
  launch(check_positions_kernel, {dim3(p.lengths.batch), 512}, on, p, bad_positions);
}

}  // namespace ortops::cuda
