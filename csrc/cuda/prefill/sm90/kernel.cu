// Prompts on Hopper. Blocks are persistent, and claim items as deal.cuh says.
//
// In the first warpgroup, one warp claims, one loads K, one loads V, and a mover brings the gate
// and takes the output. The math warps' own instructions are what limits them, so where registers
// allow, they look for new maxima only when the old ones fail, and a warpgroup of porters brings Q.

#include "cuda/prefill/sm90/mainloop.cuh"
#include "cuda/prefill/sm90/producer.cuh"
#include "cuda/prefill/specialize.cuh"

namespace ortops::cuda {
namespace {

using ptx::kWarpgroup;

constexpr unsigned kLean = kCommonPositions | kCommonSoftmax;
constexpr unsigned kLeanDense = kLean | kDenseCache | kNoKeyMask;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kWarps * 32, 1)
    prefill_sm90_kernel(const __grid_constant__ Params params,
                        const __grid_constant__ WorkList work,
                        const __grid_constant__ TileScheduler scheduler,
                        const __grid_constant__ CacheMap keys,
                        const __grid_constant__ CacheMap values,
                        const __grid_constant__ Movers movers) {
  using Barriers = typename Kernel::Barriers;
  alignas(Barriers) __shared__ uint8_t signal_bytes[sizeof(Barriers)];
  Barriers& barriers = *reinterpret_cast<Barriers*>(signal_bytes);
  // The math warps meet the signals at a barrier of their own, with their first Q on its way.
  constexpr int kOtherThreads = Kernel::kFirstConsumerWarp * 32;
  constexpr int kMathAndFirstWarp = Kernel::kGroups * kWarpgroup + 32;
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    barriers.init();
    ptx::fence_async_proxy();
  }
  __syncwarp();
  if (threadIdx.x < 32) ptx::arrive_at_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
  if (threadIdx.x < kOtherThreads) ptx::sync_barrier(0, kOtherThreads);

  const Params& p = specialized<Kernel::kTraits>(params);
  const Kernel block{p, work, scheduler, shared_storage<typename Kernel::Tiles>(), barriers};
  Producer<Kernel> producer{block};
  Consumer<Kernel> math{block};
  // The tests agree, but the first puts the loaders' code first, which only a lean kernel gains by.
  // Each role finds its warp anew. One number for all would be spilled.
  if (Kernel::kTraits ? uniform(threadIdx.x >= kWarpgroup) != 1 : warp_index() < 4) {
    ptx::shrink_registers<Kernel::kProducerRegisters>();
    const int warp = warp_index();
    if (warp == 2) return producer.claim_items();
    ptx::begin_kernel();  // the others wait for a claim
    if (warp == 0) return producer.load_keys(keys);
    if (warp == 1) return producer.load_values(values);
    if constexpr (Kernel::kHasMover) producer.move_rows(movers);
  } else if (Kernel::kHasQueryProducer && warp_index() < Kernel::kFirstConsumerWarp) {
    ptx::shrink_registers<Kernel::kQueryRegisters>();
    if constexpr (Kernel::kHasQueryProducer) producer.carry_queries((warp_index() - 4) * 32);
  } else {
    const Assignment guess = math.copy_guessed_queries(warp_index() - Kernel::kFirstConsumerWarp);
    ptx::sync_barrier(Kernel::kSignalsBarrier, kMathAndFirstWarp);
    ptx::grow_registers<Kernel::kConsumerRegisters>();
    math.attend(warp_index() - Kernel::kFirstConsumerWarp, guess);
  }
}

template <class Kernel>
void launch_kernel(const Params& p, const WorkList& work, const Context& on) {
  const int blocks = lesser<int64_t>(int64_t{work.max_tiles} * p.kv_heads, on.device.sm_count);
  launch(prefill_sm90_kernel<Kernel>, {dim3(blocks), Kernel::kWarps * 32, Kernel::kBytes}, on, p,
         work, TileScheduler(p, work, blocks, Kernel::kCosts),
         map_cache(p, work.key, work.scratch_slots, Kernel::kKeys),
         map_cache(p, work.value, work.scratch_slots, Kernel::kKeys),
         Producer<Kernel>::make_movers(p));
}

template <class T, int kHeadDim, int kValueDim, unsigned kTraits>
void launch_prefill(const Params& p, const WorkList& work, const Context& on) {
  if (work.tile_rows == kShortTileRows)
    return launch_kernel<Prefill<T, kHeadDim, kValueDim, kTraits, true>>(p, work, on);
  launch_kernel<Prefill<T, kHeadDim, kValueDim, kTraits, false>>(p, work, on);
}

// With the first of these sets of facts that holds, or with none.
template <class T, int kHeadDim, unsigned kTraits = 0, unsigned... kOthers>
void launch_leanest(const Params& p, const WorkList& work, const Context& on) {
  if (has_traits<kTraits>(p)) return launch_prefill<T, kHeadDim, kHeadDim, kTraits>(p, work, on);
  if constexpr (kTraits != 0) launch_leanest<T, kHeadDim, kOthers...>(p, work, on);
}

}  // namespace

void launch_prefill_sm90(const Params& p, const WorkList& work, const Context& on) {
  with_type(p.format, [&](auto type) {
    with_head_dims(p, [&](auto width, auto value_width) {
      using T = decltype(type);
      constexpr int kHeadDim = decltype(width)::value, kValueDim = decltype(value_width)::value;
      if constexpr (kHeadDim != kValueDim) {
        launch_prefill<T, kHeadDim, kValueDim, 0>(p, work, on);
      } else if constexpr (own_query_parts(kHeadDim, kLean) > 1) {
        // A lane then takes one head at a time, and gains nothing by kHeadsInFours.
        launch_leanest<T, kHeadDim, kLeanDense, kLean>(p, work, on);
      } else {
        launch_leanest<T, kHeadDim, kLeanDense | kHeadsInFours, kLean | kHeadsInFours, kLeanDense,
                       kLean>(p, work, on);
      }
    });
  });
}

}  // namespace ortops::cuda
