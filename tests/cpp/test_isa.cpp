// The choice of instruction set. It has most to say on an emulated processor that lacks some.
#include <doctest/doctest.h>

#include <stdexcept>

#include "cpu/isa.h"

namespace complexnorm::cpu {
namespace {

TEST_CASE("asking for an instruction set never gives one that the processor lacks") {
  const auto supported = supported_isas();
  CHECK(supported.front() == &kBaseline);
  for (const InstructionSet* isa : supported) CHECK(&isa_at_most(isa->name) == isa);
  CHECK(&isa_at_most("avx512") == supported.back());
}

TEST_CASE("an unknown instruction set is named in the error") {
  CHECK_THROWS_WITH_AS(isa_at_most("mmx"), doctest::Contains("'mmx'"), std::invalid_argument);
}

}  // namespace
}  // namespace complexnorm::cpu
