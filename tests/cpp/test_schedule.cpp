// Threads and scratch limits change how a call is run, but not one bit of what it gives.
#include <doctest/doctest.h>

#include <future>
#include <string>

#include "support/layer.h"

namespace complexnorm::test {
namespace {

// Large enough for threads: few and many channels in planes order, narrow and wide rows in columns.
const Shape kShapes[] = {{2, 1, 9001}, {3, 24, 251}, {35, 60, 37}, {17011, 3, 1}, {37, 515, 1}};

template <class Check>
void for_each_large_problem(Check check) {
  for (const Shape& shape : kShapes) {
    for (const bool in_place : {false, true}) {
      const Problem problem(shape, {DType::kFloat32, in_place}, {Activation::kPrelu, in_place});
      for (const cpu::InstructionSet* isa : all_isas()) {
        INFO(problem, " on ", std::string(isa->name));
        const ScopedLimit unlimited(ScratchLedger::kNoLimit);
        const Results alone = step(problem, {isa});
        REQUIRE(first_error(problem, alone) == "");
        check(problem, isa, alone);
      }
    }
  }
}

TEST_CASE("any number of threads gives the same bits") {
  for_each_large_problem([](const Problem& problem, auto* isa, const Results& alone) {
    for (const int64_t threads : {2, 7}) {
      const int64_t regions = parallel_regions();
      CHECK(have_same_bits(step(problem, {isa, threads}), alone));
      CHECK(parallel_regions() > regions);
    }
  });
}

TEST_CASE("a scratch limit is kept and gives the same bits") {
  for_each_large_problem([](const Problem& problem, auto* isa, const Results& alone) {
    const int64_t all = scratch_ledger().peak, channels = problem.shape.channels;
    for (const int64_t at_a_time : {int64_t{1}, channels * 2 / 3 + 1}) {
      const int64_t limit = all * at_a_time / channels;
      const ScopedLimit limited(limit);
      CHECK(have_same_bits(step(problem, {isa, /*threads=*/3}), alone));
      CHECK(scratch_ledger().peak <= limit);
      CHECK(scratch_ledger().in_use == 0);
    }
  });
}

TEST_CASE("several threads may call at once, each with its own arena") {
  const Problem problem({5, 40, 37}, {}, {Activation::kPrelu});
  const Machine machine{all_isas().back(), 1, allocate_from_heap, ScratchGuard::Arena::kThisThread};
  const Results alone = step(problem, machine);
  const int64_t cached = scratch_ledger().cached;
  std::vector<std::future<Results>> callers;
  for (int i = 0; i < 8; ++i) {
    callers.push_back(std::async(std::launch::async, [&] { return step(problem, machine); }));
  }
  for (auto& caller : callers) CHECK(have_same_bits(caller.get(), alone));
  CHECK(scratch_ledger().in_use == 0);
  CHECK(scratch_ledger().cached == cached);  // an arena ends with its thread
}

}  // namespace
}  // namespace complexnorm::test
