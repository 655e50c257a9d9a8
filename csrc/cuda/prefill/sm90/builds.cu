// The 16-bit builds of Hopper's prefill kernel.

#include "cuda/prefill/sm90/kernel.cuh"

namespace ortops::cuda {
namespace {

using namespace sm90;

template <class T>
void launch_16_bit(const Params& p, const PrefillPlan& plan, const WorkList& work,
                   const Context& on) {
  const CacheMap values = map_cache<T>(p, work.value, work.scratch_slots, plan.keys);
  with_constant<64, 128, 192, 256, 512>(prefill_head_dims(p).key, [&](auto head_dim) {
    constexpr int kHeadDim = head_dim.value;
    const auto launch_build = [&](auto traits) {
      if constexpr (kHeadDim == 64) {
        if (plan.rows == 192)
          return launch_prefill<Block<T, T, 64, 192, traits.value>>(p, work, values, on);
      }
      launch_prefill<Block<T, T, kHeadDim, 128, traits.value>>(p, work, values, on);
    };
    if constexpr (kHeadDim <= 128) {
      with_traits<kCommonDense, kCommon>(p, launch_build);
    } else if constexpr (kHeadDim == 256) {  // such heads often come with a softcap
      with_traits<kCommonDense & ~kNoSoftcap>(p, launch_build);
    } else {
      with_traits(p, launch_build);
    }
  });
}

}  // namespace

void launch_prefill_sm90(const Params& p, const PrefillPlan& plan, const WorkList& work,
                         const Context& on) {
  with_type(p.format, [&](auto type) { launch_16_bit<decltype(type)>(p, plan, work, on); });
}

}  // namespace ortops::cuda
