// Makes a transformed convolution as local as a direct one.
//
// A transform spreads each value's rounding over its whole tile, which matters on flat, sparse and
// non-finite data. So these outputs are replaced:
// - one whose window holds only zeros, by zero;
// - one whose window is constant along an axis, by the direct sum, which its like neighbours share;
// - one whose tile holds NaN, infinity, or far more than its own window does, by the direct sum.
// The magnitude of a position is the sum of those of its channels. On ordinary data, a look over
// those shows that a patch has no such output.
#pragma once

#include "tensors.h"
#include "weights.h"

namespace mkldnn_bn::dense {

class Locality {
 public:
  // `slice` is the most strips of the target that it needs weights for.
  Locality(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Index slice,
           Scratch& scratch);

  // For each patch of a block in turn: each strip of each plane of its source, and then `examine`.
  void measure(const Patch& patch, Index plane, Ring ring, bool is_first_strip) const;
  void examine(const Patch& patch, Index index);

  [[nodiscard]] bool needs_weights(Index index) const { return found_[index].sums > 1; }
  // [link][channel] for the pass's direct links.
  [[nodiscard]] float* weights(Index strip) const { return weights_ + strip * weights_strip_; }
  // Makes the direct sums of the patch just examined, for strips whose weights start at `first`.
  void sum(Index index, Index first, Index strips, Lookahead& ahead) const;
  // Replaces outputs in one plane of one of those strips.
  void replace(const Patch& patch, Index index, Index plane, Index strip, Ring target) const;

 private:
  struct Findings {
    bool any = false;
    Index sums = 0;  // of which the first is zero
  };
  struct Survey {
    bool has_small = false;     // a position that is zero, or far below the largest
    bool has_outliers = false;  // one that is not finite, or far above another that is not zero
    bool has_repeats = false;   // neighbours of one magnitude, which is not zero
  };
  // For each place of the target's ring, some places of the source's.
  enum class Extent : std::uint8_t { window, tile, pairs };
  using Sizes = std::array<Index, 3>;

  [[nodiscard]] Survey survey(const Patch& patch) const;
  // Writes each output's first place and number of places into `extents_`.
  void list_extents(const Axis& axis, Index outputs, Extent kind) const;
  // The largest value in each output's extents.
  void reduce(const Patch& patch, const float* from, std::array<Extent, 3> kinds, float* to) const;
  void read_source(const Patch& patch);
  void find_flat(const Patch& patch, std::size_t axis) const;
  void assign_sums(const Patch& patch, Index index, const Survey& survey);
  [[nodiscard]] float* source(Index strip) const { return source_ + strip * source_strip_; }
  [[nodiscard]] float* sums(Index index, Index strip) const {
    return sums_ + (index * slice_ * (outputs_ + 1) + strip * found_[index].sums) * pass_.lanes;
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  const Index slice_;
  const Sizes source_steps_;  // between the places of a ring
  const Sizes target_steps_;
  const Index inputs_;  // the places of a ring
  const Index outputs_;
  const Index source_strip_;
  const Index weights_strip_;
  const float tolerated_;  // the ratio of a tile's largest magnitude to a window's
  float* magnitudes_;
  float* distances_;
  std::array<float*, 2> partial_;  // results of `reduce`
  float* in_window_;               // for each output, its window's largest magnitude
  float* in_tile_;
  std::array<float*, 3> variation_;  // of its window along each axis
  Offset* extents_;
  float* source_;    // [strip][place], before the transform
  Offset* choices_;  // [patch][output]: the sum that replaces it, or kAbsent
  Offset* windows_;  // [sum]: where its window starts
  Offset* ends_;     // [phase]: the sums up to that phase's last
  Offset* terms_;
  float* weights_;
  float* sums_;  // [patch][strip][sum]
  bool has_terms_ = false;
  std::array<Findings, kMaxBlockTiles> found_{};
};

}  // namespace mkldnn_bn::dense
