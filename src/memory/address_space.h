// The addresses of the arena's heap that have no memory behind them, and the system calls that give
// them some or take it away.
//
// The heap lies in a stretch of address space that the kernel is unlikely to hand to anyone else.
// It reserves none of it, which `ulimit -v` would forbid, but asks for each address as it grows.
#pragma once

#include "span_set.h"

namespace mkldnn_bn::arena {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;

constexpr std::uintptr_t align_down(std::uintptr_t value, std::size_t unit) {
  return value / unit * unit;
}
constexpr std::uintptr_t align_up(std::uintptr_t value, std::size_t unit) {
  return align_down(value + unit - 1, unit);
}
constexpr Span whole_huge_pages(Span span) {
  return {align_up(span.begin, kHugePage), align_down(span.end, kHugePage)};
}

void advise(Span span, int advice);
// Memory of that size, at that place if it is free. Empty if there is none.
Span map(Span wish);
void unmap(Span span);

class AddressSpace {
 public:
  // The stretch in which the heap should grow. Call it once.
  Span open();
  // Puts memory behind addresses that have none. It returns where the memory is, which is empty if
  // there is none, and elsewhere if someone else has moved in.
  Span fill(Span gap);
  // Takes the memory away.
  void vacate(Span span);
  // The same, for addresses that a fork has already unmapped.
  void forget(Span span);

 private:
  // Each gap between blocks costs one of the process's 65,530 mappings. So once there are many, a
  // short gap stays mapped, and only loses its pages: it is hollow.
  SpanSet vacant_;
  SpanSet hollow_;
  Span stretch_;
  // Up to here there are no new huge pages, which the kernel would make by filling hollow gaps.
  std::uintptr_t small_pages_end_ = 0;
};

}  // namespace mkldnn_bn::arena
