// The arithmetic of a dense convolution, which is built once per instruction set. These kernels
// know no geometry: they find their operands through tables of offsets.
#pragma once

#include "algorithms.h"
#include "fused/kernels.h"

namespace mkldnn_bn::dense {

using fused::Lookahead;
using fused::Ring;

constexpr Index kLineFloats = fused::kLine / sizeof(float);

using Offset = std::int32_t;  // in floats

// Short sums round less, which a transform magnifies. Their vectors also stay in the first-level
// cache while the rows pass.
constexpr Index kTermsPerSum = 256, kTransformedTermsPerSum = 128;
constexpr Index kShortestSum = kTransformedTermsPerSum / 4;

struct Offsets {
  const Offset* data;
  Index count;
  Index adjacent = 1;  // this many at a time follow one another, as the lanes of a vector do
};

// Vectors, as [strip][row].
struct Matrix {
  float* data;
  Index strip;  // floats to the next strip
};

// result[strip][row] = the sum over the terms of
//   scalars[rows[row] + terms[term]] * vectors[strip][term]
struct Product {
  const float* scalars;
  Offsets rows;
  Offsets terms;
  Matrix vectors;
  Matrix result;
  Index strips;
  // With one strip, only these lanes of the result may be wanted. The others keep their values.
  Index first_lane;
  Index end_lane;
  bool add = false;                    // to what the result holds
  Index terms_per_sum = kTermsPerSum;  // in registers; the result then takes that part
  // Unless it is 0, the floats to the next product's scalars, and all are fetched ahead of their
  // use.
  Index next_scalars = 0;
  Index next_vectors = 0;  // the same for its vectors, which are always fetched
  // Unless it is null, the offset of each row of the result, whose strips are then adjacent.
  const Offset* places = nullptr;
  // With `places`, this may be added last. Each strip's lies among its constants of the output.
  const float* bias = nullptr;
  // Unless it is null, the offset of each term's vectors. The rows must then be the lanes of whole
  // 16-lane vectors, and the strips whole and at most four.
  const Offset* vector_places = nullptr;
};

// The lines that a transform reads or writes. Vector k of line (s, i) lies at
// data + starts[s] + i * item + k * element.
struct Lines {
  float* data;
  const Offset* starts;
  Index item;
  Index element;
};
using Transform = void (*)(const Lines& from, const Lines& to, Index starts, Index items);

// target = At [(G filter) . (Bt source)], and the filter's gradient is Gt [(A target) . (Bt
// source)].
struct Transforms {
  Transform source_to_points;  // Bt
  Transform filter_to_points;  // G
  Transform target_to_points;  // A
  Transform points_to_target;  // At
  Transform points_to_filter;  // Gt
};

// Of some values that are not negative.
struct Magnitudes {
  float largest;
  float least;  // of those that are not zero
  Index nonzero;
};

// Of the magnitudes of any values. NaN shows in the sum.
struct Spread {
  float least;
  float largest;
  float sum;
};

// Some filters of a weight's gradient, at their points and as taps. Filter i's vector for a point
// or a tap lies i vectors after that one's offset.
struct Filters {
  float* points;
  Offsets point_offsets;
  const float* gains;  // for each point, the most that it is multiplied by on its way to a tap
  const float* taps;
  Offsets tap_offsets;
  Index count;
};

constexpr Index kMaxFilters = 8;  // which pass through the first-level cache together

// A filter's scale is the largest of its points times their gains, and a transform rounds its taps
// by up to 1e-6 of that. A tap below this part of the scale may be nothing but rounding.
constexpr float kLeastTap = 0x1p-17F;
// In a filter that has such a tap, all those below this part are in doubt.
constexpr float kSmallTap = 0x1p-14F;
// A tap whose own products come to this part of the scale is small because they cancel.
constexpr float kHarmless = 0x1p-8F;

struct Scales {
  float largest;
  Index in_doubt;  // vectors of filters
};

using Lanes = std::uint32_t;  // a bit for each

// What is kept of a tap while it is summed directly.
enum DoubtVector : std::uint8_t {
  kOpenScale,  // its filter's scale, or zero once it is not in doubt
  kSum,
  kSquares,  // of the products, in units of the scale
  kDoubtVectors
};

// The products of one tap: scalars[sources[i]] * the vector at vectors + targets[i].
struct Pairs {
  const float* scalars;
  Offsets sources;
  const float* vectors;
  const Offset* targets;
};

// Arrays of floats that are evenly spaced.
struct Addends {
  const float* first;
  Index step;
  Index count;
};
constexpr Index kMaxTotals = 256;

struct Kernels {
  void (*multiply)(const Product&, Lookahead&);
  // About how many multiplications of vectors lie between two fetches, in a product of that size.
  Index (*work_per_fetch)(Index strips, Index terms);
  const Transforms* transforms;  // for each of kAlgorithms
  Transform accumulate;          // adds lines of one vector to others
  // Adds them to up to kMaxTotals values, in their order and in float64.
  void (*add_all)(const Addends&, float* values, Index count);
  // These two add a sum over each vector's lanes to one float of `sums`: of the magnitudes, or of
  // the distances from the vector `step` further on. They round `count` up to the vector's width.
  void (*add_magnitudes)(const float* vectors, Index count, float* sums);
  void (*add_distances)(const float* vectors, Index count, Index step, float* sums);
  // It first replaces NaN, and all above `limit`, with infinity. It writes whole vectors.
  Magnitudes (*survey)(float* values, Index count, float limit);
  // Whether a value that is not zero equals the one `step` further on.
  bool (*has_repeats)(const float* values, Index count, Index step);
  Spread (*spread)(const float* values, Index count);
  // Overwrites each filter's first point: with its scale if a tap is too small, and otherwise with
  // zero.
  Scales (*find_doubts)(const Filters&);
  // Of one vector of taps, given their filters' scales.
  Lanes (*small_lanes)(const float* taps, const float* scales);
  // Adds the products to a doubt's vectors, and closes the lanes that have become harmless. Returns
  // whether any is still open.
  bool (*correlate)(const Pairs&, float* doubt);
  // Sets `bit` in the 32-bit word of each value that is not zero.
  void (*mark_nonzero)(const float* values, Index count, std::uint32_t bit, float* words);
  // The lanes in which some pair of such words has a bit in common.
  Lanes (*overlap)(const Pairs&);
  // to[i] = vectors[choices[i]], where that choice is not negative.
  void (*select)(const float* vectors, Offsets choices, float* to);
};

struct Choice {};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::dense
