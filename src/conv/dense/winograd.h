// The transforms of F(4 x 4, 3 x 3): y = At [(G w Gt) . (Bt x B)] A.
//
// They interpolate at 0, +-a, +-b and infinity. These a and b have a quarter of the rounding error
// of the usual 1 and 2, and their powers are exact in float32.
#pragma once

#include "fused/strips.h"

namespace mkldnn_bn::dense {
namespace {

using namespace fused;

constexpr double kA = 0.625, kA2 = kA * kA, kA3 = kA2 * kA;
constexpr double kB = 1.5, kB2 = kB * kB, kB3 = kB2 * kB;
// The scales of G's rows.
constexpr double kAtZero = 1 / (kA2 * kB2);
constexpr double kAtA = 1 / (2 * kA2 * (kA2 - kB2));
constexpr double kAtB = 1 / (2 * kB2 * (kB2 - kA2));

MKLDNN_BN_INLINE V times(double factor, V x) { return splat<V>(factor) * x; }
MKLDNN_BN_INLINE V times(double factor, V x, V plus) {
  return multiply_add(splat<V>(factor), x, plus);
}

struct Bt {
  static constexpr Index kFrom = 6, kTo = 6;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) {
    const V even_a = times(-kB2, x[2], x[4]), odd_a = times(-kB2, x[1], x[3]);
    const V even_b = times(-kA2, x[2], x[4]), odd_b = times(-kA2, x[1], x[3]);
    y[0] = times(kA2 * kB2, x[0], times(-kA2 - kB2, x[2], x[4]));
    y[1] = times(kA, odd_a, even_a);
    y[2] = times(-kA, odd_a, even_a);
    y[3] = times(kB, odd_b, even_b);
    y[4] = times(-kB, odd_b, even_b);
    y[5] = times(kA2 * kB2, x[1], times(-kA2 - kB2, x[3], x[5]));
  }
};

struct At {
  static constexpr Index kFrom = 6, kTo = 4;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) {
    const V even_a = x[1] + x[2], odd_a = x[1] - x[2];
    const V even_b = x[3] + x[4], odd_b = x[3] - x[4];
    y[0] = x[0] + even_a + even_b;
    y[1] = times(kA, odd_a, times(kB, odd_b));
    y[2] = times(kA2, even_a, times(kB2, even_b));
    y[3] = times(kA3, odd_a, times(kB3, odd_b, x[5]));
  }
};

struct A {
  static constexpr Index kFrom = 4, kTo = 6;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) {
    const V even_a = times(kA2, x[2], x[0]), odd_a = times(kA2, x[3], x[1]);
    const V even_b = times(kB2, x[2], x[0]), odd_b = times(kB2, x[3], x[1]);
    y[0] = x[0];
    y[1] = times(kA, odd_a, even_a);
    y[2] = times(-kA, odd_a, even_a);
    y[3] = times(kB, odd_b, even_b);
    y[4] = times(-kB, odd_b, even_b);
    y[5] = x[3];
  }
};

struct G {
  static constexpr Index kFrom = 3, kTo = 6;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) {
    const V even_a = times(kAtA * kA2, x[2], times(kAtA, x[0]));
    const V even_b = times(kAtB * kB2, x[2], times(kAtB, x[0]));
    y[0] = times(kAtZero, x[0]);
    y[1] = times(kAtA * kA, x[1], even_a);
    y[2] = times(-kAtA * kA, x[1], even_a);
    y[3] = times(kAtB * kB, x[1], even_b);
    y[4] = times(-kAtB * kB, x[1], even_b);
    y[5] = x[2];
  }
};

struct Gt {
  static constexpr Index kFrom = 6, kTo = 3;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) {
    const V even_a = x[1] + x[2], even_b = x[3] + x[4];
    y[0] = times(kAtZero, x[0], times(kAtA, even_a, times(kAtB, even_b)));
    y[1] = times(kAtA * kA, x[1] - x[2], times(kAtB * kB, x[3] - x[4]));
    y[2] = times(kAtA * kA2, even_a, times(kAtB * kB2, even_b, x[5]));
  }
};

// A pointwise convolution's G.
struct Unchanged {
  static constexpr Index kFrom = 1, kTo = 1;
  MKLDNN_BN_INLINE static void apply(const V* x, V* y) { y[0] = x[0]; }
};

// M x transpose(M), from `get(row, column)` to `set(row, column, value)`.
template <class M, class Get, class Set>
MKLDNN_BN_INLINE void on_both_axes(Get get, Set set) {
  V half[M::kTo][M::kFrom], from[M::kFrom], to[M::kTo];
#pragma GCC unroll 6
  for (Index column = 0; column < M::kFrom; ++column) {
#pragma GCC unroll 6
    for (Index row = 0; row < M::kFrom; ++row) from[row] = in_register(get(row, column));
    M::apply(from, to);
#pragma GCC unroll 6
    for (Index row = 0; row < M::kTo; ++row) half[row][column] = to[row];
  }
#pragma GCC unroll 6
  for (Index row = 0; row < M::kTo; ++row) {
    M::apply(half[row], to);
#pragma GCC unroll 6
    for (Index column = 0; column < M::kTo; ++column) set(row, column, to[column]);
  }
}

}  // namespace
}  // namespace mkldnn_bn::dense
