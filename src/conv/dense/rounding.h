// Judges a whole weight's gradient, once a pass has made it.
#pragma once

#include <atomic>
#include <cmath>
#include <vector>

#include "pass.h"

namespace mkldnn_bn::dense {

// Any thread may note a part. Only the largest values are kept, so their order does not matter.
class Rounding {
 public:
  Rounding(const Pass& pass, Index chunks)
      : tolerated_(pass.links.all[0].taps.size() > 3 ? 14 : 6),
        scales_(chunks),
        affordable_(pass.patches * pass.weight.size() / pass.lanes / kSlownessOfDoubts) {}

  // Takes the largest scale and the largest value of some filters in one chunk.
  void note_chunk(Index chunk, float scale, float value) {
    raise(scales_[chunk], scale);
    if (scales_.size() == 1 || std::isinf(value)) raise(largest_, value);
  }
  // The largest of some values, once the chunks are added up.
  void note_total(float value) { raise(largest_, value); }

  // `doubts.h` has summed one vector of taps directly, over this many patches.
  void note_direct_sum(Index patches) { affordable_ -= patches; }
  // Whether those are so many that the whole gradient is sooner made directly. The pass may then
  // leave it unfinished. Once true this stays so, and whether it ever is does not depend on the
  // threads.
  [[nodiscard]] bool is_given_up() const { return affordable_ < 0; }

  // False if it is given up or not finite, or if spikes or cancellation have left it far below the
  // scales of its filters, and so too near their rounding.
  [[nodiscard]] bool is_harmless() const {
    double squares = 0;
    for (const std::atomic<float>& scale : scales_) squares += std::pow(scale.load(), 2);
    return !is_given_up() && std::isfinite(largest_.load()) &&
           std::sqrt(squares) <= tolerated_ * largest_;
  }

 private:
  // Such a sum takes 8 to 40 times as long as its share of a direct pass.
  static constexpr Index kSlownessOfDoubts = 64;

  static void raise(std::atomic<float>& most, float value) {
    for (float seen = most; seen < value && !most.compare_exchange_weak(seen, value);) {
    }
  }

  // The more taps an algorithm has, the larger its scales are on ordinary data.
  const double tolerated_;
  std::vector<std::atomic<float>> scales_;  // for each chunk
  std::atomic<Index> affordable_;
  std::atomic<float> largest_ = 0;
};

}  // namespace mkldnn_bn::dense
