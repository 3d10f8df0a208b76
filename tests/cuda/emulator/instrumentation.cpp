// Kernels are compiled with -fsanitize=thread and parts of -fsanitize=undefined, but linked against
// these functions instead of the sanitizers' libraries. So every access and overflow arrives here.
#include <cstdio>
#include <cstdlib>

#include "block.h"
#include "memory.h"

namespace {

using emulator::memory::check_read;
using emulator::memory::check_write;

// The start of every report of UndefinedBehaviorSanitizer.
struct Location {
  const char* file;
  int line;
};

[[noreturn]] void undefined(const char* what, const Location* where) {
  if (emulator::memory::in_kernel()) emulator::fault(what, where->file, where->line);
  std::fprintf(stderr, "%s in host code at %s:%d\n", what, where->file, where->line);
  std::abort();
}

}  // namespace

extern "C" {

void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read1(void* address) { check_read(address, 1); }
void __tsan_read2(void* address) { check_read(address, 2); }
void __tsan_read4(void* address) { check_read(address, 4); }
void __tsan_read8(void* address) { check_read(address, 8); }
void __tsan_read16(void* address) { check_read(address, 16); }
void __tsan_read_range(void* address, long bytes) { check_read(address, bytes); }
void __tsan_write1(void* address) { check_write(address, 1); }
void __tsan_write2(void* address) { check_write(address, 2); }
void __tsan_write4(void* address) { check_write(address, 4); }
void __tsan_write8(void* address) { check_write(address, 8); }
void __tsan_write16(void* address) { check_write(address, 16); }
void __tsan_write_range(void* address, long bytes) { check_write(address, bytes); }

void __ubsan_handle_type_mismatch_v1_abort(Location* at) { undefined("misaligned access", at); }
void __ubsan_handle_out_of_bounds_abort(Location* at) { undefined("index out of range", at); }
void __ubsan_handle_add_overflow_abort(Location* at) { undefined("signed overflow", at); }
void __ubsan_handle_sub_overflow_abort(Location* at) { undefined("signed overflow", at); }
void __ubsan_handle_mul_overflow_abort(Location* at) { undefined("signed overflow", at); }
void __ubsan_handle_negate_overflow_abort(Location* at) { undefined("signed overflow", at); }
void __ubsan_handle_divrem_overflow_abort(Location* at) { undefined("division by zero", at); }

}  // extern "C"
