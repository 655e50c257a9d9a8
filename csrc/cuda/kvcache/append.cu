// The launch before a prompt or a separate append: K and V go to the cache in 16-byte accesses,
// outputs that no kernel will write are cleared, and one block lists the prompts' tiles.
//
// In a short step it does the work of `positions` too. No block can wait for another, so each reads
// all the ids.

#include <algorithm>

#include "cuda/common/smem_tile.cuh"
#include "cuda/kvcache/append_run.cuh"
#include "cuda/prefill/specialize.cuh"
#include "cuda/prefill/work_list.cuh"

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
  ListedSequence listed[kMostThreads];
};

// Ids that are still to be checked pass for valid, and the job is done again if one is not.
ORTOPS_DEVICE void list_or_clear(const Params& p, const WorkList& work, int blocks,
                                 uint64_t* new_flags, ListedSequence* listed) {
  const int thread = thread_in_grid(), threads = blocks * blockDim.x;
  ptx::begin_kernel();
  // The first warp has the lengths to wait for.
  const bool is_suspect =
      new_flags && threadIdx.x >= 32 && sees_bad_id(p, threadIdx.x - 32, blockDim.x - 32);
#pragma unroll 1
  for (bool checks_ids = !new_flags;; checks_ids = true) {
    if (blockIdx.x > 0) {
      clear_unowned_outputs(p, thread - blockDim.x, threads - blockDim.x, checks_ids);
    } else if (work.tiles) {
      list_work_tiles(p, work, checks_ids, listed);
    }
    if (checks_ids) return;
    if (!__syncthreads_or(is_suspect)) break;
    flag_sequences(p, new_flags, threadIdx.x, blockDim.x);
  }
#pragma unroll 1
  for (int b = thread; b < p.lengths.batch; b += threads) new_flags[b] = 0;
}

// The first block lists, the next ones clear, and the rest append.
template <class T, Format kFormat, bool kHasFinders, int kRegisters, bool kLoops, unsigned kTraits>
__global__ void __maxnreg__(kRegisters)
    append_kernel(const __grid_constant__ Params params, const __grid_constant__ WorkList work,
                  const Preparation todo) {
  const Params& p = specialized<kTraits>(params);
  if constexpr (kHasFinders) {
    __builtin_assume(todo.new_flags != nullptr);
    __builtin_assume(p.lengths.bad_positions != nullptr);
  }
  Shared& shared = shared_storage<Shared>();
  uint64_t* new_flags = kHasFinders ? todo.new_flags : nullptr;
  const int run = blockIdx.x - todo.first_run_block;
  if (run < 0) {
    list_or_clear(p, work, todo.first_run_block, new_flags, shared.listed);
  } else if (!kHasFinders) {
    append_alone<T, kFormat>(p, todo.runs, run);
  } else if (warp_index() * 32 < todo.runs.finders) {
    find_for_run<T, kLoops>(p, work, todo.runs, run, shared.found);
  } else {
    append_as_found<T, kFormat, kLoops>(p, todo.runs, run, new_flags, shared.found);
  }
}

template <class T, bool kHasFinders, int kRegisters, bool kLoops = false>
auto kernel_for(const Params& p, Format cache) {
  constexpr unsigned kDense = kCommonPositions | kDenseCache;
  constexpr unsigned kPaged = kCommonPositions | kPagedCache;
  const auto any = [](auto format) {
    return append_kernel<T, format.value, kHasFinders, kRegisters, kLoops, 0>;
  };
  const auto lean = [](auto stats) {
    return append_kernel<T, kFormatOf<T>, kHasFinders, kRegisters, kLoops, stats.value>;
  };
  if (cache == Format::kInt8) return any(Constant<Format::kInt8>{});
  if (cache == Format::kInt4) return any(Constant<Format::kInt4>{});
  if (cache == Format::kFloat8E4M3) return any(Constant<Format::kFloat8E4M3>{});
  if (is_unsigned(cache)) return any(Constant<Format::kUInt8>{});
  if (has_traits<kDense>(p)) return lean(Constant<kDense>{});
  if (has_traits<kPaged>(p)) return lean(Constant<kPaged>{});
  return any(Constant<kFormatOf<T>>{});
}

