#include "fiber.h"

#include <ucontext.h>

#include <algorithm>
#include <iterator>

namespace emulator {
namespace {

Fiber* being_created;

// The compiler forbids __builtin_longjmp in a function that calls __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_context(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

}  // namespace

// The bottom frame of every fiber. It never returns, so `start_` stays valid for good.
void Fiber::enter() {
  Fiber* volatile self = being_created;
  if (__builtin_setjmp(self->start_) == 0) jump(self->caller_);
  self->body_();
}

void Fiber::create() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack_;
  context.uc_stack.ss_size = sizeof stack_;
  makecontext(&context, enter, 0);
  being_created = this;
  if (__builtin_setjmp(caller_) == 0) setcontext(&context);
}

void Fiber::restart(void (*body)()) {
  if (!body_) create();
  body_ = body;
  std::copy(std::begin(start_), std::end(start_), current_);
}

void Fiber::resume() { switch_context(caller_, current_); }

void Fiber::suspend() { switch_context(current_, caller_); }

}  // namespace emulator
