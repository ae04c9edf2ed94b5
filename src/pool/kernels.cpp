// The build compiles this file once per instruction set, and names each copy's entry point
// MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "fused/strips.h"

namespace mkldnn_bn::pool {
namespace {

using namespace fused;

// Calls `visit(output, its columns)` for each window of the row. Unless `Size` is 0, it is the
// windows' width, which is then a constant for those that lie inside the row.
template <Index Size, class Visit>
MKLDNN_BN_INLINE void visit_windows(const Crossing& c, Lookahead& ahead, Visit visit) {
  for (Index output = 0; output < c.columns.outputs; ++output) {
    if (output % 8 == 0) fetch(ahead);
    const Index first = output * c.columns.stride - c.columns.padding;
    if (Size > 0 && first >= 0 && first + Size <= c.columns.inputs) {
      visit(output, Extent{first, first + Size, Size});
    } else {
      visit(output, extent(c.columns, output));
    }
  }
}

template <class Visit>
MKLDNN_BN_INLINE void for_each_window(const Crossing& c, Lookahead& ahead, Visit visit) {
  if (c.columns.size == 2) return visit_windows<2>(c, ahead, visit);
  if (c.columns.size == 3) return visit_windows<3>(c, ahead, visit);
  visit_windows<0>(c, ahead, visit);
}

// The number of the row's first place in a window.
MKLDNN_BN_INLINE V first_place(const Crossing& c) {
  return splat<V>(static_cast<double>(c.row * c.columns.size));
}

// Each value's share in an average. Only windows at an edge need a division of their own.
struct Share {
  Index rows;
  Index whole;
  V usual = of_count(whole);

  [[nodiscard]] V of_count(Index columns) const {
    return splat<V>(1.F / static_cast<float>(rows * columns));
  }
  V operator()(Extent columns) const {
    return columns.count == whole ? usual : of_count(columns.count);
  }
};

// As in torch, the first of equal values wins, and the last NaN.
void reduce_maximum(const Crossing& shared, Lookahead& ahead) {
  const Crossing c = shared;
  const bool starts = c.row == 0;
  const V first = first_place(c);
  for_each_window(c, ahead, [&](Index output, Extent columns) MKLDNN_BN_INLINED {
    V best = starts ? splat<V>(-__builtin_inf()) : at(c.outputs, output);
    V winner = starts || !c.notes ? V{} : at(c.notes, output);
    V place = first;
#pragma GCC unroll 3
    for (Index x = columns.first; x < columns.end; ++x, place += 1) {
      const V value = at(c.inputs, x);
      const auto wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
      best = wins ? value : best;
      if (c.notes) winner = wins ? place : winner;
    }
    store(c.outputs + output * kLanes, best);
    if (c.notes) store(c.notes + output * kLanes, winner);
  });
}

void spread_maximum(const Crossing& shared, Lookahead& ahead) {
  const Crossing c = shared;
  const V first = first_place(c);
  for_each_window(c, ahead, [&](Index output, Extent columns) MKLDNN_BN_INLINED {
    const V gradient = at(c.outputs, output), winner = at(c.notes, output);
    V place = first;
#pragma GCC unroll 3
    for (Index x = columns.first; x < columns.end; ++x, place += 1) {
      store(c.inputs + x * kLanes, at(c.inputs, x) + (winner == place ? gradient : V{}));
    }
  });
}

// Kahan's sum, which keeps what rounding takes from it in `lost`.
MKLDNN_BN_INLINE void add_compensated(V& sum, V& lost, V term) {
  const V whole = term + lost, next = sum + whole;
  const V rest = whole - (next - sum);
  lost = rest * 0 == 0 ? rest : V{};  // an infinity must not turn into NaN
  sum = next;
}

void reduce_average(const Crossing& shared, Lookahead& ahead) {
  const Crossing c = shared;
  const Share share{c.divisor, c.columns.size};
  const bool is_long = c.rows * c.columns.size > 2 * kMaxFloatTerms;
  for_each_window(c, ahead, [&](Index output, Extent columns) MKLDNN_BN_INLINED {
    V sum = c.row > 0 ? at(c.outputs, output) : V{};
    V lost = c.row > 0 && is_long ? at(c.notes, output) : V{};
    for (Index first = columns.first; first < columns.end; first += kMaxFloatTerms) {
      V part{};
      for (Index x = first; x < lesser(first + kMaxFloatTerms, columns.end); ++x) {
        part += at(c.inputs, x);
      }
      if (is_long) add_compensated(sum, lost, part);
      if (!is_long) sum += part;
    }
    if (is_long) store(c.notes + output * kLanes, lost);
    store(c.outputs + output * kLanes, c.row + 1 < c.rows ? sum : sum * share(columns));
  });
}

void spread_average(const Crossing& shared, Lookahead& ahead) {
  const Crossing c = shared;
  const Share share{c.divisor, c.columns.size};
  for_each_window(c, ahead, [&](Index output, Extent columns) MKLDNN_BN_INLINED {
    const V gradient = at(c.outputs, output) * share(columns);
#pragma GCC unroll 3
    for (Index x = columns.first; x < columns.end; ++x) {
      store(c.inputs + x * kLanes, at(c.inputs, x) + gradient);
    }
  });
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  if (choice.maximum) return {reduce_maximum, spread_maximum};
  return {reduce_average, spread_average};
}

}  // namespace mkldnn_bn::pool
