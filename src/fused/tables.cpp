#include "tables.h"

#include <algorithm>

namespace mkldnn_bn::fused {

Sums::Sums(Index groups, Index channels, Index lanes, Index count)
    : groups_(groups),
      channels_(channels),
      lanes_(lanes),
      size_(count * lanes),
      memory_(arena::scratch(groups * round_up(channels, lanes) * count * sizeof(double))) {}

void Sums::clear(Worker worker) const {
  const Range items = worker.share(groups_ * ceil_div(channels_, lanes_));
  std::fill(of(items.begin, 0), of(items.end, 0), 0.0);
}

void Sums::for_each_total(Worker worker, Index segments,
                          const std::function<void(Index, Index, const double*)>& use) const {
  const Index groups = groups_ / segments;
  for_each_strip(worker, segments, channels_, lanes_, [&](Index segment, Range channels) {
    double* totals = of(segment * groups, channels.begin / lanes_);
    for (Index group = 1; group < groups; ++group) {
      const double* part = totals + group * size_;
#pragma omp simd
      for (Index i = 0; i < size_; ++i) totals[i] += part[i];
    }
    for (Index c = channels.begin; c < channels.end; ++c) use(segment, c, totals++);
  });
}

}  // namespace mkldnn_bn::fused
