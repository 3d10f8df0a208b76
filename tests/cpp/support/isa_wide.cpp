// The loops at AVX-512's width, for a target without it. Any machine can run them, and the
// sanitizers see their partial loads and stores, which they do not in masked instructions.
#include "cpu/simd/instruction_set.h"
#include "support/machine.h"

namespace complexnorm::cpu {
namespace {

struct Wide : Portable<64> {
  static constexpr char kName[] = "portable 512-bit";
};

}  // namespace

const InstructionSet kWide = kInstructionSet<Wide>;

}  // namespace complexnorm::cpu
