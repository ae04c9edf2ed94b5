#include "buffer_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <new>
#include <vector>

#include "fork_safe_mutex.h"

namespace mkldnn_bn {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;
constexpr std::size_t kDefaultLimit = std::size_t{2} << 30U;

struct Block {
  void* data;
  std::size_t capacity;
};

// Starts on a huge page but ends on a small one, so that no resident memory goes unused.
Block map_block(std::size_t size) {
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t capacity = (size + page - 1) / page * page;
  void* mapped = mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return {nullptr, 0};
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  char* data = static_cast<char*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + capacity, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, capacity, MADV_HUGEPAGE);
#endif
  return {data, capacity};
}

class Pool {
 public:
  Block acquire(std::size_t size) {
    if (size == 0 || size > std::numeric_limits<std::size_t>::max() / 2) throw std::bad_alloc();
    // Makes sure that release() never allocates.
    idle_.reserve(idle_.size() + live_blocks_ + 1);
    Block block = take_idle(size);
    if (!block.data) block = map_block(size);
    if (!block.data) {
      trim(0);
      block = map_block(size);
    }
    if (!block.data) throw std::bad_alloc();
    ++live_blocks_;
    state_.live_bytes += block.capacity;
    peak_live_ = std::max(peak_live_, state_.live_bytes);
    return block;
  }

  void release(Block block) {
    --live_blocks_;
    state_.live_bytes -= block.capacity;
    if (block.capacity > state_.limit_bytes) {
      munmap(block.data, block.capacity);
      return;
    }
    state_.idle_bytes += block.capacity;
    idle_.push_back(block);
    // Ever-changing shapes would otherwise fill the limit with blocks that never fit again.
    trim(std::min(state_.limit_bytes, 2 * peak_live_));
  }

  void set_limit(std::size_t idle_bytes) {
    state_.limit_bytes = idle_bytes;
    trim(idle_bytes);
  }

  void empty() {
    trim(0);
    peak_live_ = state_.live_bytes;
  }

  [[nodiscard]] PoolState state() const { return state_; }

 private:
  // The tightest fit that wastes at most an eighth; of equals, the one most likely still cached.
  Block take_idle(std::size_t size) {
    auto best = idle_.end();
    for (auto it = idle_.begin(); it != idle_.end(); ++it) {
      if (it->capacity < size || it->capacity > size + size / 8) continue;
      if (best == idle_.end() || it->capacity <= best->capacity) best = it;
    }
    if (best == idle_.end()) return {nullptr, 0};
    const Block block = *best;
    idle_.erase(best);
    state_.idle_bytes -= block.capacity;
    return block;
  }

  void trim(std::size_t idle_bytes) {
    auto it = idle_.begin();
    for (; state_.idle_bytes > idle_bytes; ++it) {
      munmap(it->data, it->capacity);
      state_.idle_bytes -= it->capacity;
    }
    idle_.erase(idle_.begin(), it);
  }

  std::vector<Block> idle_;  // oldest first
  PoolState state_{0, 0, kDefaultLimit};
  std::size_t live_blocks_ = 0;
  std::size_t peak_live_ = 0;
};

Pool& the_pool() {
  static Pool* const pool = new Pool;  // never destroyed: tensors can outlive static objects
  return *pool;
}

template <class Action>
auto with_pool(Action action) {
  const std::scoped_lock lock(fork_safe_mutex<Pool>());
  return action(the_pool());
}

}  // namespace

PooledBuffer::PooledBuffer(std::size_t size) {
  const Block block = with_pool([=](Pool& pool) { return pool.acquire(size); });
  data_ = block.data;
  capacity_ = block.capacity;
}

PooledBuffer::~PooledBuffer() {
  with_pool([this](Pool& pool) { pool.release({data_, capacity_}); });
}

PoolState pool_state() {
  return with_pool([](Pool& pool) { return pool.state(); });
}

void set_pool_limit(std::size_t idle_bytes) {
  with_pool([=](Pool& pool) { pool.set_limit(idle_bytes); });
}

void empty_pool() {
  with_pool([](Pool& pool) { pool.empty(); });
}

}  // namespace mkldnn_bn
