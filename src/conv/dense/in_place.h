// Lets the direct algorithm's products read and write channels-last tensors where they lie, if
// nothing needs doing to the values on their way. That spares a copy on each side, and changes no
// bit.
#pragma once

#include "schedule.h"
#include "source.h"

namespace mkldnn_bn::dense {

class InPlace {
 public:
  InPlace(const Call& call, const Schedule& schedule, const Sweep& sweep, Scratch& scratch);

  // Notes where a patch's tiles lie. `first` is the block's tiles before it.
  void add(const Patch& patch, Index first) const;
  // Points the product that makes the block's target, from `strip` on, at the tensors.
  void redirect(Product& product, Index strip) const;

  // The same for the product that makes the weight's gradient.
  void redirect_gradient(Product& product, Index strip) const;

  // Each is null if that side goes through its tiles.
  const float* const source;
  float* const target;
  // The tensor on the target's side, by which the weight's gradient multiplies the source.
  const float* const factors;

 private:
  const Call& call_;
  Offset* in_source_;
  Offset* in_target_;
};

}  // namespace mkldnn_bn::dense
