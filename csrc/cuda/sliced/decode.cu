// The sliced main loop on the splits of decode/. It reads a cache of any format.

#include "cuda/decode/state.cuh"
#include "cuda/sliced/mainloop.cuh"

namespace ortops::cuda {
namespace {

template <class Mainloop>
constexpr int kSmemBytes = Mainloop::kShape.smem_bytes(true);

template <class Mainloop>
constexpr int kBlocksPerSm = Mainloop::kShape.decode_blocks();

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kWarps * 32, kBlocksPerSm<Mainloop>)
    sliced_decode_kernel(const __grid_constant__ Params p,
                         const __grid_constant__ SplitPlan schedule) {
  __shared__ SplitScheduler scheduler;
  auto& shared = shared_storage<typename Mainloop::Storage, kSmemBytes<Mainloop>>();
  for (scheduler.start_early(p, schedule); scheduler.has_split(); scheduler.advance(p, schedule)) {
    const KeySplit& split = scheduler.split();
    Mainloop loop(p, split.tile);
    loop.run(p, split.tile, nullptr, shared, [&](const auto& loader, bool is_value, auto& target) {
      loader.load(is_value ? p.value : p.key, is_value ? Cache{} : p.key_tail, split.tile.kv_head,
                  target);
    });

    float* states = reinterpret_cast<float*>(&shared);
    __syncthreads();
    write_states<Mainloop::kValueDim>(states, split.tile, loop.first_row, loop.first_column(),
                                      loop.output[0], loop.softmax);
    __syncthreads();
    finish_split(p, schedule, split, {states, Mainloop::kValueDim, 1, 0});
  }
}

}  // namespace

void launch_sliced_decode(const Params& p, const SplitPlan& schedule, const Context& on) {
  sliced::with_mainloop<sliced::kDecodeShapes>(p, [&](auto* loop) {
    using Mainloop = std::remove_pointer_t<decltype(loop)>;
    launch(sliced_decode_kernel<Mainloop>,
           {dim3(schedule.team_size, schedule.teams), Mainloop::kWarps * 32, kSmemBytes<Mainloop>},
           on, p, schedule);
  });
}

}  // namespace ortops::cuda
