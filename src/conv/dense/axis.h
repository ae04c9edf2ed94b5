// One axis of a dense convolution, restated as short filters that move one step at a time.
//
// A stride s makes s views of the source, each with every s-th position and every s-th tap. A
// transposed convolution likewise makes s phases of the target. A dilation d makes d lattices,
// which are convolved apart with the same filter. A filter that is longer than the algorithm's is
// cut into pieces. What is left is a sum of terms, each of which the algorithm can do.
#pragma once

#include <algorithm>
#include <vector>

#include "algorithms.h"
#include "base/threading.h"

namespace mkldnn_bn::dense {

// How the filter moves. Tap k joins position i on one side to i * stride + k * dilation - padding
// on the other.
struct Slide {
  Index source;  // its length
  Index target;
  Index size;
  Index stride;
  Index dilation;
  Index padding;
  bool scatters;  // the source is the side of i, as in a transposed convolution
  // If the axis may be causal, 1 or -1: the direction in which an output must not read past its
  // window, even for a rounding.
  int future = 0;
};

constexpr Index kAbsent = -1;

// One piece of the filter, on one view, for one phase.
struct Term {
  Index phase;
  Index view;
  Index piece;              // counts from the filter's first
  std::vector<Index> taps;  // as many as the algorithm has, of which some may be kAbsent

  // False where its transform is zero whatever the filter.
  [[nodiscard]] bool reaches(Index point, Index points) const {
    if (point + 1 == points) return taps.back() != kAbsent;
    return kFinitePoints[points][point] != 0 || taps.front() != kAbsent;
  }
};

// A patch's part of an axis.
struct Span {
  Index first;  // this and the next count tiles
  Index tiles;
  Index lattice;  // the first
};

// Some positions of a tensor, which lie side by side in a ring: `steps` times, `inner` of every
// `period`. Those outside [0, limit) are zeros.
struct Line {
  Index first;
  Index period;
  Index inner;
  Index steps;
  Index limit;

  [[nodiscard]] Index length() const { return steps * inner; }
  // Of positions that follow one another in the tensor.
  [[nodiscard]] Index runs() const { return inner == period ? 1 : steps; }
  // In the tensor, or kAbsent.
  [[nodiscard]] Index position(Index place) const {
    const Index found = first + (inner == period ? place : place / inner * period + place % inner);
    return found >= 0 && found < limit ? found : kAbsent;
  }
  // Calls `visit(place in the ring, position in the tensor, count)`.
  template <class Visit>
  void for_each_run(Visit visit) const {
    const Index size = inner == period ? length() : inner;
    for (Index run = 0; run < runs(); ++run) {
      const Index start = first + run * period;
      const Index begin = std::max(start, Index{0}), end = std::min(start + size, limit);
      if (begin < end) visit(run * size + begin - start, begin, end - begin);
    }
  }
  [[nodiscard]] Index inside() const {
    Index total = 0;
    for_each_run([&](Index, Index, Index count) { total += count; });
    return total;
  }
};

// The ways to restate an axis.
struct Method {
  std::size_t algorithm = kDirect;
  bool lattices = true;  // without them, a dilated filter is a long one with absent taps
  bool shifted = false;  // the phases start with the padding, and not with the target
};

class Axis {
 public:
  // With `whole_runs`, reading a few positions too many is better than reading short runs.
  Axis(const Slide& slide, Method method, bool whole_runs);

  // The same axis and rings, with a term for each tap.
  [[nodiscard]] Axis direct() const;

  [[nodiscard]] Algorithm algorithm() const { return kAlgorithms[method.algorithm]; }
  [[nodiscard]] bool is_direct() const { return method.algorithm == kDirect; }
  // Whether the algorithm suits the filter. Pieces must be a whole number of tiles long to share
  // the source's transform.
  [[nodiscard]] bool fits() const;
  // The places of the ring that one phase's taps lie on, or with kAbsent those of all phases. They
  // count from a step's own, along one lattice.
  [[nodiscard]] Range window(Index phase) const { return places(phase, false); }
  // The same with the absent taps, whose places an algorithm reads too.
  [[nodiscard]] Range support(Index phase) const { return places(phase, true); }
  // False if the axis may be causal, and some output reads the future.
  [[nodiscard]] bool keeps_order() const;
  [[nodiscard]] Index tiles() const { return ceil_div(steps, algorithm().tile); }
  // A slot holds one tile of one view or lattice of the source.
  [[nodiscard]] Index slots(Index tiles) const {
    return (tiles + tiles_before(pieces - 1)) * views * together;
  }
  [[nodiscard]] Index slot(const Term& term) const {
    return tiles_before(term.piece) * views * together + term.view;
  }
  [[nodiscard]] Line source_line(const Span& span) const;
  [[nodiscard]] Line target_line(const Span& span) const;
  // Whether the patches' rings hold every position of the source.
  [[nodiscard]] bool reads_all() const;
  // Of a direct axis with stride 1: a span's first and last tile that is inside the target, and
  // whose term in `slot` is inside the source. It is empty if there is none.
  [[nodiscard]] Range seeing(const Span& span, Index slot) const;
  // Whether it is dilated so widely that many of its products would be on padding.
  [[nodiscard]] bool skips_padding() const;
  // The pairs of an output and a tap that does not lie in the padding.
  [[nodiscard]] Index visible_pairs() const;
  // Whether some output has taps, and they all lie in the padding.
  [[nodiscard]] bool has_empty_windows() const;

  Slide slide;
  Method method;
  Index views = 1;  // those that a ring holds
  Index phases = 1;
  Index lattices = 1;  // those that the target has
  Index together = 1;  // lattices in a patch; the pass sets it to a divisor of `lattices`
  Index steps;         // of the filter, along one lattice
  Index reach;         // the steps that the taps span
  Index pieces;
  bool has_holes;           // between its taps
  std::vector<Term> terms;  // in the order of their phases

 private:
  struct Tap {
    Index index;
    Index phase;
    Index step;
    Index view;
  };

  void make_terms();
  [[nodiscard]] Range places(Index phase, bool with_absent) const;
  // A piece reads the source's tile that lies this many after the target's.
  [[nodiscard]] Index tiles_before(Index piece) const {
    return piece * algorithm().taps / algorithm().tile;
  }

  std::vector<Tap> taps_;
  bool fills_a_piece_;
  Index source_period_;
  Index target_period_;
  Index source_first_;
  Index target_first_ = 0;
};

using Axes = std::array<Axis, 3>;  // planes, rows and columns

inline std::array<Index, 3> phase_along_axes(const Axes& axes, Index phase) {
  return {phase / axes[2].phases / axes[1].phases, phase / axes[2].phases % axes[1].phases,
          phase % axes[2].phases};
}

// Whether each link leaves out the tiles for which it sees only padding.
bool skips_padding(const Axes& axes);

}  // namespace mkldnn_bn::dense
