// What a stage keeps for each channel: constants for its kernels, and their sums.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "base/threading.h"
#include "memory/arena.h"
#include "norm/pipeline.h"

namespace mkldnn_bn::fused {

// Calls `visit(segment, channels)` for a worker's share of the strips of all segments.
template <class Visit>
void for_each_strip(Worker worker, Index segments, Index channels, Index lanes, Visit visit) {
  const Index strips = ceil_div(channels, lanes);
  const Range items = worker.share(segments * strips);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index first = item % strips * lanes;
    visit(item / strips, Range{first, std::min(first + lanes, channels)});
  }
}

// `count` vectors for each strip of each segment.
class Constants {
 public:
  Constants(Index segments, Index channels, Index lanes, Index count)
      : segments_(segments),
        channels_(channels),
        lanes_(lanes),
        count_(count),
        values_(new float[segments * round_up(channels, lanes) * count]) {}

  [[nodiscard]] const float* of(Index image, Index strip) const {
    return &values_[start(segments_ > 1 ? image : 0, strip * lanes_)];
  }

  // Sets a worker's share to zeros. That must come before any other use.
  void clear(Worker worker) {
    const Range items = worker.share(segments_ * ceil_div(channels_, lanes_));
    std::fill_n(values_.get() + items.begin * lanes_ * count_, items.size() * lanes_ * count_,
                0.0F);
  }

  // Calls `fill(segment, channel, set)` for a worker's share, where `set(constant, value)` stores.
  template <class Fill>
  void fill(Worker worker, Fill fill) {
    for_each_strip(worker, segments_, channels_, lanes_, [&](Index segment, Range channels) {
      float* lane = &values_[start(segment, channels.begin)];
      for (Index c = channels.begin; c < channels.end; ++c, ++lane) {
        fill(segment, c, [&](Index constant, double value) {
          lane[constant * lanes_] = static_cast<float>(simd::plain_nan(value));
        });
      }
    });
  }

 private:
  [[nodiscard]] Index start(Index segment, Index first) const {
    return (segment * round_up(channels_, lanes_) + first) * count_;
  }

  Index segments_;
  Index channels_;
  Index lanes_;
  Index count_;
  std::unique_ptr<float[]> values_;
};

// Float64 sums for each channel. They are kept apart for each group of positions, and the groups
// follow from the shape alone, so the totals have the same bits on any number of threads.
class Sums {
 public:
  Sums(Index groups, Index channels, Index lanes, Index count);

  // `count` vectors.
  [[nodiscard]] double* of(Index group, Index strip) const {
    return static_cast<double*>(memory_.get()) + (strip * groups_ + group) * size_;
  }
  void clear(Worker worker) const;
  // Calls `use(segment, channel, totals)` for a worker's share, where `totals[i * lanes]` is the
  // channel's sum i. Each segment has as many groups.
  void for_each_total(Worker worker, Index segments,
                      const std::function<void(Index, Index, const double*)>& use) const;

 private:
  Index groups_;
  Index channels_;
  Index lanes_;
  Index size_;
  arena::Scratch memory_;
};

}  // namespace mkldnn_bn::fused
