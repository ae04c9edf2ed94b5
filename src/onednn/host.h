// A result that only torch can allocate, and only by writing all of it: a blocked `to_mkldnn()`
// tensor. So that this pass is not wasted, torch's copy of oneDNN runs the primitive in our stead.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::onednn {

// The float32 vectors of a primitive, whose eps is 0, as the rows of one table.
enum Row : std::uint8_t { kMean, kVariance, kScale, kShift, kGradScale, kGradShift, kRows };

class Host {
 public:
  virtual ~Host() = default;

  // Both return the address of a new result. The first runs the primitive of the call's direction.
  virtual void* run(float* vectors, Index row_length) = 0;
  virtual void* allocate() = 0;
};

}  // namespace mkldnn_bn::onednn
