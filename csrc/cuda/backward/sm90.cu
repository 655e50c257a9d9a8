#include "cuda/backward/kernel.cuh"
#include "cuda/common/gemm_sm90.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {
namespace {

struct WarpgroupGemm {
  ORTOPS_DEVICE static void publish() {
    ptx::fence_async_proxy();
    __syncthreads();
  }

  template <class T, class Operand>
  ORTOPS_DEVICE static void transposed(float (&c)[1][kGradTile / 8][4], const Operand& a,
                                       const Operand& b) {
    issue_qk<T>(c[0], a, 0, b);
  }

  template <class T, class Sum, class Probabilities, class Operand>
  ORTOPS_DEVICE static void plain(Sum& c, const Probabilities& a, const Operand& b) {
    issue_pv<T>(c[0], a[0], b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum& first, Sum& second) {
    ptx::wgmma_wait<0>();
    ptx::pin(first);
    ptx::pin(second);
  }
};

}  // namespace

void launch_backward_sm90(const Params& p, const WorkList& work, const Gradients& grads,
                          const Context& on) {
  launch_backward_on<WarpgroupGemm>(p, work, grads, on);
}

}  // namespace ortops::cuda
