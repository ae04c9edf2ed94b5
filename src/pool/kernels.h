// The arithmetic of max and average pooling on a strip, which is built once per instruction set.
#pragma once

#include "fused/kernels.h"

namespace mkldnn_bn::pool {

using fused::Lookahead;

// How windows move along one axis.
struct Axis {
  Index size;
  Index stride;
  Index padding;
  Index inputs;
  Index outputs;
  bool counts_padding;  // in an average
};

// The inputs that a window covers are [first, end). An average divides by `count`.
struct Extent {
  Index first;
  Index end;
  Index count;
};

static constexpr Extent extent(const Axis& axis, Index output) {
  const auto at_most = [](Index a, Index b) { return a < b ? a : b; };
  const Index start = output * axis.stride - axis.padding;
  const Index first = start < 0 ? 0 : start, end = at_most(start + axis.size, axis.inputs);
  const Index padded = at_most(start + axis.size, axis.inputs + axis.padding) - start;
  return {first, end, axis.counts_padding ? padded : end - first};
}

// One row of the input, and one row of the windows that cover it.
struct Crossing {
  Axis columns;
  Index rows;     // that the windows cover, in all their planes
  Index divisor;  // of an average, for each column
  Index row;      // the input's place among those rows
  float* inputs;
  float* outputs;
  // Where in its window each maximum lies; null if nobody asks. For an average, what rounding has
  // taken from its sum.
  float* notes;
};

struct Kernels {
  // Takes the inputs into the outputs. A window's rows must come in order.
  void (*reduce)(const Crossing&, Lookahead&);
  // Adds to the inputs their shares of the outputs' gradient.
  void (*spread)(const Crossing&, Lookahead&);
};

struct Choice {
  bool maximum;
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::pool
