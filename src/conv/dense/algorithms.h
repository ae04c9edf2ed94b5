// The algorithms that one axis of a dense convolution can take.
#pragma once

#include <array>

#include "norm/problem.h"

namespace mkldnn_bn::dense {

// Winograd's F(tile, taps) makes `tile` outputs of a filter with `taps` taps from one product at
// each of its points. F(1, 1) is the direct convolution.
struct Algorithm {
  Index tile;
  Index taps;
};

static constexpr Index points(Algorithm algorithm) { return algorithm.tile + algorithm.taps - 1; }

// Whether each output reads nothing outside its own window. In a tile of two, only the point zero
// reads the first position and only infinity the last, and each of those serves one output.
static constexpr bool is_local(Algorithm algorithm) { return algorithm.tile <= 2; }

// Each costs five small kernels for each instruction set.
constexpr std::array<Algorithm, 17> kAlgorithms{{{1, 1},
                                                 {2, 2},
                                                 {3, 2},
                                                 {4, 2},
                                                 {5, 2},
                                                 {2, 3},
                                                 {3, 3},
                                                 {4, 3},
                                                 {6, 3},
                                                 {2, 4},
                                                 {3, 4},
                                                 {4, 4},
                                                 {5, 4},
                                                 {2, 5},
                                                 {4, 5},
                                                 {5, 5},
                                                 {2, 6}}};
constexpr std::size_t kDirect = 0;
constexpr Index kMaxPoints = 9;
// Rounding grows with the points, and that of two axes multiplies.
constexpr Index kMaxPointsOnTwoAxes = 6;

// For each number of points, all but the last, which is infinity. A point stands beside its
// negative. They have few bits, and lie near those that magnify rounding least.
constexpr double kFinitePoints[kMaxPoints + 1][kMaxPoints - 1] = {
    {},
    {},
    {},
    {0, 1},
    {0, 1, -1},
    {0, 0.75, -0.75, 1.75},
    {0, 0.6875, -0.6875, 1.4375, -1.4375},
    {0, 0.5625, -0.5625, 1.0625, -1.0625, 2.5},
    {0, 0.5, -0.5, 1, -1, 2, -2},
    {0.25, -0.25, 0.6875, -0.6875, 1.125, -1.125, 2, -2}};

// The factor of one tap in a filter's value at one of `count` points, which is not infinity.
static constexpr double tap_factor(Index count, Index point, Index tap) {
  const double* at = kFinitePoints[count];
  double factor = 1;
  for (Index k = 0; k < tap; ++k) factor *= at[point];
  for (Index other = 0; other + 1 < count; ++other) {
    if (other != point) factor /= at[point] - at[other];
  }
  return factor;
}

}  // namespace mkldnn_bn::dense
