// The terms of all three axes, multiplied out.
#pragma once

#include "axis.h"
#include "kernels.h"

namespace mkldnn_bn::dense {

// One term of each axis. At each point, a link is a matrix product over the channels.
struct Link {
  Index phase;
  std::vector<Index> points;   // those that it reaches
  Index slot;                  // where it reads, from a tile's own slot on
  std::array<Index, 3> slots;  // the same along each axis
  std::vector<Index> taps;     // [row][column] of the algorithms' filter; some may be kAbsent
};

// Links that follow one another, and that all reach one point of one phase. There may be none.
struct Run {
  Index point;
  Index phase;
  Range links;
  bool is_first;  // of that point and phase
};

struct Links {
  // `pitches` are the slots from one plane, row or column to the next.
  Links(const Axes& axes, std::array<Index, 3> pitches);

  [[nodiscard]] Index count() const { return static_cast<Index>(all.size()); }
  [[nodiscard]] Range all_runs() const { return {0, static_cast<Index>(runs.size())}; }
  // The runs of one point and phase, of which `first` is the first. There are none after the last.
  [[nodiscard]] Range runs_from(Index first) const;
  [[nodiscard]] Index count_in(Range some_runs) const;
  // Writes the offset of each [link][channel], for a source that lies as [strip][slot]. Channels
  // count from its first strip.
  void fill_offsets(Offset* to, Range channels, Index lanes, Index strip) const;

  std::size_t row_algorithm;
  std::size_t column_algorithm;
  Index points;
  std::vector<Link> all;  // in the order of their phases
  std::vector<Run> runs;
  std::vector<float> gains;          // for each point, the largest factor that a tap has in it
  std::vector<Index> slots_of_taps;  // of the link that has each tap of the weight
  Index products = 0;                // the links of all runs
};

}  // namespace mkldnn_bn::dense
