// Compiled twice on x86-64: with AVX2, FMA and F16C, and for any processor.
#include "cpu/simd/conversions.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"

namespace ortops::cpu {

const Primitives ORTOPS_PRIMITIVES = {ORTOPS_PRIMITIVES_NAME, multiply, dots,  softcap, softmax,
                                      softmax_backward,       widen,    narrow};

}  // namespace ortops::cpu
