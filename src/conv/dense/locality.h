// Makes a transformed convolution as local as a direct one.
//
// A transform spreads each value's rounding over its whole tile, which matters on flat, sparse and
// non-finite data. So these outputs are replaced:
// - one whose window holds only zeros, by zero;
// - one whose window is constant along an axis, by the direct sum, which its like neighbours share;
// - one whose tile holds NaN, infinity, or far more than its own window does, by the direct sum.
// The magnitude of a position is the sum of those of one group's channels. On ordinary data, a look
// over those shows that a patch has no such output.
#pragma once

#include "tensors.h"

namespace mkldnn_bn::dense {

// The outputs of one patch that are replaced.
struct Findings {
  Offset* sums;     // how many there are, of which the first is zero; 0 if nothing is replaced
  Offset* choices;  // [output]: the sum that replaces it, or kAbsent
  Offset* windows;  // [sum, from the second]: where its window starts
  Offset* ends;     // [phase]: the sums up to that phase's last
};

class Locality {
 public:
  // The findings of some patches lie in `store`, which a team may share.
  Locality(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Index patches,
           Scratch& store, Scratch& scratch);

  // For each patch in turn: each strip of each plane of its source, and then `examine`
  // with those strips.
  void measure(const Patch& patch, Index plane, Ring ring, bool is_first_strip) const;
  void examine(const Patch& patch, Index index, Range strips) const;

  [[nodiscard]] Findings findings(Index index) const {
    Offset* own = findings_ + index * findings_size_;
    return {own, own + 1, own + 1 + outputs_, own + 1 + 2 * outputs_};
  }

 private:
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
  // The last of its steps, along one row whose places lie `step` apart.
  void reduce_row(const float* values, Index step, float* largest, Index outputs) const;
  void find_flat(const Patch& patch, Range strips) const;
  void assign_sums(const Patch& patch, const Findings& found, const Survey& survey) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  const Sizes source_steps_;  // between the places of a ring
  const Sizes target_steps_;
  const Index inputs_;  // the places of a ring
  const Index outputs_;
  const Index findings_size_;
  const float tolerated_;  // the ratio of a tile's largest magnitude to a window's
  Offset* findings_;
  float* magnitudes_;
  std::array<float*, 3> distances_;  // between neighbours along each axis
  std::array<float*, 2> partial_;    // results of `reduce`
  std::array<float*, 2> runs_;       // and of `reduce_row`
  float* in_window_;                 // for each output, its window's largest magnitude
  float* in_tile_;
  std::array<float*, 3> variation_;  // of its window along each axis
  Offset* extents_;
  float* source_;  // one strip, before the transform
};

}  // namespace mkldnn_bn::dense
