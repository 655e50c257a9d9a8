// Prefill on Hopper, as in FlashAttention-3: persistent blocks whose warps have roles.
// docs/architecture.md has a diagram of the pipeline.
#pragma once

#include "cuda/prefill/sm90/mainloop.cuh"
#include "cuda/prefill/sm90/producer.cuh"
#include "cuda/prefill/sm90/scheduler.cuh"
#include "cuda/prefill/specialize.cuh"

namespace ortops::cuda::sm90 {

constexpr unsigned kCommon = kCommonPositions | kCommonSoftmax | kNoSoftcap;
constexpr unsigned kCommonDense = kCommon | kDenseCache | kNoKeyMaskOrMrope | kNoGate;

template <class Block>
__global__ void __launch_bounds__(Block::kWarps * 32, 1)
    prefill_kernel(const __grid_constant__ Params params, const __grid_constant__ WorkList work,
                   const __grid_constant__ TileScheduler scheduler,
                   const __grid_constant__ CacheMap keys, const __grid_constant__ CacheMap values,
                   const __grid_constant__ OutputMap output) {
  using Barriers = typename Block::Barriers;
  alignas(Barriers) __shared__ uint8_t barrier_bytes[sizeof(Barriers)];
  Barriers& barriers = *reinterpret_cast<Barriers*>(barrier_bytes);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(keys.map);
    ptx::prefetch_map(values.map);
    if (output.has_boxes) ptx::prefetch_map(output.map);
    barriers.init();
    ptx::fence_async_proxy();
  }
  __syncwarp();
  // The consumers wait for that at a barrier of their own, with their first Q already on its way.
  constexpr int kProducerThreads = Block::kFirstConsumerWarp * 32;
  constexpr int kConsumersAndFirstWarp = Block::kConsumers * kWarpgroup + 32;
  if (threadIdx.x < 32) ptx::arrive_at_barrier(Block::kInitBarrier, kConsumersAndFirstWarp);
  if (threadIdx.x < kProducerThreads) ptx::sync_barrier(0, kProducerThreads);

  const Params& p = specialized<Block::kTraits>(params);
  const Block block{p, work, shared_storage<typename Block::Storage, Block::kSmemBytes>(),
                    barriers};
  // Each role finds its warp anew, since one number for all would be spilled.
  if (uniform(threadIdx.x >= kWarpgroup) != 1) {
    ptx::shrink_registers<Block::kProducerRegisters>();
    const int warp = warp_index();
    if (warp == 2) return scheduler.run(block);
    ptx::begin_kernel();  // the other roles wait for the scheduler
    if (warp == 0) produce_keys(block, keys);
    if (warp == 1) produce_values(block, values);
  } else if (Block::kHasQueryProducer && warp_index() < Block::kFirstConsumerWarp) {
    ptx::shrink_registers<Block::kQueryRegisters>();
    produce_queries(block, (warp_index() - 4) * 32);
  } else {
    // The previous kernel has waited for all that Q needs, so the first Q loads while it runs.
    const WorkTile guess = scheduler.guess_first_tile(block);
    if (guess.rows > 0)
      block.template start_queries<16>(guess, (warp_index() - Block::kFirstConsumerWarp) * 16, 0);
    ptx::sync_barrier(Block::kInitBarrier, kConsumersAndFirstWarp);
    ptx::grow_registers<Block::kConsumerRegisters>();
    Consumer<Block>(block, output, warp_index() - Block::kFirstConsumerWarp).run(guess);
  }
}

template <class Block>
void launch_prefill(const Params& p, const WorkList& work, const CacheMap& values,
                    const Context& on) {
  const int slices = Block::column_slices(p);
  const int blocks =
      lesser<int64_t>(int64_t{work.max_tiles} * p.kv_heads * slices, on.device.sm_count);
  launch(prefill_kernel<Block>, {dim3(blocks), Block::kWarps * 32, Block::kSmemBytes}, on, p, work,
         TileScheduler(p, work, slices, blocks),
         map_cache<typename Block::Operand>(p, work.key, work.scratch_slots, Block::kKeys), values,
         Block::kStagesOutput ? map_output(p) : OutputMap{});
}

}  // namespace ortops::cuda::sm90
