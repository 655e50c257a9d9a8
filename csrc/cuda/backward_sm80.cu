#include "cuda/backward.cuh"
#include "cuda/products_sm80.cuh"

namespace ortops::cuda {
namespace {

struct WarpProducts {
  ORTOPS_DEVICE static void publish() { __syncthreads(); }

  template <class T, class Operand>
  ORTOPS_DEVICE static void transposed(float (&c)[1][kGradTile / 8][4], const Operand& a,
                                       const Operand& b) {
#pragma unroll
    for (int e = 0; e < kGradTile / 2; ++e) c[0][e / 4][e % 4] = 0.f;
    warp_product_transposed<T>(c, a, threadIdx.x / 32 * 16, b);
  }

  template <class T, class Sum, class Weights, class Operand>
  ORTOPS_DEVICE static void plain(Sum& c, const Weights& a, const Operand& b) {
    warp_product<T>(c, a, b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum&, Sum&) {}
};

}  // namespace

void launch_backward_sm80(const Job& p, const Prompts& prompts, const Gradients& grads,
                          const Context& on) {
  launch_backward_on<WarpProducts>(p, prompts, grads, on);
}

}  // namespace ortops::cuda
