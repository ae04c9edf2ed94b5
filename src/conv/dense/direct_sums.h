// Makes the direct sums that `Locality` asks for, and puts them in the place of a transform's
// outputs.
#pragma once

#include "locality.h"
#include "weights.h"

namespace mkldnn_bn::dense {

// A block's patches, and the place of the first one's findings.
struct Block {
  const Patch* patches;
  Index count;
  Index first;
};

class DirectSums {
 public:
  // It takes at most that many strips of the target, and that many patches.
  DirectSums(const Pass& pass, const Kernels& kernels, const Tensors& tensors,
             const Locality& locality, const Weights& weights, Index strips, Index patches,
             Scratch& scratch);

  void make(const void* weight, const Block& block, Range strips, Lookahead& ahead);
  // For one plane of one patch. `strip` counts from the first that `make` was given.
  void replace(const Block& block, Index index, Index plane, Index strip, Ring target) const;

 private:
  // Makes `weights_` and `terms_` those of some channels, unless they are.
  void prepare(const void* weight, Range strips, Range channels);
  // Adds one segment of the channels to a patch's sums.
  void add(const Patch& patch, const Findings& found, float* sums, Lookahead& ahead) const;
  // [strip][sum]
  [[nodiscard]] float* sums_of(Index index) const { return sums_ + index * sums_per_patch_; }

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  const Locality& locality_;
  const Weights& mover_;
  const Index sums_per_patch_;
  const Matrix source_;   // [strip][place] of a segment, before the transform
  const Matrix weights_;  // [strip][link][channel] for the pass's direct links
  Offset* terms_;
  float* sums_;
  Range strips_{};  // that those weights are for
  Range channels_{};
};

}  // namespace mkldnn_bn::dense
