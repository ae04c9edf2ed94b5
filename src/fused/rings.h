// A thread's rings, for a stage that passes a few rows at a time through its kernels.
#pragma once

#include <algorithm>
#include <array>

#include "kernels.h"

namespace mkldnn_bn::fused {

// The rows that go through the kernels together: enough to spread the cost of a call and to fill
// the squares of a transposition, and few enough for the first-level cache.
inline Index rows_per_slice(Index width, Index height) {
  constexpr Index kPositions = 112;
  return std::clamp(kPositions / width, Index{1}, height);
}

// The columns [0, width) and at least `rows` rows that a ring must have.
struct RingSize {
  Index rows;
  Index width;
};

template <std::size_t Count>
class Rings {
 public:
  Rings(const std::array<RingSize, Count>& sizes, Index lanes) : lanes_(lanes) {
    for (std::size_t i = 0; i < Count; ++i) {
      Index rows = 1;
      while (rows < sizes[i].rows) rows *= 2;
      rings_[i] = {nullptr, sizes[i].width * lanes, rows - 1};
      starts_[i + 1] = starts_[i] + round_up(rows * rings_[i].pitch, kLine);
    }
  }

  [[nodiscard]] Index floats() const { return starts_[Count]; }

  // The rings start as zeros, which their padding stays.
  void open(float* scratch) {
    for (std::size_t i = 0; i < Count; ++i) rings_[i].data = scratch + starts_[i];
    std::fill_n(scratch, floats(), 0.F);
  }

  // Without its first columns.
  [[nodiscard]] Ring ring(std::size_t which, Index column = 0) const {
    return {rings_[which].data + column * lanes_, rings_[which].pitch, rings_[which].mask};
  }

 private:
  Index lanes_;
  std::array<Ring, Count> rings_{};
  std::array<Index, Count + 1> starts_{};
};

}  // namespace mkldnn_bn::fused
