// The kernels with which a stage reads and writes its tensors, built once per instruction set.
//
// They work on a strip: one vector of channels. Its rows pass through rings of float32 vectors
// that stay in the first-level cache, so only `load` and `store` know other layouts and dtypes.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::fused {

constexpr Index kLine = 64;  // bytes

// Rows of vectors. Row r lies in slot r & mask.
struct Ring {
  float* data;
  Index pitch;  // floats
  Index mask = -1;
};

// Rows [begin, end) of a ring or a strip, each `width` positions long.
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
  Index pitch;  // bytes to the next row
  bool stream;  // write past the cache; vectors must then be whole, aligned cache lines
  bool is_last = false;  // of its image, so there is no next one to fetch
};

// Where a kernel finds or leaves rows: in a ring, or in the tensor itself if that holds whole
// vectors of float32.
struct Place {
  Ring rows;
  Index step;  // floats to the next position
  bool in_tensor;
  bool stream;
};

// Memory that later work needs, as equal runs.
struct Region {
  std::uintptr_t run;
  Index run_bytes;
  Index stride;
  Index runs;
};

// Regions that a kernel fetches a few lines at a time, so that its arithmetic hides the wait.
struct Lookahead {
  static constexpr int kCapacity = 64;
  Region regions[kCapacity];
  int count = 0;
  int current = 0;          // the first that has runs which are not begun
  std::uintptr_t next = 0;  // in the run that was begun last
  Index left = 0;           // the lines of that run that are still to fetch
  Index lines = 0;          // for each step of the kernel
};

// The constants of a strip of the input, a vector each.
enum InputConstant : std::uint8_t {
  kMean,
  kScale,
  kShift,
  kParameter,
  kGate,
  kCentre,
  kUnit,
  kGain,
  kInputConstants
};
// Those of the output.
enum OutputConstant : std::uint8_t {
  kBias,
  kLeak,
  kOutputMean,
  kOutputUnit,
  kSlope,
  kOffset,
  kOutputConstants
};

// Sums are pairs of float64 vectors, which each call adds to.
struct Kernels {
  Index width;
  void (*load)(const Strip&, Rows, Ring to);
  void (*store)(Ring from, Rows, const Strip&);

  // Rounds the values as `store` would.
  void (*round)(Ring, Rows);

  // a = activation((x - mean) * scale + shift) * gate
  void (*activate)(Place x, Ring a, Rows, const float* constants);
  // The same without a gate, and the activation's derivative into `slopes`.
  void (*rebuild)(Place x, Ring a, Ring slopes, Rows, const float* constants);
  // a = relu(normalised + residual), or the same without the ReLU
  void (*activate_sum)(Place x, Place residual, Ring a, Rows, const float* constants);
  // Adds to a's gradient that from its other readers, if `other` has rows, and takes it back
  // through that ReLU. It also leaves the result in `copy`, if that lies in a tensor.
  void (*through_sum)(Ring grad_a, Place other, Place a, Place copy, Rows);
  // Takes a's gradient back through the activation to g. It sums g and g * (x - centre) * unit,
  // and writes g * gain. Unless `gate_sums` is null, it sums the gate's gradient too.
  void (*through_activation)(Place x, Ring grad_a, Place to, Rows, const float* constants,
                             double* sums, double* gate_sums);

  // y = epilogue(value + bias). Unless `sums` is null, it sums y and y^2, with y as `store` rounds
  // it.
  void (*finish)(Ring values, Place y, Rows, const float* constants, double* sums);
  // dy + (y - mean) * unit * slope + offset
  void (*add_moments_gradient)(Place dy, Place y, Ring to, Rows, const float* constants);
  // dy times the epilogue's derivative
  void (*through_epilogue)(Ring dy, Place y, Rows, const float* constants);
  // The sum of the values and of their squares.
  void (*sum)(Ring, Rows, double* sums);
};

struct Choice {
  DType dtype;  // any but float64
  bool planar;
  Activation activation;
  bool epilogue = false;
  bool residual = false;  // the activation then belongs to the two kernels for a sum
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::fused
