// The switch between the mutants of test_mutations.py, which all share one build.
#pragma once

#include <cstdlib>

namespace emulator {

// Uninstrumented, or the emulator would take its load for a kernel's access to the host's memory.
[[gnu::const, gnu::noinline, gnu::no_sanitize("thread")]] inline int chosen_mutant() {
  static const int number = std::atoi(std::getenv("MUTANT"));
  return number;
}

}  // namespace emulator
