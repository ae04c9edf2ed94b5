// Makes the weight's gradient as local as a direct one.
//
// A transform joins every value of a source's tile to every value of a target's, and the products
// that belong to no tap cancel but for their rounding. That rounding may be all that a tap gets, if
// its own products are zero, or tiny beside a spike. Such a tap is far below its filter's scale,
// which puts the filter in doubt. Its small taps are then summed directly. A sum stops once its own
// products prove large enough to make the rounding harmless, which on ordinary data is at once.
#pragma once

#include "rounding.h"
#include "tensors.h"
#include "weights.h"

namespace mkldnn_bn::dense {

class Doubts {
 public:
  Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch);

  // Mends the taps that `weights` holds for one strip of the target, which were summed over
  // `patches`. `scales` is what `Weights::from_points` left.
  void settle(Points scales, Index strip, Range channels, Range patches, const Weights& weights,
              Rounding& rounding) const;

 private:
  // One tap of the filters from one channel of the source to one strip of the target.
  struct Doubt {
    Index tap;
    Index channel;
    float* scales;  // of those filters, or zero where the tap is not in doubt
    float* sums;    // of the tap's products, and then of their squares
  };
  // Doubts that are summed together, so that they share the reading of each patch. They lie in the
  // order of the source's strips.
  struct Batch {
    Index strip;
    Index phase;
    Index count;
  };

  // Returns how many sums ran to the end. Those come first in `doubts_`.
  [[nodiscard]] Index sum(Batch batch, Range patches) const;
  // Adds one patch to the sums, drops those that may stop, and returns how many are left.
  [[nodiscard]] Index add(const Batch& batch, const Patch& patch) const;
  // Lists the windows of one phase whose target is not zero in every lane that is in doubt, and
  // returns how many there are. After a ReLU, that is often none.
  [[nodiscard]] Index list_pairs(const Patch& patch, Index phase) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  float* source_;
  float* target_;
  Offset* windows_;
  Offset* outputs_;
  Doubt* doubts_;
  float* sums_;
  float* in_doubt_;  // for each lane, above zero if it is so in any of the batch
};

}  // namespace mkldnn_bn::dense
