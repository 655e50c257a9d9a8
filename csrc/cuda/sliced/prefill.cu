// The sliced main loop on the work list of prefill/.

#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/work_list.cuh"
#include "cuda/sliced/mainloop.cuh"

namespace ortops::cuda {
namespace {

struct PlainCaches {
  const WorkList& work;
  int head;

  template <class Loader, class Target>
  ORTOPS_DEVICE void start(const Loader& loader, bool is_value, Target& tile) const {
    loader.copy(is_value ? work.value : work.key, head, tile);
  }

  template <class Loader, class Target>
  ORTOPS_DEVICE void finish(const Loader&, bool, Target&) const {
    ptx::wait_for_copies<0>();
  }
};

template <class Mainloop>
constexpr int kSmemBytes = Mainloop::kShape.smem_bytes(false);

template <class Mainloop>
__global__ void __launch_bounds__(Mainloop::kWarps * 32)
    sliced_prefill_kernel(const __grid_constant__ Params p, const __grid_constant__ WorkList work) {
  ptx::begin_kernel();
  const WorkTile& tile = tile_of_block(work);
  if (tile.kv_head >= p.kv_heads) return;

  Mainloop loop(p, tile);
  loop.run(p, tile, work.scratch_slots ? &tile.first_slot : nullptr,
           shared_storage<typename Mainloop::Storage, kSmemBytes<Mainloop>>(),
           PlainCaches{work, tile.kv_head});
  float factors[2];
  loop.softmax.finish(factors);
  using T = typename Mainloop::Element;
  apply_gate<T>(p, tile, loop.first_row, loop.first_column(), loop.output[0]);
  store_output<T>(p, tile, loop.first_row, loop.first_column(), loop.output[0], factors);
}

}  // namespace

void launch_sliced_prefill(const Params& p, const WorkList& work, const Context& on) {
  sliced::with_mainloop<sliced::kPrefillShapes>(p, [&](auto* loop) {
    using Mainloop = std::remove_pointer_t<decltype(loop)>;
    launch(sliced_prefill_kernel<Mainloop>,
           {dim3(work.max_tiles * p.kv_heads), Mainloop::kWarps * 32, kSmemBytes<Mainloop>}, on, p,
           work);
  });
}

}  // namespace ortops::cuda
