// Prompts on Hopper. Blocks are persistent, and claim items as deal.cuh says.
//
// In the first warpgroup, one warp claims, one loads K, one loads V, and a mover brings the gate
// and takes the output. The math warps' own instructions are what limits them, so where registers
// allow, they look for new maxima only when the old ones fail, and a warpgroup of porters brings Q.

#include "cuda/lean.cuh"
#include "cuda/prefill_feeders.cuh"
#include "cuda/prefill_math.cuh"

namespace ortops::cuda {
namespace {

using ptx::kWarpgroup;

constexpr unsigned kLean = kCommonPositions | kCommonSoftmax;
constexpr unsigned kLeanDense = kLean | kDenseCache | kNoKeyMask;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kWarps * 32, 1)
    prefill_sm90_kernel(const __grid_constant__ Job job, const __grid_constant__ Prompts prompts,
                        const __grid_constant__ Deal deal, const __grid_constant__ CacheMap keys,
                        const __grid_constant__ CacheMap values,
                        const __grid_constant__ Movers movers) {
  using Signals = typename Kernel::Signals;
  alignas(Signals) __shared__ uint8_t signal_bytes[sizeof(Signals)];
  Signals& signals = *reinterpret_cast<Signals*>(signal_bytes);
  // The math warps meet the signals at a barrier of their own, with their first Q on its way.
  constexpr int kOtherThreads = Kernel::kFirstMathWarp * 32;
  constexpr int kMathAndFirstWarp = Kernel::kGroups * kWarpgroup + 32;
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    signals.init();
    ptx::fence_async_proxy();
  }
  __syncwarp();
  if (threadIdx.x < 32) ptx::arrive_at_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
  if (threadIdx.x < kOtherThreads) ptx::sync_barrier(0, kOtherThreads);

  const Job& p = as_known<Kernel::kFacts>(job);
  const Kernel block{p, prompts, deal, shared_storage<typename Kernel::Tiles>(), signals};
  Feeders<Kernel> feeders{block};
  MathWarps<Kernel> math{block};
  // The tests agree, but the first puts the loaders' code first, which only a lean kernel gains by.
  // Each role finds its warp anew. One number for all would be spilled.
  if (Kernel::kFacts ? uniform(threadIdx.x >= kWarpgroup) != 1 : warp_index() < 4) {
    ptx::shrink_registers<Kernel::kLoaderRegisters>();
    const int warp = warp_index();
    if (warp == 2) return feeders.claim_items();
    ptx::begin_kernel();  // the others wait for a claim
    if (warp == 0) return feeders.load_keys(keys);
    if (warp == 1) return feeders.load_values(values);
    if constexpr (Kernel::kHasMover) feeders.move_rows(movers);
  } else if (Kernel::kHasPorters && warp_index() < Kernel::kFirstMathWarp) {
    ptx::shrink_registers<Kernel::kPorterRegisters>();
    if constexpr (Kernel::kHasPorters) feeders.carry_queries((warp_index() - 4) * 32);
  } else {
    const Claim guess = math.copy_guessed_queries(warp_index() - Kernel::kFirstMathWarp);
    ptx::sync_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
    ptx::grow_registers<Kernel::kMathRegisters>();
    math.attend(warp_index() - Kernel::kFirstMathWarp, guess);
  }
}

template <class Kernel>
void launch_kernel(const Job& p, const Prompts& prompts, const Context& on) {
  const int blocks =
      lesser<int64_t>(int64_t{prompts.max_tiles} * p.kv_heads, on.device.multiprocessors);
  launch(prefill_sm90_kernel<Kernel>, {dim3(blocks), Kernel::kWarps * 32, Kernel::kBytes}, on, p,
         prompts, Deal(p, prompts, blocks, Kernel::kCosts),
         map_cache(p, prompts.key, prompts.staged_slots, Kernel::kKeys),
         map_cache(p, prompts.value, prompts.staged_slots, Kernel::kKeys),
         Feeders<Kernel>::make_movers(p));
}

template <class T, int kWidth, int kValueWidth, unsigned kFacts>
void launch_prefill(const Job& p, const Prompts& prompts, const Context& on) {
  if (prompts.tile_rows == kShortTileRows)
    return launch_kernel<Prefill<T, kWidth, kValueWidth, kFacts, true>>(p, prompts, on);
  launch_kernel<Prefill<T, kWidth, kValueWidth, kFacts, false>>(p, prompts, on);
}

// With the first of these sets of facts that holds, or with none.
template <class T, int kWidth, unsigned kFacts = 0, unsigned... kOthers>
void launch_leanest(const Job& p, const Prompts& prompts, const Context& on) {
  if (hold_for<kFacts>(p)) return launch_prefill<T, kWidth, kWidth, kFacts>(p, prompts, on);
  if constexpr (kFacts != 0) launch_leanest<T, kWidth, kOthers...>(p, prompts, on);
}

}  // namespace

void launch_prefill_sm90(const Job& p, const Prompts& prompts, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_widths(p, [&](auto width, auto value_width) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value, kValueWidth = decltype(value_width)::value;
      if constexpr (kWidth != kValueWidth) {
        launch_prefill<T, kWidth, kValueWidth, 0>(p, prompts, on);
      } else if constexpr (own_query_parts(kWidth, kLean) > 1) {
        // A lane then takes one head at a time, and gains nothing by kHeadsInFours.
        launch_leanest<T, kWidth, kLeanDense, kLean>(p, prompts, on);
      } else {
        launch_leanest<T, kWidth, kLeanDense | kHeadsInFours, kLean | kHeadsInFours, kLeanDense,
                       kLean>(p, prompts, on);
      }
    });
  });
}

}  // namespace ortops::cuda
