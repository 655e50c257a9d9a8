// On x86-64 compiled for any processor, with AVX2, FMA and F16C, and with AVX-512 besides.
#include "cpu/simd/conversions.h"
#include "cpu/simd/products.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/softmax.h"

namespace ortops::cpu {

const Primitives ORTOPS_PRIMITIVES = {ORTOPS_PRIMITIVES_NAME,
                                      multiply,
                                      dots,
                                      transpose,
                                      scale,
                                      rotate,
                                      softcap,
                                      mask,
                                      softmax,
                                      softmax_one_lane,
                                      softmax_backward,
                                      widen,
                                      narrow};

}  // namespace ortops::cpu
