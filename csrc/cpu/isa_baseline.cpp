// 128-bit vectors in whatever the compiler targets by default: SSE2 on x86-64, NEON on AArch64.
#include "cpu/isa.h"
#include "cpu/simd/instruction_set.h"

namespace complexnorm::cpu {
namespace {

struct Baseline : Portable<16> {
  static constexpr char kName[] = "baseline";
};

}  // namespace

const InstructionSet kBaseline = kInstructionSet<Baseline>;

}  // namespace complexnorm::cpu
