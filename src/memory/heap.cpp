#include "heap.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "headroom.h"

namespace mkldnn_bn::arena {
namespace {

constexpr auto kHeadroomLifetime = std::chrono::seconds(1);
// An epoch is a few steps, counted in allocations: a step makes two to five for each block that
// is live at its peak. Memory is kept for up to two epochs.
constexpr std::size_t kEpochPerBlock = 8;
constexpr std::size_t kMinEpoch = 256;
constexpr std::size_t kMaxEpoch = 16384;
// The heap may exceed its recent peak by a quarter and by this, which a step's gaps stay within.
constexpr std::size_t kSlack = std::size_t{16} << 20U;
// A block this large may be a buffer that fills slowly, of which huge pages would make all
// resident.
constexpr std::size_t kBufferBytes = std::size_t{64} << 20U;
// If blocks are wanted again this soon, the lull was only part of a step.
constexpr auto kShortLull = std::chrono::seconds(10);
constexpr std::size_t kMaxFalseLulls = 7;
constexpr std::size_t kMaxUnforkedRuns = 1024;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kRedZone = 64;
#else
constexpr std::size_t kRedZone = 0;
#endif

}  // namespace

std::size_t page_size() {
  static const auto size = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

void* Heap::acquire(std::size_t requested) {
  const std::size_t size = align_up(requested + kRedZone, page_size());
  if (lull_ != Clock::time_point{} && Clock::now() - std::exchange(lull_, {}) < kShortLull) {
    false_lulls_ = std::min(false_lulls_ + 1, kMaxFalseLulls);
  }
  age();
  // Once a block of its size has come back, the next is likely a step's.
  const bool apart =
      size >= kBufferBytes && size > largest_released_ && idle_.best_fit(size).empty();
  const Span span = apart ? map({0, size}) : carve(size);
  if (span.empty()) return nullptr;
  live_.emplace(span.data(), Block{span, generation_, apart});
  live_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  peak_blocks_ = std::max(peak_blocks_, live_.size());
  unoffered_ -= std::min(unoffered_, size);
  keep_bounds();
  ASAN_UNPOISON_MEMORY_REGION(span.data(), requested);
  return span.data();
}

void Heap::release(const void* data) {
  const Block block = live_.extract(data).mapped();
  live_bytes_ -= block.span.size();
  largest_released_ = std::max(largest_released_, block.span.size());
  if (block.apart) return unmap(block.span);
  if (block.generation != generation_) {
    space_.vacate(block.span);
    return unused_.add(block.span);
  }
  ASAN_POISON_MEMORY_REGION(block.span.data(), block.span.size());
  unused_.add(block.span);
  idle_.add(block.span);
  keep_bounds();
  offer(block.span.size());
}

Span Heap::carve(std::size_t size) {
  if (idle_.best_fit(size).empty()) grow(size);
  const Span fit = idle_.best_fit(size);
  if (fit.empty()) return fit;
  // Small blocks, such as a weight's gradient, often outlive the large ones around them. At the
  // other end of a gap they less often keep those from merging.
  const auto begin = size < kHugePage ? fit.end - size : fit.begin;
  const Span span{begin, begin + size};
  unused_.remove(span);
  take_idle(span);
  return span;
}

// Fills the gaps in the tightest run of unused addresses that holds `size`.
void Heap::grow(std::size_t size) {
  if (unused_.bytes() == 0) unused_.add(space_.open());
  Span rest = unused_.best_fit(size);
  rest.end = std::min(rest.end, align_up(rest.begin + size, kHugePage));
  bool elsewhere = rest.empty();
  while (!rest.empty() && !elsewhere) {
    const Span idle = idle_.first_within(rest);
    const Span gap{rest.begin, idle.empty() ? rest.end : idle.begin};
    rest.begin = idle.empty() ? rest.end : idle.end;
    if (gap.empty()) continue;
    const Span filled = space_.fill(gap);
    if (filled.empty()) return;
    elsewhere = filled.begin != gap.begin;
    if (elsewhere) {
      unmap(filled);
      unused_.remove(gap);
    } else {
      idle_.add(filled);
    }
  }
  if (!elsewhere) return;
  const Span filled = space_.fill({0, size});
  unused_.add(filled);
  idle_.add(filled);
}

void Heap::take_idle(Span span) {
  untouched_.remove(span);
  offered_.remove(span);
  idle_.remove(span);
}

// Best fit prefers low addresses, so the highest are the least used.
void Heap::trim(std::size_t limit) {
  while (idle_.bytes() > limit) {
    const Span last = idle_.last();
    const std::size_t excess = std::min(last.size(), idle_.bytes() - limit);
    const Span span{std::max(last.begin, align_down(last.end - excess, kHugePage)), last.end};
    take_idle(span);
    space_.vacate(span);
  }
}

void Heap::set_limit(std::optional<std::size_t> idle_bytes) {
  fixed_limit_ = idle_bytes;
  measured_ = {};
  keep_bounds();
}

void Heap::keep_bounds() {
  const std::size_t peak = std::max(peak_bytes_, last_peak_bytes_);
  trim(std::min(limit(), peak + peak / 4 + kSlack - live_bytes_));
}

// Returns to the system what a whole epoch has left idle.
void Heap::age() {
  if (allocations_left_-- > 0) return;
  allocations_left_ = std::clamp(kEpochPerBlock * peak_blocks_, kMinEpoch, kMaxEpoch);
  peak_blocks_ = 0;
  last_peak_bytes_ = std::exchange(peak_bytes_, live_bytes_);
  std::exchange(untouched_, {}).for_each([&](Span run) {
    const Span span = whole_huge_pages(run);
    if (span.empty()) return;
    take_idle(span);
    space_.vacate(span);
  });
  SpanSet now = idle_;
  std::swap(now, untouched_);
}

void Heap::note_lull(std::size_t small_tensors) {
  if (small_tensors < (2 * kLullTensors) << false_lulls_ || idle_.bytes() == 0) return;
  trim(0);
  last_peak_bytes_ = peak_bytes_ = live_bytes_;
  lull_ = Clock::now();
}

// What the idle memory and the rest of the process have between them.
std::size_t Heap::spare() {
  if (const auto now = Clock::now(); now - measured_ > kHeadroomLifetime) {
    measured_ = now;
    const Headroom headroom = read_headroom(offered_.bytes());
    room_ = std::min(headroom.total, headroom.available + live_bytes_ + idle_.bytes());
  }
  return room_ - std::min(room_, live_bytes_);
}

std::size_t Heap::limit() { return fixed_limit_ ? *fixed_limit_ : spare() / 2; }

// Others allocate without our knowing. So where idle memory is much of what is spare, the kernel
// may take it when it runs short. Pages that it leaves are reused without a fault. Not sooner: it
// takes such pages before any file cache, and splits huge ones to do so.
void Heap::offer(std::size_t released) {
  unoffered_ = std::min(unoffered_ + released, idle_.bytes());
  if (idle_.bytes() <= spare() / 4 || unoffered_ <= spare() / 16) return;
  idle_.for_each([&](Span span) {
    advise(whole_huge_pages(span), MADV_FREE);
    offered_.add(whole_huge_pages(span));
  });
  unoffered_ = 0;
}

// A page that both processes hold is copied when one writes to it, and never again huge. So the
// child gets no idle memory, and neither process recycles the blocks that they share. A run that is
// kept from the child is a mapping of its own, so the child gives up any others itself.
void Heap::before_fork() {
  stop_recycling_live_blocks();
  idle_.for_each([&](Span span) {
    if (span.size() < kHugePage || unforked_.runs() == kMaxUnforkedRuns) return;
    unforked_.add(span);
    advise(span, MADV_DONTFORK);
  });
}

void Heap::in_parent() {
  std::exchange(unforked_, {}).for_each([](Span span) { advise(span, MADV_DOFORK); });
}

void Heap::in_child() {
  std::exchange(unforked_, {}).for_each([&](Span span) {
    take_idle(span);
    space_.forget(span);
  });
  trim(0);
}

}  // namespace mkldnn_bn::arena
