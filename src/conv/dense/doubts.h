// Makes the weight's gradient as local as a direct one.
//
// A transform joins every value of a source's tile to every value of a target's, and the products
// that belong to no tap cancel but for their rounding. That rounding may be all that a tap gets, if
// its own products are zero, or tiny beside a spike. Such a tap is far below its filter's scale,
// which puts it in doubt. If it has no product that is not zero (`overlaps.h`), it becomes zero,
// and otherwise it is summed directly. A sum stops once its own products prove large enough to make
// the rounding harmless, which on ordinary data is at once.
#pragma once

#include "overlaps.h"
#include "rounding.h"
#include "weights.h"

namespace mkldnn_bn::dense {

class Doubts {
 public:
  // The filters from some channels of the source to one strip of the target.
  struct Segment {
    Points scales;   // as `Weights::from_points` left them
    Index in_doubt;  // the vectors of those that are not all zero
    Index strip;
    Range channels;
    Range patches;  // over which the filters were summed
  };

  Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch);

  // Mends the taps that `weights` holds. Calls for the same channels should follow one another.
  void settle(const Segment& segment, const Weights& weights, Rounding& rounding);

 private:
  // One tap of the filters from one channel of the source.
  struct Doubt {
    Index tap;
    Index channel;
    float* values;
    float* vectors;  // one for each `DoubtVector`
  };
  // The first doubts, which are summed together to share the reading of each patch. They lie in the
  // order of the source's strips.
  struct Batch {
    Index strip;
    Index phase;
    Index count;
  };

  // Calls `visit(tap, channel, scales)` for each vector of filters that has a lane in doubt, strip
  // by strip of the source.
  template <class Visit>
  void for_each_scaled_tap(const Segment& segment, Range links, Visit visit) const;
  void mend(const Batch& batch, Range patches, Rounding& rounding) const;
  // Returns how many sums ran to the end. Those then come first.
  [[nodiscard]] Index sum(Batch batch, Range patches) const;
  // Adds one patch to the sums, drops those that may stop, and returns how many are left.
  [[nodiscard]] Index add(const Batch& batch, const Patch& patch) const;
  // Lists the windows of one phase from place `first` on, and returns how many there are.
  [[nodiscard]] Index list_pairs(const Patch& patch, Index phase, Index first) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  Overlaps overlaps_;
  float* source_;
  float* target_;
  Offset* windows_;  // each has room for two lists
  Offset* outputs_;
  Doubt* doubts_;
  float* vectors_;
};

}  // namespace mkldnn_bn::dense
