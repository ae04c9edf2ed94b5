#include "arena.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <new>

#include "heap.h"

namespace mkldnn_bn::arena {
namespace {

constexpr std::size_t kMaxBytes = std::size_t{1} << 60U;

std::atomic<std::size_t> small_tensors{0};  // since the last block
std::mutex mutex;
Heap& heap = *new Heap;  // NOLINT(bugprone-throwing-static-initialization); tensors outlive statics

// Without memory for its bookkeeping, an action gives up part of the way.
template <class Action>
void as_far_as_possible(Action action) noexcept {
  try {
    action();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

void before_fork() {
  mutex.lock();
  as_far_as_possible([] { heap.before_fork(); });
}

template <void (Heap::*Step)()>
void after_fork() {
  as_far_as_possible([] { (heap.*Step)(); });
  mutex.unlock();
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(before_fork, after_fork<&Heap::in_parent>, after_fork<&Heap::in_child>);

template <class Action>
void attempt(Action action) noexcept {
  const std::scoped_lock lock(mutex);
  as_far_as_possible(action);
}

bool starts_a_page(const void* data) {
  return (reinterpret_cast<std::uintptr_t>(data) & (page_size() - 1)) == 0;
}

}  // namespace

void* acquire(std::size_t size) noexcept {
  if (size == 0 || size > kMaxBytes) return nullptr;
  if (size >= kMinBytes) small_tensors.store(0, std::memory_order_relaxed);
  void* data = nullptr;
  const auto take = [&] { data = heap.acquire(size); };
  attempt(take);
  if (!data && empty()) attempt(take);
  return data;
}

void note_small_tensor() noexcept {
  const std::size_t count = small_tensors.fetch_add(1, std::memory_order_relaxed) + 1;
  if (count % kLullTensors == 0) attempt([=] { heap.note_lull(count); });
}

bool owns(const void* data) noexcept {
  bool owned = false;
  // Few other pointers start a page, so small tensors seldom meet the lock.
  if (starts_a_page(data)) attempt([&] { owned = heap.owns(data); });
  return owned;
}

bool release(void* data) noexcept {
  if (!owns(data)) return false;
  attempt([&] { heap.release(data); });
  return true;
}

State state() {
  const std::scoped_lock lock(mutex);
  return heap.state();
}

void set_limit(std::optional<std::size_t> idle_bytes) {
  attempt([&] { heap.set_limit(idle_bytes); });
}

bool empty() noexcept {
  bool any = false;
  attempt([&] {
    any = heap.idle_bytes() > 0;
    heap.trim(0);
  });
  return any;
}

void drain() {
  attempt([] {
    heap.stop_recycling_live_blocks();
    heap.trim(0);
  });
}

Scratch scratch(std::size_t size) {
  Scratch block(acquire(size), release);
  if (!block && size > 0) throw std::bad_alloc();
  return block;
}

}  // namespace mkldnn_bn::arena
