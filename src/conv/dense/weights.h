// Takes one strip of target channels between a weight, as it lies, and the products' form of it,
// which is [point][link][source channel].
#pragma once

#include "pass.h"
#include "scratch.h"

namespace mkldnn_bn::dense {

// Some source channels of one strip of a weight or its gradient, at their points.
struct Points {
  float* data;
  Index point;  // floats from one to the next
  Index link;

  [[nodiscard]] Points from(Index floats) const { return {data + floats, point, link}; }
};

// Each call takes at most a segment of the source's channels. Those count from a group's first.
class Weights {
 public:
  Weights(const Pass& pass, const Kernels& kernels, Scratch& scratch);

  void to_points(const void* weight, Index strip, Range channels, const Links& links,
                 Points to) const;
  // Takes a gradient back from its points, and holds it. The first point then has the scales of the
  // filters that are in doubt.
  [[nodiscard]] Scales from_points(Points gradient, Index channels) const;
  // One vector of what it holds.
  [[nodiscard]] float* tap(Index tap, Index channel, Index channels) const {
    return lines_of_tap(tap, channel, channels).data;
  }
  // Stores that, or adds it to what `gradient` has. Returns its largest magnitude, or infinity for
  // NaN. With one tap there is no need to know, and it returns zero.
  [[nodiscard]] float store(Index strip, Range channels, void* gradient, bool add) const;

 private:
  // Between the weight and `taps`.
  void move(const void* weight, Index strip, Range channels, float* taps, bool stores) const;
  void move_each_value(const void* weight, Index strip, Range channels, float* taps,
                       bool stores) const;
  [[nodiscard]] Lines lines_of_tap(Index tap, Index first, Index channels) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const bool lanes_are_outer_;
  const bool lanes_are_adjacent_;
  const fused::Kernels rows_;
  float* taps_;
  float* earlier_;  // a gradient that `taps_` is added to
  float* filter_;   // [row][column][channel], for a few channels of one link
  float* half_;     // the same, with its rows at their points
};

}  // namespace mkldnn_bn::dense
