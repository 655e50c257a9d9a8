// The launch before a prompt or a separate append: K and V go to the cache in 16-byte accesses,
// outputs that no kernel will write are cleared, and one block lists the prompts' tiles.
//
// In a short step it does the work of `positions` too. No block can wait for another, so each reads
// all the ids.

#include <algorithm>

#include "cuda/append_run.cuh"
#include "cuda/lean.cuh"
#include "cuda/prompts.cuh"
#include "cuda/tile.cuh"

namespace ortops::cuda {
namespace {

constexpr int kThreadsAlone = 128;
constexpr int kMostThreads = 1024;
constexpr int kMostBesideRuns = 4;  // blocks that list and clear, where runs have finders

struct Preparation {
  Runs runs;
  int first_run_block;
  uint64_t* new_flags;  // `bad_positions`, if this launch is to fill them
};

union Shared {
  Findings found;
  ListedPrompt listed[kMostThreads];
};

// Ids that are still to be checked pass for valid, and the job is done again if one is not.
ORTOPS_DEVICE void list_or_clear(const Job& p, const Prompts& prompts, int blocks,
                                 uint64_t* new_flags, ListedPrompt* listed) {
  const int thread = thread_in_grid(), threads = blocks * blockDim.x;
  ptx::begin_kernel();
  // The first warp has the lengths to wait for.
  const bool is_suspect =
      new_flags && threadIdx.x >= 32 && sees_bad_id(p, threadIdx.x - 32, blockDim.x - 32);
#pragma unroll 1
  for (bool checks_ids = !new_flags;; checks_ids = true) {
    if (blockIdx.x > 0) {
      clear_unowned_outputs(p, thread - blockDim.x, threads - blockDim.x, checks_ids);
    } else if (prompts.tiles) {
      list_prompt_tiles(p, prompts, checks_ids, listed);
    }
    if (checks_ids) return;
    if (!__syncthreads_or(is_suspect)) break;
    flag_sequences(p, new_flags, threadIdx.x, blockDim.x);
  }
#pragma unroll 1
  for (int b = thread; b < p.lengths.batch; b += threads) new_flags[b] = 0;
}

// The first block lists, the next ones clear, and the rest append.
template <class T, Format kFormat, bool kHasFinders, int kRegisters, bool kLoops, unsigned kFacts>
__global__ void __maxnreg__(kRegisters)
    prepare_kernel(const __grid_constant__ Job job, const __grid_constant__ Prompts prompts,
                   const Preparation todo) {
  const Job& p = as_known<kFacts>(job);
  if constexpr (kHasFinders) {
    __builtin_assume(todo.new_flags != nullptr);
    __builtin_assume(p.lengths.bad_positions != nullptr);
  }
  Shared& shared = shared_storage<Shared>();
  uint64_t* new_flags = kHasFinders ? todo.new_flags : nullptr;
  const int run = blockIdx.x - todo.first_run_block;
  if (run < 0) {
    list_or_clear(p, prompts, todo.first_run_block, new_flags, shared.listed);
  } else if (!kHasFinders) {
    append_alone<T, kFormat>(p, todo.runs, run);
  } else if (warp_index() * 32 < todo.runs.finders) {
    find_for_run<T, kLoops>(p, prompts, todo.runs, run, shared.found);
  } else {
    append_as_found<T, kFormat, kLoops>(p, todo.runs, run, new_flags, shared.found);
  }
}

template <class T, bool kHasFinders, int kRegisters, bool kLoops = false>
auto kernel_for(const Job& p, Format cache) {
  constexpr unsigned kDense = kCommonPositions | kDenseCache;
  constexpr unsigned kPaged = kCommonPositions | kPagedCache;
  const auto any = [](auto format) {
    return prepare_kernel<T, format.value, kHasFinders, kRegisters, kLoops, 0>;
  };
  const auto lean = [](auto facts) {
    return prepare_kernel<T, kFormatOf<T>, kHasFinders, kRegisters, kLoops, facts.value>;
  };
  if (cache == Format::kInt8) return any(Constant<Format::kInt8>{});
  if (cache == Format::kInt4) return any(Constant<Format::kInt4>{});
  if (cache == Format::kFloat8E4M3) return any(Constant<Format::kFloat8E4M3>{});
  if (is_unsigned(cache)) return any(Constant<Format::kUInt8>{});
  if (hold_for<kDense>(p)) return lean(Constant<kDense>{});
  if (hold_for<kPaged>(p)) return lean(Constant<kPaged>{});
  return any(Constant<kFormatOf<T>>{});
}

// The most tokens that one run touches.
int tokens_of(const Runs& runs) {
  const bool straddles = runs.heads % runs.token_heads && runs.token_heads % runs.heads;
  return ceil_div(straddles ? runs.heads + runs.token_heads - 1 : runs.heads, runs.token_heads);
}

// With finders, each multiprocessor gets one run if the findings fit, since each reads all the ids.
Runs plan_runs(const Job& p, bool appends, bool has_finders, const Device& device) {
  const int lanes = parts_of(widest(p));
  Runs runs{appends, appends ? p.kv_heads : has_finders ? 1 : 0, __builtin_ctz(lanes)};
  runs.heads = kThreadsAlone / lanes;
  if (!has_finders) return runs;

  const int blocks = greater(device.multiprocessors - kMostBesideRuns, 1);
  const int share = ceil_div(p.lengths.tokens * runs.token_heads, blocks);
  const int most = (Findings::kMostParts / lanes - 1) * runs.token_heads;
  const int warp_heads = ceil_div(32, lanes);
  runs.heads = std::clamp(round_up(share, warp_heads), runs.heads, most / warp_heads * warp_heads);
  const int tokens = tokens_of(runs);
  runs.finders = kSlotFinders + lesser(round_up(tokens * lanes, 32), kMostAngleFinders);
  runs.turns = ceil_div<int>(runs.parts(), kMostThreads - runs.finders);
  runs.loops = runs.turns > 1 || tokens > kSlotFinders || tokens * lanes > kMostAngleFinders;
  return runs;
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
  prompts.max_tiles = plan.most_tiles(p);
  prompts.tiles = on.scratch<PromptTile>(prompts.max_tiles);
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
  if (plan.id_check != IdCheck::kByEach && !plan.prepare_query) {
    const int64_t bytes = bytes_of(p.format, int64_t{p.lengths.tokens} * p.rotary.pairs);
    prompts.cos = on.scratch<uint8_t>(bytes);
    prompts.sin = on.scratch<uint8_t>(bytes);
    prompts.gathered_in_prepare = plan.id_check == IdCheck::kInPrepare;
  }
  return prompts;
}

void launch_prepare(const Job& p, bool append, const Prompts& prompts, const Context& on,
                    uint64_t* new_flags) {
  const Runs runs = plan_runs(p, append, new_flags, on.device);
  const int count = ceil_div(p.lengths.tokens * runs.token_heads, runs.heads);
  const int threads = runs.threads();
  const int wanted = 1 + (prompts.tiles ? ceil_div(p.lengths.tokens, threads) : 0);
  const int others = runs.finders ? lesser(wanted, kMostBesideRuns) : wanted;
  // Large blocks would queue for one multiprocessor's stores while others idle. Asking for half of
  // its shared memory keeps them apart.
  const int bytes =
      runs.finders ? on.device.multiprocessor_shared_bytes / 2 : sizeof(Shared::listed);
  const Format cache = append ? p.key.format : p.format;
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    // The registers let a multiprocessor hold seven small blocks, or one large.
    const auto kernel = !runs.finders ? kernel_for<T, false, 72>(p, cache)
                        : runs.loops  ? kernel_for<T, true, 64, true>(p, cache)
                                      : kernel_for<T, true, 64>(p, cache);
    launch(kernel, {dim3(others + count), threads, bytes}, on, p, prompts,
           Preparation{runs, others, new_flags});
  });
}

}  // namespace ortops::cuda
