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
  if (ahead.current == ahead.count) return;
  Region& region = ahead.regions[ahead.current];
  const Index end = lesser(ahead.done + ahead.lines * kLine, region.run_bytes);
  for (Index byte = ahead.done; byte < end; byte += kLine) prefetch(nullptr, region.run + byte);
  ahead.done = end;
  if (end < region.run_bytes) return;
  ahead.done = 0;
  region.run += region.stride;
  if (--region.runs == 0) ++ahead.current;
}

}  // namespace
}  // namespace mkldnn_bn::fused
