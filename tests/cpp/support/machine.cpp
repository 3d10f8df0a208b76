#include "support/machine.h"

#include <cstring>
#include <thread>

namespace complexnorm::test {
namespace {

thread_local int64_t pool_size = 1, regions = 0;

void parallel_for(int64_t count, cpu::ThreadPool::Task task, void* context) {
  ++regions;
  std::vector<std::thread> workers;
  for (int64_t i = 0; i < pool_size; ++i) {
    workers.emplace_back(task, count * i / pool_size, count * (i + 1) / pool_size, context);
  }
  for (std::thread& worker : workers) worker.join();
}

}  // namespace

std::vector<const cpu::InstructionSet*> all_isas() {
  auto isas = cpu::supported_isas();
  isas.push_back(&cpu::kWide);
  return isas;
}

std::shared_ptr<void> allocate_from_heap(int64_t bytes) {
  const std::shared_ptr<char[]> block(new char[bytes]);
  std::memset(block.get(), 0xff, bytes);  // NaN, so that reading before writing spoils the result
  return block;
}

cpu::ThreadPool thread_pool(int64_t threads) {
  pool_size = threads;
  return {threads, parallel_for};
}

int64_t parallel_regions() { return regions; }

}  // namespace complexnorm::test
