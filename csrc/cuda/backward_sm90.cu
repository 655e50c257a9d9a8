#include "cuda/backward.cuh"
#include "cuda/products_sm90.cuh"
#include "cuda/ptx/tma.cuh"

namespace ortops::cuda {
namespace {

struct WarpgroupProducts {
  ORTOPS_DEVICE static void publish() {
    ptx::fence_async_proxy();
    __syncthreads();
  }

  template <class T, class Operand>
  ORTOPS_DEVICE static void transposed(float (&c)[1][kGradTile / 8][4], const Operand& a,
                                       const Operand& b) {
    start_product_transposed<T>(c[0], a, 0, b);
  }

  template <class T, class Sum, class Weights, class Operand>
  ORTOPS_DEVICE static void plain(Sum& c, const Weights& a, const Operand& b) {
    start_product<T>(c[0], a[0], b);
  }

  template <class Sum>
  ORTOPS_DEVICE static void wait(Sum& first, Sum& second) {
    ptx::wait_for_products<0>();
    ptx::pin(first);
    ptx::pin(second);
  }
};

}  // namespace

void launch_backward_sm90(const Job& p, const Prompts& prompts, const Gradients& grads,
                          const Context& on) {
  launch_backward_on<WarpgroupProducts>(p, prompts, grads, on);
}

}  // namespace ortops::cuda
