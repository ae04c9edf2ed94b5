// The transforms of Winograd's algorithms. The compiler works out each matrix from the points.
#pragma once

#include "fused/strips.h"
#include "kernels.h"

namespace mkldnn_bn::dense {
namespace {

using namespace fused;

// A matrix with a row for each point.
struct Coefficients {
  Index rows = 0;
  Index columns = 0;
  double at[kMaxPoints][kMaxPoints]{};
  // Set where a row holds every other column, and the next the rest, of two true rows that are
  // their sum and their difference. That halves the multiplications.
  bool paired[kMaxPoints]{};
};

constexpr bool is_near(double a, double b) { return (a - b) * (a - b) <= 1e-28 * a * a; }

// Pairs each row with the next, if that negates its columns of one parity and keeps the others.
constexpr Coefficients with_pairs(Coefficients m, Index parity) {
  for (Index row = 0; row + 1 < m.rows; ++row) {
    bool mirrored = !m.paired[row] && !m.paired[row + 1] && (row == 0 || !m.paired[row - 1]);
    for (Index k = 0; k < m.columns; ++k) {
      mirrored =
          mirrored && is_near(m.at[row + 1][k], k % 2 == parity ? -m.at[row][k] : m.at[row][k]);
    }
    if (!mirrored) continue;
    for (Index k = 0; k < m.columns; ++k) {
      m.at[row + 1][k] = k % 2 == parity ? m.at[row][k] : 0;
      if (k % 2 == parity) m.at[row][k] = 0;
    }
    m.paired[row] = true;
  }
  return m;
}

constexpr Coefficients with_pairs(const Coefficients& m) { return with_pairs(with_pairs(m, 1), 0); }

// Evaluates a polynomial at each point. If `scaled`, it also divides by the point's distances
// from the others.
constexpr Coefficients evaluation(Index count, Index columns, bool scaled) {
  Coefficients m{count, columns};
  for (Index row = 0; row + 1 < count; ++row) {
    double power = 1;
    for (Index k = 0; k < columns; ++k, power *= kFinitePoints[count][row]) {
      m.at[row][k] = scaled ? tap_factor(count, row, k) : power;
    }
  }
  m.at[count - 1][columns - 1] = 1;
  return with_pairs(m);
}

// Each row is the polynomial whose roots are the other finite points.
constexpr Coefficients interpolation(Index count) {
  Coefficients m{count, count};
  for (Index row = 0; row < count; ++row) {
    m.at[row][0] = 1;
    for (Index other = 0; other + 1 < count; ++other) {
      for (Index k = count - 1; other != row && k >= 0; --k) {
        m.at[row][k] = (k > 0 ? m.at[row][k - 1] : 0) - kFinitePoints[count][other] * m.at[row][k];
      }
    }
  }
  return with_pairs(m);
}

template <Index Points, Index Columns, bool Scaled>
constexpr Coefficients kEvaluation = evaluation(Points, Columns, Scaled);
template <Index Points>
constexpr Coefficients kInterpolation = interpolation(Points);

// The sum of coefficient(k) * x[k]. Once the loops are unrolled, the tests are on constants. A
// value whose coefficient is zero is not read, and so may be anything.
template <Index Count, class Coefficient>
MKLDNN_BN_INLINE V combine(const V* x, Coefficient coefficient) {
  V sum{};
  bool started = false;
#pragma GCC unroll 9
  for (Index k = 0; k < Count; ++k) {
    if (coefficient(k) != 1) continue;
    sum = started ? sum + x[k] : x[k];
    started = true;
  }
#pragma GCC unroll 9
  for (Index k = 0; k < Count; ++k) {
    if (coefficient(k) == 0 || coefficient(k) == 1) continue;
    const V factor = splat<V>(coefficient(k));
    sum = started ? multiply_add(factor, x[k], sum) : factor * x[k];
    started = true;
  }
  return sum;
}

// NOLINTBEGIN(readability-redundant-parentheses): clang sees some around each use of M
template <const Coefficients& M>
MKLDNN_BN_INLINE void combine_pairs(V* values) {
#pragma GCC unroll 9
  for (Index row = 0; row + 1 < M.rows; ++row) {
    if (!M.paired[row]) continue;
    const V first = values[row], second = values[row + 1];
    values[row] = first + second;
    values[row + 1] = first - second;
  }
}

// Multiplies each line by M, or by its transpose.
template <const Coefficients& M, bool Transposed>
__attribute__((flatten)) void transform(const Lines& source, const Lines& target, Index starts,
                                        Index items) {
  constexpr Index reads = Transposed ? M.rows : M.columns, writes = Transposed ? M.columns : M.rows;
  const Lines from = source, to = target;  // copies, which no store can change
  for (Index start = 0; start < starts; ++start) {
    const float* read = from.data + from.starts[start];
    float* written = to.data + to.starts[start];
    for (Index item = 0; item < items; ++item, read += from.item, written += to.item) {
      V x[reads], y[writes];
#pragma GCC unroll 9
      for (Index k = 0; k < reads; ++k) x[k] = in_register(load<V>(read + k * from.element));
      if constexpr (Transposed) combine_pairs<M>(x);
#pragma GCC unroll 9
      for (Index i = 0; i < writes; ++i) {
        y[i] = combine<reads>(x, [i](Index k) { return Transposed ? M.at[k][i] : M.at[i][k]; });
      }
      if constexpr (!Transposed) combine_pairs<M>(y);
#pragma GCC unroll 9
      for (Index i = 0; i < writes; ++i) store(written + i * to.element, y[i]);
    }
  }
}
// NOLINTEND(readability-redundant-parentheses)

template <Index Tile, Index Taps>
constexpr Transforms transforms_of() {
  constexpr Index count = points({Tile, Taps});
  return {transform<kInterpolation<count>, false>, transform<kEvaluation<count, Taps, true>, false>,
          transform<kEvaluation<count, Tile, false>, false>,
          transform<kEvaluation<count, Tile, false>, true>,
          transform<kEvaluation<count, Taps, true>, true>};
}

}  // namespace
}  // namespace mkldnn_bn::dense
