// What the kernels of every stage use to walk a strip.
#pragma once

#include "kernels.h"
#include "vectors.h"

namespace mkldnn_bn::fused {
namespace {

using namespace simd;
using V = Floats;
constexpr Index kLanes = kWidth<float>;

MKLDNN_BN_INLINE float* row_of(const Ring& ring, Index row) {
  return ring.data + (row & ring.mask) * ring.pitch;
}

MKLDNN_BN_INLINE V at(const float* vectors, Index index) {
  return load<V>(vectors + index * kLanes);
}

// Only whole lines are streamed.
MKLDNN_BN_INLINE void put(const Place& place, float* to, V value) {
  if (kBytes == kLine && place.stream) return store_streaming(to, value);
  store(to, value);
}

// One step's lines. They usually lie within a run.
MKLDNN_BN_INLINE void fetch(Lookahead& ahead) {
  Index lines = ahead.lines, left = ahead.left;
  std::uintptr_t next = ahead.next;
  while (__builtin_expect(lines >= left, 0)) {
    for (lines -= left; left > 0; --left, next += kLine) prefetch(nullptr, next);
    ahead.left = 0;
    if (ahead.current == ahead.count) return;
    Region& region = ahead.regions[ahead.current];
    next = region.run, left = ceil_div(region.run_bytes, kLine);
    prefetch(nullptr, next + region.run_bytes - 1);  // a run need not start on a line
    region.run += region.stride;
    if (--region.runs == 0) ++ahead.current;
  }
  ahead.next = next + lines * kLine, ahead.left = left - lines;
  for (; lines > 0; lines -= 2, next += 2 * kLine) {
    prefetch(nullptr, next);
    prefetch(nullptr, next + kLine);
  }
}

}  // namespace
}  // namespace mkldnn_bn::fused
