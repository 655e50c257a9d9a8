#include "cuda/backward/kernel.cuh"
#include "cuda/common/gemm_sm80.cuh"

namespace ortops::cuda {
namespace {

struct WarpGemm {
  ORTOPS_DEVICE static void publish() { __syncthreads(); }

  template <class T, class Operand>
  ORTOPS_DEVICE static void transposed(float (&c)[1][kGradTile / 8][4], const Operand& a,
                                       const Operand& b) {
#pragma unroll
    for (int e = 0; e < kGradTile / 2; ++e) c[0][e / 4][e % 4] = 0.f;
    gemm_qk<T>(c, a, threadIdx.x / 32 * 16, b);
  }

  template <class T, class Sum, class Probabilities, class Operand>
  ORTOPS_DEVICE static void plain(Sum& c, const Probabilities& a, const Operand& b) {
    gemm_pv<T>(c, a, b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum&, Sum&) {}
};

}  // namespace

void launch_backward_sm80(const Params& p, const WorkList& work, const Gradients& grads,
                          const Context& on) {
  launch_backward_on<WarpGemm>(p, work, grads, on);
}

}  // namespace ortops::cuda
