// Finds the taps of a weight's gradient whose products are all zero.
//
// When both operands come from ReLUs, as without norms or with frozen ones, up to a tenth of the
// taps are such. Summing each would take longer than a direct convolution. So each place of a ring
// gets a word with one bit for each of 32 patches, which says whether the value there is not zero.
// One AND then stands for 32 products.
#pragma once

#include "memory/arena.h"
#include "tensors.h"

namespace mkldnn_bn::dense {

class Overlaps {
 public:
  Overlaps(const Pass& pass, const Kernels& kernels, const Tensors& tensors)
      : pass_(pass), kernels_(kernels), tensors_(tensors) {}

  // Reads one strip of the target, and a segment of the source unless it has that already. Each
  // ring has room for a strip of a patch. Returns false if there is no memory for the words.
  [[nodiscard]] bool read(Range patches, Index strip, Range channels, float* source_ring,
                          float* target_ring);
  // Those of the `wanted` lanes in which some product of a tap is not zero. `windows` and `outputs`
  // are the largest patch's, for the tap's phase.
  [[nodiscard]] Lanes of(Index tap, Index channel, Lanes wanted, Offsets windows,
                         const Offset* outputs) const;

 private:
  // The words of one strip, as [32 patches][place].
  [[nodiscard]] float* target_words() const { return static_cast<float*>(memory_.get()); }
  [[nodiscard]] float* source_words(Index strip) const {
    return target_words() + words_ * (target_floats_ + strip * source_floats_);
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Tensors& tensors_;
  const Index source_floats_ = places_in(pass_.largest.source) * pass_.lanes;
  const Index target_floats_ = places_in(pass_.largest.target) * pass_.lanes;
  // Most calls never need it, so it is not part of a thread's scratch.
  arena::Scratch memory_{nullptr, arena::release};
  Index words_ = 0;  // for each place, that it has room for
  Range patches_{};
  Range channels_{};       // within their group
  Index first_strip_ = 0;  // of those, within the source
};

}  // namespace mkldnn_bn::dense
