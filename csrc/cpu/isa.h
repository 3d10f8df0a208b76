// Chooses among the instruction sets at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/passes.h"

namespace complexnorm::cpu {

extern const InstructionSet kBaseline;
#ifdef __x86_64__
extern const InstructionSet kAvx2, kAvx512;
#endif

// Those that this processor can run, the best last.
std::vector<const InstructionSet*> supported_isas();

// The best supported one that is no higher than `name`. Throws if there is no such name.
const InstructionSet& isa_at_most(const std::string& name);

// What set_isa was given, or else the best that COMPLEXNORM_CPU_ISA allows.
const InstructionSet& current_isa();
void set_isa(const InstructionSet& isa);

}  // namespace complexnorm::cpu
