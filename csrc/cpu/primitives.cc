#include "cpu/primitives.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ortops::cpu {

const Primitives& best_primitives() {
#ifdef __x86_64__
  static const bool has_avx2 = [] {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  }();
  if (has_avx2) return kAvx2Primitives;
#endif
  return kPortablePrimitives;
}

const Primitives& chosen_primitives() {
  const char* setting = std::getenv("ORTOPS_CPU_KERNELS");
  const std::string name = setting ? setting : "";
  if (name.empty() || name == best_primitives().name) return best_primitives();
  if (name == kPortablePrimitives.name) return kPortablePrimitives;
  throw std::invalid_argument("ORTOPS_CPU_KERNELS is '" + name + "'; expected 'portable', or '" +
                              best_primitives().name + "', the default on this processor");
}

}  // namespace ortops::cpu
