// The sliced main loop on the work list of prefill/.

#include "cuda/prefill/epilogue.cuh"
#include "cuda/prefill/work_list.cuh"
#include "cuda/sliced/mainloop.cuh"

namespace ortops::cuda {
namespace {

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
           [&](const auto& loader, bool is_value, auto& target) {
             loader.copy(is_value ? work.value : work.key, tile.kv_head, target);
           });
  float factors[2];
  loop.softmax.finish(factors);
  store_output<typename Mainloop::Element>(p, tile, loop.first_row, loop.first_column(),
                                           loop.output[0], factors);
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
