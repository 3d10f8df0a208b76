// Cooperative threads. Each CUDA thread of a block runs on one, so that it can wait at a barrier.
#pragma once

#include <cstddef>

namespace emulator {

class Fiber {
 public:
  // Not a power of two, so that the stacks' tops do not all compete for one cache set.
  static constexpr size_t kStackBytes = 64 * 1024 + 320;

  // Makes the next resume() call `body` afresh, wherever the fiber was. `body` must not return.
  void restart(void (*body)());
  // Runs the fiber until it calls suspend().
  void resume();
  void suspend();

 private:
  // The buffer of __builtin_setjmp. swapcontext() would make a system call at every switch.
  using Context = void* [5];

  void create();
  static void enter();

  Context start_ = {}, current_ = {}, caller_ = {};
  void (*body_)() = nullptr;
  alignas(16) char stack_[kStackBytes];
};

}  // namespace emulator
