// The backward kernel on mma.sync.

#include "cuda/backward/kernel.cuh"
#include "cuda/common/gemm_sm80.cuh"

namespace ortops::cuda::backward {
namespace {

struct WarpGemm {
  ORTOPS_DEVICE static void publish() { __syncthreads(); }

  template <class T, class Operand>
  ORTOPS_DEVICE static void qk(float (&c)[1][kTile / 8][4], const Operand& a, const Operand& b) {
#pragma unroll
    for (int e = 0; e < kTile / 2; ++e) c[0][e / 4][e % 4] = 0.f;
    gemm_qk<T>(c, a, threadIdx.x / 32 * 16, b);
  }

  template <class T, class Sum, class Left, class Operand>
  ORTOPS_DEVICE static void pv(Sum& c, const Left& a, const Operand& b) {
    gemm_pv<T>(c, a, b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum&, Sum&) {}
};

}  // namespace

void launch_sm80(const Params& p, const WorkList& work, const Gradients& grads, const Context& on) {
  launch_on<WarpGemm>(p, work, grads, on);
}

}  // namespace ortops::cuda::backward
