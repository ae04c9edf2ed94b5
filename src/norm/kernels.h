// The boundary between portable code and the kernels, which are built once per instruction set.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::simd {

constexpr Index kCacheLine = 64;     // bytes
constexpr Index kMaxWidth = 16;      // elements in the widest vector
constexpr Index kMaxColumns = 2048;  // in one tile, so that its sums fit on the stack
// An output of more than this per thread leaves the core's own cache before its reader reaches it.
constexpr Index kStreamBytesPerThread = Index{2} << 20;

// Equal contiguous runs of one channel group. Each run is read as rows of `period` elements (the
// last may be short), so that a column always holds the same channel.
struct Tile {
  Index offset;  // of the first run, in elements
  Index runs;
  Index run_stride;
  Index length;  // of each run
  Index period;
  Index first_column;
  Index end_column;
  Index lanes;
  Index constants;    // index of column 0 in each table of constants
  Index mask_offset;  // the mask has one word per vector
  Index mask_stride;
  bool channel_per_run;  // the runs are successive one-lane groups instead
};

// Tables of per-channel constants, in the type that the kernels compute in.
// A branch, which only forward has, borrows three of backward's.
enum Table : std::uint8_t {
  kMean,
  kScale,
  kShift,
  kParameter,
  kCentre,
  kUnit,
  kSlope,
  kOffset,
  kGain,
  kOuter,
  kTables,
  kBranchMean = kUnit,
  kBranchScale,
  kBranchShift
};

// A function of vectors, whose type only the kernels know.
using VectorFunction = void (*)();

struct KernelArgs {
  const void* input;
  const void* residual;
  const void* grad_output;
  void* output;  // the input gradient in backward
  void* grad_residual;
  void* relu_bits;
  const void* tables;
  Index table_stride;
  VectorFunction activation;  // its value in forward, and its gradient in backward
  bool batch_statistics;
  bool stream;  // write past the cache; whole vectors of the outputs must then be aligned
};

using Map = void (*)(const KernelArgs&, const Tile&);
// Writes two sums for each channel of the tile, in order, to `first` and `second`.
using Reduce = void (*)(const KernelArgs&, const Tile&, double* first, double* second);

struct Kernels {
  Index width;     // elements per vector
  Reduce moments;  // of x - centre, and of its square
  Map normalize;
  Map normalize_both;    // null if the activation's backward would need the residual
  Reduce gradient_sums;  // of g, and of g * (x - centre) * unit
  Map input_gradient;
  Reduce parameter_sums;  // the first is the gradient of PReLU's slope
  bool sums_store_g;      // `gradient_sums` also writes g to `grad_residual`, if there is one
  VectorFunction value;
  VectorFunction gradient;
};

// What `KernelArgs::relu_bits` holds.
enum class Bits : std::uint8_t { none, relu, mask };

using KernelFactory = Kernels(DType, Activation, Bits);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::simd
