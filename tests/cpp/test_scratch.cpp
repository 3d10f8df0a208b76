// Scratch memory is accounted for and given back, however a call ends.
#include <doctest/doctest.h>

#include <cstring>
#include <new>
#include <stdexcept>

#include "support/layer.h"

namespace complexnorm::test {
namespace {

using Arena = ScratchGuard::Arena;

// Calls check(run) before each phase of an in-place step, where run(machine) attempts that phase.
// The attempt must leave no trace.
template <class Check>
void before_each_phase(Check check) {
  for (const Shape shape : {Shape{3, 4, 37}, Shape{19, 5, 1}}) {
    const Problem problem(shape, {}, {Activation::kPrelu, /*in_place=*/true});
    Layer layer(problem);
    const auto attempt_then_run = [&](const auto& job) {
      const Results before = layer.results();
      check([&](const Machine& machine) { machine.run(job); });
      CHECK(scratch_ledger().in_use == 0);
      CHECK(have_same_bits(layer.results(), before));
      Machine{}.run(job);
    };
    std::vector<Moments> moments(shape.channels);
    attempt_then_run(layer.moments_job(moments.data()));
    attempt_then_run(layer.forward_job());
    attempt_then_run(layer.backward_job());
    CHECK(first_error(problem, layer.results()) == "");
  }
}

TEST_CASE("a limit too small for one channel is named, and the call changes nothing") {
  before_each_phase([](auto run) {
    const ScopedLimit limited(8);
    CHECK_THROWS_WITH_AS(run(Machine{}), doctest::Contains("the limit is 8 bytes"),
                         std::runtime_error);
  });
}

TEST_CASE("a call whose allocator fails frees what it had, and changes nothing") {
  for (const size_t successes : {0, 1}) {
    before_each_phase([&](auto run) {
      std::vector<std::weak_ptr<void>> blocks;
      Machine machine;
      machine.allocator = [&](int64_t bytes) {
        if (blocks.size() == successes) throw std::bad_alloc();
        const std::shared_ptr<void> block = allocate_from_heap(bytes);
        blocks.push_back(block);
        return block;
      };
      CHECK_THROWS_AS(run(machine), std::bad_alloc);
      for (const auto& block : blocks) CHECK(block.expired());
    });
  }
}

TEST_CASE("small requests come from the arena and large ones from the allocator") {
  constexpr int64_t kLarge = 1 << 20;
  std::vector<int64_t> requests;
  const auto allocator = [&](int64_t bytes) {
    requests.push_back(bytes);
    return allocate_from_heap(bytes);
  };
  const ScopedLimit unlimited(ScratchLedger::kNoLimit);
  {
    ScratchGuard scratch(allocator, Arena::kThisThread);
    for (const int64_t bytes : {int64_t{3}, kLarge, int64_t{5}}) {
      char* block = scratch.take<char>(bytes);
      std::memset(block, 0, bytes);
      CHECK(reinterpret_cast<uintptr_t>(block) % 16 == 0);
    }
    CHECK(requests == std::vector<int64_t>{kLarge});
    CHECK(scratch_ledger().in_use == kLarge + 8);
  }
  CHECK(scratch_ledger().in_use == 0);
  CHECK(scratch_ledger().peak == kLarge + 8);
}

TEST_CASE("the arena's blocks do not overlap, up to and past its end") {
  constexpr int kBlocks = 100, kBytes = 1001;
  ScratchGuard scratch(allocate_from_heap, Arena::kThisThread);
  std::vector<char*> blocks;
  for (int i = 0; i < kBlocks; ++i) {
    std::memset(blocks.emplace_back(scratch.take<char>(kBytes)), i, kBytes);
  }
  REQUIRE(scratch_ledger().in_use > scratch_ledger().cached);
  for (int i = 0; i < kBlocks; ++i) CHECK((blocks[i][0] == i && blocks[i][kBytes - 1] == i));
}

TEST_CASE("the limit covers all that one call takes, to the byte") {
  const ScopedLimit limited(100);
  ScratchGuard scratch(allocate_from_heap, Arena::kNone);
  scratch.take<char>(40);
  CHECK(scratch.how_many_fit(10, 20) == 3);
  CHECK_THROWS_WITH(scratch.take<char>(61), doctest::Contains("needs at least 101 bytes"));
  CHECK_NOTHROW(scratch.take<char>(60));
}

}  // namespace
}  // namespace complexnorm::test
