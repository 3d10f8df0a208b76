#include "cpu/isa.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace complexnorm::cpu {
namespace {

std::atomic<const InstructionSet*> chosen{nullptr};

#ifdef __x86_64__
// Older versions of Clang do not know this feature in __builtin_cpu_supports.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

}  // namespace

std::vector<const InstructionSet*> supported_isas() {
  std::vector<const InstructionSet*> isas{&kBaseline};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) return isas;
  isas.push_back(&kAvx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back(&kAvx512);
  }
#endif
  return isas;
}

const InstructionSet& isa_at_most(const std::string& name) {
  const char* const names[] = {"baseline", "avx2", "avx512"};
  const size_t level = std::find(std::begin(names), std::end(names), name) - std::begin(names);
  if (level == std::size(names)) {
    throw std::invalid_argument("COMPLEXNORM_CPU_ISA must be baseline, avx2 or avx512, but is '" +
                                name + "'");
  }
  const auto isas = supported_isas();
  return *isas[std::min(level, isas.size() - 1)];
}

const InstructionSet& current_isa() {
  if (!chosen) {
    const char* setting = std::getenv("COMPLEXNORM_CPU_ISA");
    set_isa(setting && *setting ? isa_at_most(setting) : *supported_isas().back());
  }
  return *chosen;
}

void set_isa(const InstructionSet& isa) { chosen = &isa; }

}  // namespace complexnorm::cpu
