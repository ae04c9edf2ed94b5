// The stages of a depthwise convolution, which are built once per instruction set.
//
// They work on a strip: one vector of channels. Its rows pass through rings of float32 vectors
// that stay in the first-level cache, so only `load` and `store` know other layouts and dtypes.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::depthwise {

// The positions that are convolved together. Rows have room for whole blocks.
constexpr Index kBlock = 8;
constexpr Index kLine = 64;  // bytes

// Rows of vectors. Row r lies in slot r & mask.
struct Ring {
  float* data;
  Index pitch;  // floats
  Index mask;
};

// Rows [begin, end) of a ring or an image, each `width` positions long.
struct Rows {
  Index begin;
  Index end;
  Index width;
};

// Where one strip of one image lies in a tensor.
struct Strip {
  char* data;   // its first value
  Index lanes;  // the channels that exist
  Index step;   // bytes to the next position in channels-last, and to the next channel in NCHW
  bool stream;  // write past the cache; vectors must then be whole, aligned cache lines
};

// Where a stage finds or leaves rows: in a ring, or in the tensor itself if that holds whole
// vectors of float32.
struct Place {
  Ring rows;
  Index step;  // floats to the next position
  bool stream;
};

// Memory that a later stage needs, as equal runs. Arithmetic hides the wait for it.
struct Region {
  std::uintptr_t run;
  Index done;  // bytes of this run
  Index run_bytes;
  Index stride;
  Index runs;
};

struct Lookahead {
  Region regions[3];
  Index lines[3];  // to fetch from each for every block
};

// A strip's constants, a vector each. The filter's taps follow.
enum Constant : std::uint8_t {
  kMean,
  kScale,
  kShift,
  kParameter,
  kCentre,
  kUnit,
  kGain,
  kBias,
  kTaps
};

// One strip's convolution. Column 0 of `input` is the padding's first, rounded up to a stride in
// backward. `output` starts with (size - 1) / stride zero columns in backward.
struct Convolution {
  Ring input;
  Ring output;
  const float* constants;
  Index top;    // rows of padding
  Index left;   // columns of padding
  Index limit;  // rows in the image that is read: the input in forward, the output in backward
};

// The layer before a convolution, in backward. There is none if `sums` is null.
struct Layer {
  Place input;
  Ring slopes;
  double* sums;
};

// Sums are float64 vectors, which each call adds to.
struct Kernels {
  Index width;
  void (*load)(const Strip&, Rows, Ring to);
  void (*store)(Ring from, Rows, const Strip&);
  // The values' sum and the sum of their squares, once they are rounded as `store` rounds them.
  void (*moments)(Ring, Rows, double* sums);

  // a = activation((x - mean) * scale + shift)
  void (*activate)(Place x, Ring a, Rows, const float* constants);
  // The same, and the activation's derivative into `slopes`.
  void (*rebuild)(Place x, Ring a, Ring slopes, Rows, const float* constants);

  // Unless `sums` is null, it does the work of `moments` too, for float32.
  void (*convolve)(const Convolution&, Rows output, Place to, double* sums, Lookahead&);
  // With a layer, it goes on through the activation: it writes g * gain, and sums g and
  // g * (x - centre) * unit.
  void (*input_gradient)(const Convolution&, Rows input, Place to, const Layer&, Lookahead&);
  void (*filter_gradient)(const Convolution&, Rows input, double* sums, Lookahead&);
};

struct Choice {
  DType dtype;  // float32 or bfloat16
  bool planar;
  Activation activation;
  Index size;    // 3, 5 or 7
  Index stride;  // 1 or 2
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::depthwise
