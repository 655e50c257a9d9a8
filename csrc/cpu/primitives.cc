#include "cpu/primitives.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ortops::cpu {
namespace {

// The fastest last.
std::vector<const Primitives*> runnable_primitives() {
  std::vector<const Primitives*> sets{&kPortablePrimitives};
#ifdef __x86_64__
  static const bool has_avx2 = [] {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  }();
  if (has_avx2) sets.push_back(&kAvx2Primitives);
  if (has_avx2 && __builtin_cpu_supports("avx512f")) sets.push_back(&kAvx512Primitives);
#endif
  return sets;
}

}  // namespace

const Primitives& best_primitives() { return *runnable_primitives().back(); }

const Primitives& chosen_primitives() {
  const char* setting = std::getenv("ORTOPS_CPU_KERNELS");
  const std::string name = setting ? setting : "";
  if (name.empty()) return best_primitives();
  std::string names;
  for (const Primitives* set : runnable_primitives()) {
    if (name == set->name) return *set;
    names += (names.empty() ? "'" : " or '") + std::string(set->name) + "'";
  }
  throw std::invalid_argument("ORTOPS_CPU_KERNELS is '" + name + "'; expected " + names +
                              " on this processor");
}

}  // namespace ortops::cpu
