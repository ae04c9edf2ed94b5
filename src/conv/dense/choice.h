// Chooses each axis's algorithm from an estimate of its cost. Timing them would make the bits of a
// result depend on the machine's load.
#pragma once

#include "axis.h"
#include "kernels.h"

namespace mkldnn_bn::dense {

// One direction of a convolution, from a source to a target.
struct Convolution {
  Index batch;
  Index source_channels;
  Index target_channels;
  Index channel_groups;
  std::array<Slide, 3> slides;

  // Whether each group is a convolution of its own, which shares no cache line with another.
  [[nodiscard]] bool has_separate_groups() const {
    return source_channels % (channel_groups * kLineFloats) == 0 &&
           target_channels % (channel_groups * kLineFloats) == 0;
  }
};

// What the parts of a pass take one core, in cycles, over the whole batch.
struct Costs {
  double source;   // to read and transform one strip
  double reread;   // to bring one strip's points from another core's cache
  double target;   // to transform and write one strip of the target
  double rewrite;  // to take that strip's points to another core's cache
  double product;  // of one channel of the source with one strip of the target
  double weights;  // to transform the weights of that product once
  double fetch;    // to bring those from outside the second-level cache once
  // The same for one strip of one tensor, on each side.
  double fetch_source;
  double fetch_target;
};

Costs costs_of(const Convolution& convolution, const Axes& axes);

struct Chosen {
  Axes axes;
  double cycles;  // about how long one core takes
};

// The cost of an algorithm with transforms counts `handicap` times, which may be infinity.
Chosen choose(const Convolution& convolution, Index lanes, double handicap);

// Direct, and with no tile that lies outside the target, unless it scatters.
Axes plain_axes(const Convolution& convolution);

}  // namespace mkldnn_bn::dense