// The most tokens that one run touches.
int tokens_of(const Runs& runs) {
  const bool straddles = runs.heads % runs.token_heads && runs.token_heads % runs.heads;
  return ceil_div(straddles ? runs.heads + runs.token_heads - 1 : runs.heads, runs.token_heads);
}

// With finders, each SM gets one run if the findings fit, since each reads all the ids.
Runs plan_runs(const Params& p, bool appends, bool has_finders, const Device& device) {
  const int lanes = parts_of(widest(p));
  Runs runs{appends, appends ? p.kv_heads : has_finders ? 1 : 0, __builtin_ctz(lanes)};
  runs.heads = kThreadsAlone / lanes;
  if (!has_finders) return runs;

  const int blocks = greater(device.sm_count - kMostBesideRuns, 1);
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

Cache scratch_cache(const Params& p, int width, int slots, const Context& on) {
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

WorkList make_work_list(const Params& p, const Plan& plan, const Context& on) {
  WorkList work;
  if (plan.prefill == PrefillKernel::kNone) return work;
  work.routing.threshold = plan.prefill_threshold;
  work.tile_rows = plan.prefill_rows;
  work.max_tiles = plan.most_tiles(p);
  work.tiles = on.scratch<WorkTile>(work.max_tiles);
  work.counters = on.scratch<WorkList::Counters>(1);
  work.heads_per_pass = plan.heads_per_pass;
  work.key = p.key;
  work.value = p.value;
  work.scratch_slots = plan.scratch_slots;
  if (plan.scratch_slots) {
    work.routing.scratch_at = on.scratch<int32_t>(p.lengths.batch);
    work.key = scratch_cache(p, p.head_size, plan.scratch_slots, on);
    work.value = scratch_cache(p, p.value_size, plan.scratch_slots, on);
  }
  if (plan.id_check != IdCheck::kByEach && !plan.prepare_query) {
    const int64_t bytes = bytes_of(p.format, int64_t{p.lengths.tokens} * p.rotary.pairs);
    work.cos = on.scratch<uint8_t>(bytes);
    work.sin = on.scratch<uint8_t>(bytes);
    work.gathered_in_prepare = plan.id_check == IdCheck::kInPrepare;
  }
  return work;
}

void launch_append(const Params& p, bool append, const WorkList& work, const Context& on,
                   uint64_t* new_flags) {
  const Runs runs = plan_runs(p, append, new_flags, on.device);
  const int count = ceil_div(p.lengths.tokens * runs.token_heads, runs.heads);
  const int threads = runs.threads();
  const int wanted = 1 + (work.tiles ? ceil_div(p.lengths.tokens, threads) : 0);
  const int others = runs.finders ? lesser(wanted, kMostBesideRuns) : wanted;
  // Large blocks would queue for one SM's stores while others idle. Asking for half of
  // its shared memory keeps them apart.
  const int bytes = runs.finders ? on.device.smem_per_sm / 2 : sizeof(Shared::listed);
  const Format cache = append ? p.key.format : p.format;
  with_type(p.format, [&](auto type) {
    using T = decltype(type);
    // The registers let an SM hold seven small blocks, or one large.
    const auto kernel = !runs.finders ? kernel_for<T, false, 72>(p, cache)
                        : runs.loops  ? kernel_for<T, true, 64, true>(p, cache)
                                      : kernel_for<T, true, 64>(p, cache);
    launch(kernel, {dim3(others + count), threads, bytes}, on, p, work,
           Preparation{runs, others, new_flags});
  });
}

}  // namespace ortops::cuda
