// Runs the threads of one block, and checks that they agree at every barrier and shuffle.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarpSize = 32;

// A kernel bound to its arguments.
struct Kernel {
  const void* address;
  void (*body)(const void* arguments);
  const void* arguments;
  size_t argument_bytes;
};

// Returns what went wrong, or nothing.
std::string run_block(const Kernel& kernel, unsigned index, unsigned threads);

// For device code. The indices never change under a thread's feet, which is what `const` promises.
[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
bool barrier(int line, bool vote = false);  // returns whether any thread's vote is true
uint64_t shuffle_xor(unsigned mask, uint64_t value, int lanes, int line);

// Ends the block from inside one of its threads, before that thread does any harm.
[[noreturn]] void fault(const char* what, const char* file = nullptr, int line = 0);

}  // namespace emulator
