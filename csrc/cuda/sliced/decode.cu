// The sliced main loop on the splits of decode/. It reads a cache of any format.

#include "cuda/decode/state.cuh"
#include "cuda/sliced/mainloop.cuh"

namespace ortops::cuda {
namespace {

struct AnyCaches {
  const Params& p;
  int head;

  template <class Loader, class Target>
  ORTOPS_DEVICE void start(const Loader& loader, bool is_value, Target& tile) const {
    loader.load(is_value ? p.value : p.key, is_value ? Cache{} : p.key_tail, head, tile);
  }

  template <class Loader, class Target>
  ORTOPS_DEVICE void finish(const Loader& loader, bool is_value, Target& tile) const {
    loader.finish_load(is_value ? p.value : p.key, head, tile);
  }
};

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
    loop.run(p, split.tile, nullptr, shared, AnyCaches{p, split.tile.kv_head});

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
