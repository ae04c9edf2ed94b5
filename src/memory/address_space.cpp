#include "address_space.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>

namespace mkldnn_bn::arena {
namespace {

constexpr std::size_t kMaxShortGaps = 256;
constexpr std::size_t kLongGap = std::size_t{64} << 20U;

}  // namespace

void advise(Span span, int advice) {
  if (!span.empty()) madvise(span.data(), span.size(), advice);
}

Span map(Span wish) {
  const auto attempt = [&](void* place, int flags) {
    return mmap(place, wish.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1,
                0);
  };
  // Some kernels pass over a mere hint unless the gap has room to align huge pages in.
  void* data = wish.begin ? attempt(wish.data(), MAP_FIXED_NOREPLACE) : MAP_FAILED;
  if (data == MAP_FAILED) data = attempt(nullptr, 0);
  if (data == MAP_FAILED) return {};
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  ASAN_POISON_MEMORY_REGION(data, wish.size());
  return {begin, begin + wish.size()};
}

void unmap(Span span) {
  ASAN_UNPOISON_MEMORY_REGION(span.data(), span.size());
  munmap(span.data(), span.size());
}

Span AddressSpace::open() {
  // The kernel maps downwards from the top of the address space, and programs lie above this.
  const std::uintptr_t top = reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  stretch_ = whole_huge_pages({top / 2, top / 2 + top / 8});
  small_pages_end_ = stretch_.begin;
  vacant_.add(stretch_);
  return stretch_;
}

Span AddressSpace::fill(Span gap) {
  if (hollow_.bytes() == 0) {
    advise({stretch_.begin, small_pages_end_}, MADV_HUGEPAGE);
    small_pages_end_ = stretch_.begin;
  }
  if (!hollow_.first_within(gap).empty()) {  // a gap is all hollow, or all vacant
    hollow_.remove(gap);
    return gap;
  }
  const Span mapped = map(gap);
  if (mapped.empty()) return mapped;
  vacant_.remove(gap);
  vacant_.remove(mapped);
  // Neighbours with the same advice make one mapping.
  const std::uintptr_t border = std::clamp(small_pages_end_, mapped.begin, mapped.end);
  advise({mapped.begin, border}, MADV_NOHUGEPAGE);
  advise({border, mapped.end}, MADV_HUGEPAGE);
  return mapped;
}

void AddressSpace::vacate(Span span) {
  hollow_.add(span);
  const Span gap = hollow_.run_with(span.begin);
  const bool widens = !vacant_.first_within({gap.begin - 1, gap.end + 1}).empty();
  if (widens || vacant_.runs() < kMaxShortGaps || gap.size() >= kLongGap) {
    hollow_.remove(gap);
    unmap(gap);
    return vacant_.add(gap);
  }
  if (span.end > small_pages_end_ && span.end <= stretch_.end) {
    advise({small_pages_end_, align_up(span.end, kHugePage)}, MADV_NOHUGEPAGE);
    small_pages_end_ = align_up(span.end, kHugePage);
  }
  ASAN_POISON_MEMORY_REGION(span.data(), span.size());
  advise(span, MADV_DONTNEED);
}

void AddressSpace::forget(Span span) {
  ASAN_UNPOISON_MEMORY_REGION(span.data(), span.size());
  vacant_.add(span);
  for (const std::uintptr_t neighbour : {span.begin - 1, span.end}) {
    if (const Span gap = hollow_.run_with(neighbour); !gap.empty()) vacate(gap);
  }
}

}  // namespace mkldnn_bn::arena
