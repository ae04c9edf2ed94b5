// The arithmetic of a depthwise convolution on a strip, which is built once per instruction set.
#pragma once

#include "fused/kernels.h"

namespace mkldnn_bn::depthwise {

using fused::Lookahead;
using fused::Place;
using fused::Ring;
using fused::Rows;

// The positions that are convolved together. Rows have room for whole blocks.
constexpr Index kBlock = 8;

// How the filter moves along the rows or the columns.
struct Axis {
  Index size;
  Index stride;
  Index dilation;
  Index padding;  // before the first position
};

// The positions from its first tap to its last.
static constexpr Index span(const Axis& axis) { return (axis.size - 1) * axis.dilation + 1; }

// One strip's convolution. Column 0 of `input` is the padding's first, rounded up to a stride in
// backward. `output` starts with (span - 1) / stride zero columns in backward.
struct Convolution {
  Ring input;
  Ring output;
  const float* taps;
  const float* constants;  // the output's in forward, and the input's in backward
  Axis rows;
  Axis columns;
  Index outputs;  // columns
  Index limit;    // rows in the image that is read: the input in forward, the output in backward
};

// The norm and activation before a convolution, in backward. There is none if `sums` is null.
struct InputNorm {
  Place input;
  Ring slopes;
  double* sums;
};

// There is so little arithmetic for each value that a result is best finished in its register.
struct Kernels {
  // Where it writes to the tensor itself, it does the work of `fused::Kernels::finish` too.
  void (*convolve)(const Convolution&, Rows output, Place to, double* sums, Lookahead&);
  // With a prologue, it does the work of `fused::Kernels::through_activation` too.
  void (*input_gradient)(const Convolution&, Rows input, Place to, const InputNorm&, Lookahead&);
  void (*filter_gradient)(const Convolution&, Rows input, double* sums, Lookahead&);
  // The same, slowly. It multiplies no input by the zeros around the output, which would take a NaN
  // to taps that never see it.
  void (*exact_filter_gradient)(const Convolution&, Rows input, double* sums, Lookahead&);
};

struct Choice {
  Axis columns;  // with a stride of 1, or undilated with one of 2
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::depthwise
