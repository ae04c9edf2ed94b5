// Moves the taps of one strip of target channels between a weight, as it lies, and a ring.
#pragma once

#include "pass.h"

namespace mkldnn_bn::dense {

class WeightStrips {
 public:
  explicit WeightStrips(const Pass& pass);

  // The taps of the source channels `sources`. In forward, those must be all.
  void load(const void* weight, Index strip, Range sources, float* ring) const;
  void store(float* ring, Index strip, Range sources, void* weight) const;
  // Where they are in the ring, for one plane of the filter. In backward the filter is flipped.
  [[nodiscard]] Taps taps(float* ring, Index plane) const;

 private:
  template <class Move>
  void for_each_run(const void* weight, Index strip, Range sources, float* ring, Move move) const;

  const Pass& pass_;
  Index taps_;
  fused::Kernels rows_;  // for the way that the target's channels lie in the weight
};

}  // namespace mkldnn_bn::dense
