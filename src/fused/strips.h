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

MKLDNN_BN_INLINE void put(const Place& place, float* to, V value) {
  if (place.stream) return store_streaming(to, value);
  store(to, value);
}

MKLDNN_BN_INLINE void fetch(Lookahead& ahead) {
  for (Index left = ahead.lines; left > 0 && ahead.current < ahead.count;) {
    Region& region = ahead.regions[ahead.current];
    Index byte = ahead.done;
    for (; left > 0 && byte < region.run_bytes; byte += kLine, --left) {
      prefetch(nullptr, region.run + byte);
    }
    ahead.done = byte;
    if (byte < region.run_bytes) return;
    prefetch(nullptr, region.run + region.run_bytes - 1);  // a run need not start on a line
    ahead.done = 0;
    region.run += region.stride;
    if (--region.runs == 0) ++ahead.current;
  }
}

}  // namespace
}  // namespace mkldnn_bn::fused
