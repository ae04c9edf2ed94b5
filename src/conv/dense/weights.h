// Takes one strip of target channels between a weight, as it lies, and the products' form of it,
// which is [point][link][source channel].
#pragma once

#include "pass.h"
#include "scratch.h"

namespace mkldnn_bn::dense {

class Weights {
 public:
  // It handles at most `channels` source channels at a time. Those count from a group's first.
  Weights(const Pass& pass, const Kernels& kernels, Index channels, Scratch& scratch);

  // `point` is the floats from one point to the next.
  void to_points(const void* weight, Index strip, Range channels, const Links& links, float* to,
                 Index point) const;
  // With `add`, it adds to what `gradient` holds.
  void to_gradient(float* from, Index point, Index strip, Range channels, void* gradient,
                   bool add) const;

 private:
  // Between the weight and `taps_`.
  void move(const void* weight, Index strip, Range channels, bool stores) const;
  void move_each_value(const void* weight, Index strip, Range channels, bool stores) const;
  [[nodiscard]] Lines lines_of_tap(Index tap, Index first, Index channels) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const bool lanes_are_outer_;
  const bool lanes_are_adjacent_;
  const fused::Kernels rows_;
  float* taps_;
  float* filter_;  // [row][column][channel], for a few channels of one link
  float* half_;    // the same, with its rows at their points
};

// A tap of a gradient that is less than this part of its filter's largest may be nothing but the
// rounding of a transform. Optimisers such as Adam would take a full step on it.
constexpr float kTransformNoise = 1.F / (1 << 18);

// Sets such taps of a worker's filters to zero. Returns whether all are finite.
bool flush_noise(const WeightLayout& layout, void* gradient, float noise, Worker worker);

}  // namespace mkldnn_bn::dense
