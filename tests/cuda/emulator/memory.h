// Checks every load and store of a kernel: bounds, initialisation and races.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator::memory {

enum class Use {
  kInput,   // may only be read
  kOutput,  // must be written before it is read
  kUpdate,  // holds values and may be overwritten
};

// Kernels may touch declared bytes only. An input that is also declared an output becomes kUpdate.
void declare(const void* address, size_t bytes, Use use);
void forget_all();
bool is_written(const void* address, size_t bytes);

// Bytes of global memory that the current launch has moved. What a thread reads right after another
// of its block counts once, since the hardware serves it by broadcast or from the L1 cache.
struct Traffic {
  uint64_t vector_read, scalar_read, vector_written, scalar_written;  // a vector is 16 bytes
  // The 32-byte sectors that the vector loads touch, counted apart for each instruction of a warp.
  uint64_t sectors_read;
  uint64_t threads_reading;   // those that load a vector
  uint64_t most_scalar_read;  // by one thread
};
const Traffic& traffic();

// The scheduler's events, which order the accesses.
void begin_launch(const void* arguments, size_t argument_bytes);
void begin_block();
void end_block();
void pass_barrier();
void enter_thread(unsigned index, const void* stack, size_t stack_bytes);

// The compiler's instrumentation calls these before each access. Host code's accesses pass.
void check_read(const void* address, size_t bytes);
void check_write(const void* address, size_t bytes);
bool in_kernel();

}  // namespace emulator::memory
