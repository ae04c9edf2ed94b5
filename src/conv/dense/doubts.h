// Makes the weight's gradient as local as a direct one.
//
// A transform joins every value of a source's tile to every value of a target's, and the products
// that belong to no tap cancel but for their rounding. That rounding may be all that a tap gets, if
// its own products are zero, or tiny beside a spike. Such a tap is far below its filter's scale,
// which puts the filter in doubt. Its taps are then summed directly. A sum stops once its own
// products prove large enough to make the rounding harmless, which on ordinary data is at once.
#pragma once

#include "tensors.h"
#include "weights.h"

namespace mkldnn_bn::dense {

class Doubts {
 public:
  Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch);

  // Mends the taps that `weights` holds for one strip of the target, which were summed over
  // `patches`. `scales` is what `Weights::from_points` left.
  void settle(Points scales, Index strip, Range channels, Range patches,
              const Weights& weights) const;

 private:
  // The filters of one link, from one strip of the source to one of the target.
  struct Square {
    const Link& link;
    const float* scales;
    Range channels;
    Index strip;
  };

  // Returns whether any tap's sum ran to the end.
  [[nodiscard]] bool sum(const Square& square, Range patches) const;
  // Adds one patch to the sums, and returns whether any is still in doubt.
  [[nodiscard]] bool add(const Square& square, const Patch& patch) const;
  // Lists the windows of one phase, and returns how many there are.
  [[nodiscard]] Index list_pairs(const Patch& patch, Index phase) const;
  // Calls `visit(tap, channel, its filter's scales, its sums)` for each tap that is still in doubt
  // in some lane, and returns whether there was one.
  template <class Visit>
  bool for_each_open(const Square& square, Visit visit) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  const Index sums_floats_;
  float* source_;
  float* target_;
  Offset* windows_;
  Offset* outputs_;
  float* sums_;  // [channel][tap of the link][the sum, and that of the squares]
};

}  // namespace mkldnn_bn::dense
