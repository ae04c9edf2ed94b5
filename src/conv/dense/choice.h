// Chooses each axis's algorithm from an estimate of its cost. Timing them would make the bits of a
// result depend on the machine's load.
#pragma once

#include "axis.h"

namespace mkldnn_bn::dense {

// Of one thread's transformed weights, which stream from the third-level cache: a panel of a 3 x 3
// layer with 512 channels.
constexpr Index kSliceBytes = Index{5} << 20;

// One direction of a convolution, from a source to a target.
struct Convolution {
  Index batch;
  Index source_channels;
  Index target_channels;
  Index channel_groups;
  std::array<Slide, 3> slides;
};

struct Chosen {
  Axes axes;
  double cycles;  // about how long one core takes
};

// The cost of an algorithm with transforms counts `handicap` times, which may be infinity.
Chosen choose(const Convolution& convolution, Index lanes, double handicap);

// Direct, and with no tile that lies outside the target, unless it scatters.
Axes plain_axes(const Convolution& convolution);

}  // namespace mkldnn_bn::dense
