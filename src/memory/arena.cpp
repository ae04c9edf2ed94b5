// One best-fit, coalescing heap on huge pages.
//
// Each address of the heap is live, idle (mapped, and waiting for reuse) or vacant. The heap lies
// in a stretch of address space that the kernel is unlikely to hand to anyone else. It reserves
// none of it, which `ulimit -v` would forbid, but asks for each address as it grows.
#include "arena.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <new>
#include <unordered_map>

#include "headroom.h"
#include "span_set.h"

namespace mkldnn_bn::arena {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kHugePage = std::size_t{2} << 20U;
constexpr std::size_t kMaxBytes = std::size_t{1} << 60U;
constexpr auto kHeadroomLifetime = std::chrono::seconds(1);
// An epoch is a few steps, counted in allocations: a step makes two to five for each block that
// is live at its peak.
constexpr std::size_t kEpochPerBlock = 8;
constexpr std::size_t kMinEpoch = 256;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kRedZone = 64;
#else
constexpr std::size_t kRedZone = 0;
#endif

std::size_t page_size() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

std::uintptr_t align_down(std::uintptr_t value, std::size_t unit) { return value / unit * unit; }
std::uintptr_t align_up(std::uintptr_t value, std::size_t unit) {
  return align_down(value + unit - 1, unit);
}
Span whole_huge_pages(Span span) {
  return {align_up(span.begin, kHugePage), align_down(span.end, kHugePage)};
}

void advise(Span span, int advice) {
  if (!span.empty()) madvise(span.data(), span.size(), advice);
}

// Memory of that size, at that place if it is free. Empty if there is none.
Span map(Span wish) {
  void* data =
      mmap(wish.data(), wish.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {};
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  const Span span{begin, begin + wish.size()};
  advise(span, MADV_HUGEPAGE);
  ASAN_POISON_MEMORY_REGION(data, span.size());
  return span;
}

void unmap(Span span) {
  ASAN_UNPOISON_MEMORY_REGION(span.data(), span.size());
  munmap(span.data(), span.size());
}

// Its bookkeeping may throw std::bad_alloc. Addresses are then lost, but never handed out twice.
class Heap {
 public:
  void* acquire(std::size_t requested) {
    const std::size_t size = align_up(requested + kRedZone, page_size());
    age();
    if (idle_.best_fit(size).empty()) grow(size);
    const Span fit = idle_.best_fit(size);
    if (fit.empty()) return nullptr;
    const Span span{fit.begin, fit.begin + size};
    unused_.remove(span);
    untouched_.remove(span);
    idle_.remove(span);
    trim(limit());
    live_.emplace(span.data(), Block{span, generation_});
    live_bytes_ += size;
    unoffered_ -= std::min(unoffered_, size);
    ASAN_UNPOISON_MEMORY_REGION(span.data(), requested);
    return span.data();
  }

  [[nodiscard]] bool owns(const void* data) const { return live_.count(data) != 0; }

  void release(const void* data) {
    const Block block = live_.extract(data).mapped();
    live_bytes_ -= block.span.size();
    if (block.generation != generation_) {
      unmap(block.span);
      return unused_.add(block.span);
    }
    ASAN_POISON_MEMORY_REGION(block.span.data(), block.span.size());
    unused_.add(block.span);
    idle_.add(block.span);
    trim(limit());
    offer(block.span.size());
  }

  // Best fit prefers low addresses, so the highest are the least used.
  void trim(std::size_t limit) {
    while (idle_.bytes() > limit) {
      const Span last = idle_.last();
      const std::size_t excess = std::min(last.size(), idle_.bytes() - limit);
      vacate({std::max(last.begin, align_down(last.end - excess, kHugePage)), last.end});
    }
  }

  void set_limit(std::optional<std::size_t> idle_bytes) {
    fixed_limit_ = idle_bytes;
    measured_ = {};
    trim(limit());
  }

  [[nodiscard]] std::size_t idle_bytes() const { return idle_.bytes(); }
  State state() { return {live_bytes_, idle_.bytes(), limit()}; }
  void stop_recycling_live_blocks() { ++generation_; }

  // A page that both processes hold is copied when one writes to it, and never again huge. So the
  // child gets no idle memory, and neither process recycles the blocks that they share.
  void before_fork() {
    idle_.for_each([](Span span) { advise(span, MADV_DONTFORK); });
    stop_recycling_live_blocks();
  }
  void in_parent() {
    idle_.for_each([](Span span) { advise(span, MADV_DOFORK); });
  }
  void in_child() {
    idle_.for_each([](Span span) { ASAN_UNPOISON_MEMORY_REGION(span.data(), span.size()); });
    idle_ = {};
  }

 private:
  struct Block {
    Span span;
    std::size_t generation;
  };

  // Maps the vacant parts of the tightest run of idle and vacant addresses that holds `size`.
  void grow(std::size_t size) {
    if (unused_.bytes() == 0) {
      // The kernel maps downwards from the top of the address space, and programs lie above this.
      const std::uintptr_t top = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
      unused_.add(whole_huge_pages({top / 2, top / 2 + top / 8}));
    }
    Span rest = unused_.best_fit(size);
    if (rest.empty()) return grow_elsewhere(size);
    rest.end = std::min(rest.end, align_up(rest.begin + size, kHugePage));
    while (!rest.empty()) {
      const Span idle = idle_.first_within(rest);
      const Span gap{rest.begin, idle.empty() ? rest.end : idle.begin};
      rest.begin = idle.empty() ? rest.end : idle.end;
      if (gap.empty()) continue;
      const Span mapped = map(gap);
      if (mapped.empty()) return;
      if (mapped.begin != gap.begin) {  // someone else has moved in
        unmap(mapped);
        unused_.remove(gap);
        return grow_elsewhere(size);
      }
      idle_.add(mapped);
    }
  }

  void grow_elsewhere(std::size_t size) {
    const Span mapped = map({0, size});
    unused_.add(mapped);
    idle_.add(mapped);
  }

  void vacate(Span idle) {
    if (idle.empty()) return;
    untouched_.remove(idle);
    idle_.remove(idle);
    unmap(idle);
  }

  // Returns to the system what a whole epoch has left idle.
  void age() {
    epoch_ = std::max(epoch_, kEpochPerBlock * live_.size());
    if (++allocations_ < epoch_) return;
    SpanSet stale;
    std::swap(stale, untouched_);
    stale.for_each([&](Span span) {
      for (span = whole_huge_pages(span); !span.empty();) {
        const Span idle = idle_.first_within(span);  // a fork may have taken some
        if (idle.empty()) break;
        vacate(idle);
        span.begin = idle.end;
      }
    });
    SpanSet now = idle_;
    std::swap(now, untouched_);
    allocations_ = 0;
    epoch_ = kMinEpoch;
  }

  // What the idle memory and the rest of the process have between them.
  std::size_t spare() {
    if (const auto now = Clock::now(); now - measured_ > kHeadroomLifetime) {
      measured_ = now;
      const Headroom headroom = read_headroom();
      room_ = std::min(headroom.total, headroom.available + live_bytes_ + idle_.bytes());
    }
    return room_ - std::min(room_, live_bytes_);
  }

  std::size_t limit() { return fixed_limit_ ? *fixed_limit_ : spare() / 2; }

  // Others allocate without our knowing. So where idle memory is much of what is spare, the
  // kernel may take it when it runs short. Pages that it leaves are reused without a fault.
  // Not sooner: it takes such pages before any file cache, and splits huge ones to do so.
  void offer(std::size_t released) {
    unoffered_ = std::min(unoffered_ + released, idle_.bytes());
    if (idle_.bytes() <= spare() / 4 || unoffered_ <= spare() / 16) return;
    idle_.for_each([](Span span) { advise(whole_huge_pages(span), MADV_FREE); });
    unoffered_ = 0;
  }

  std::unordered_map<const void*, Block> live_;
  SpanSet idle_;
  SpanSet unused_;     // idle or vacant
  SpanSet untouched_;  // idle since the epoch began
  std::size_t live_bytes_ = 0;
  std::size_t unoffered_ = 0;
  std::size_t generation_ = 0;
  std::size_t allocations_ = 0;
  std::size_t epoch_ = kMinEpoch;
  std::optional<std::size_t> fixed_limit_;
  std::size_t room_ = 0;
  Clock::time_point measured_;
};

std::mutex mutex;
Heap& heap = *new Heap;  // NOLINT(bugprone-throwing-static-initialization); tensors outlive statics

void before_fork() {
  mutex.lock();
  heap.before_fork();
}

template <void (Heap::*Step)()>
void after_fork() {
  (heap.*Step)();
  mutex.unlock();
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork(before_fork, after_fork<&Heap::in_parent>, after_fork<&Heap::in_child>);

// Runs `action` under the lock. Without memory for its bookkeeping, it gives up part of the way.
template <class Action>
void attempt(Action action) noexcept {
  const std::scoped_lock lock(mutex);
  try {
    action();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
}

bool starts_a_page(const void* data) {
  return (reinterpret_cast<std::uintptr_t>(data) & (page_size() - 1)) == 0;
}

}  // namespace

void* acquire(std::size_t size) noexcept {
  if (size == 0 || size > kMaxBytes) return nullptr;
  void* data = nullptr;
  const auto take = [&] { data = heap.acquire(size); };
  attempt(take);
  if (!data && empty()) attempt(take);
  return data;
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
  if (!block) throw std::bad_alloc();
  return block;
}

}  // namespace mkldnn_bn::arena
