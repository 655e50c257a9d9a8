// The backward kernel on wgmma.

#include "cuda/backward/kernel.cuh"
#include "cuda/common/gemm_sm90.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda::backward {
namespace {

struct WarpgroupGemm {
  ORTOPS_DEVICE static void publish() {
    ptx::fence_async_proxy();
    __syncthreads();
  }

  template <class T, class Operand>
  ORTOPS_DEVICE static void qk(float (&c)[1][kTile / 8][4], const Operand& a, const Operand& b) {
    issue_qk<T>(c[0], a, 0, b);
  }

  template <class T, class Sum, class Left, class Operand>
  ORTOPS_DEVICE static void pv(Sum& c, const Left& a, const Operand& b) {
    issue_pv(c[0], a[0].steps, b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum& first, Sum& second) {
    ptx::wgmma_wait<0>();
    ptx::pin(first);
    ptx::pin(second);
  }
};

}  // namespace

void launch_sm90(const Params& p, const WorkList& work, const Gradients& grads, const Context& on) {
  launch_on<WarpgroupGemm>(p, work, grads, on);
}

}  // namespace ortops::cuda::backward
