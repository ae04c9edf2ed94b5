// One direction of a dense convolution, and how it is cut into work.
//
// A pass convolves a source into a target: the input into the output, or the output's gradient
// into the input's. The target is cut into patches of tiles. Sums over positions are kept for each
// group of patches, and the weight's gradient for each chunk of groups. All three follow from the
// shape alone, so the results have the same bits on any number of threads.
#pragma once

#include <algorithm>

#include "base/threading.h"
#include "fused/stage.h"
#include "kernels.h"
#include "stage.h"

namespace mkldnn_bn::dense {

struct Volume {
  Index channels;
  Index planes;
  Index height;
  Index width;
};

// Some tiles of one plane of the target.
struct Patch {
  Index image;
  Index plane;
  Index row;  // this and the next three count positions
  Index column;
  Index height;
  Index width;
  Grid grid;
  Index group;
};

class Pass {
 public:
  // In backward, the filter has the padding of the flipped one.
  Pass(const fused::Image& image, Volume source, Volume target, const Filter& filter, bool backward,
       bool per_sample);

  [[nodiscard]] Patch patch(Index index) const;
  [[nodiscard]] Index first_patch(Index group) const { return patches * group / groups; }
  [[nodiscard]] Index first_group(Index chunk) const { return groups * chunk / chunks; }

  Volume source;
  Volume target;
  Filter filter;
  bool backward;
  Tiling tiling;
  Index lanes;
  Index source_strips;
  Index target_strips;
  Index strips_per_line;  // of the cache, which one thread writes
  Index target_lines;
  Index weights;
  Index tiles;
  Grid largest{};  // of a patch
  Index patches;
  Index patches_per_block;  // which go through the products together
  Index groups;
  Index chunks;

 private:
  Index grain_;  // a patch starts at a multiple of this many tiles
  Grid grains_{};
  Grid cuts_{};
};

// Some strips of the target, for some units: groups, or chunks in a sweep that makes the weight's
// gradient.
struct Task {
  Range strips;
  Range units;
  Range sources;  // strips of the source
  Range slice;    // the strips that this and the worker's next tasks need weights for
};

// One walk over a pass's tiles, cut for a number of threads. A thread transforms the weights of
// one slice of the target's strips at a time, and uses them for many tiles.
struct Sweep {
  Sweep(const Pass& pass, int threads, bool multiplies, bool correlates, Index parts = 1);

  template <class Visit>
  void for_each_task(Worker worker, Visit visit) const {
    const Index lines = ceil_div(strips, strips_per_line), most = ceil_div(slice, strips_per_line);
    const auto strips_in = [&](Range some) {
      return Range{some.begin * strips_per_line, std::min(some.end * strips_per_line, strips)};
    };
    const Range items = worker.share(lines * units * parts);
    for (Index item = items.begin; item < items.end;) {
      const Index first = item / (units * parts * most) * most;
      const Index width = std::min(most, lines - first);
      const Index place = item - first * units * parts;
      const Index part = place / (units * width), unit = place / width % units;
      const Index line = place % width, left = items.end - item;
      const Index whole = line == 0 ? std::min(left / width, units - unit) : 0;
      const Range own{first + line, first + std::min(width, line + left)};
      const Range sources =
          Worker{static_cast<int>(part), static_cast<int>(parts)}.share(source_strips);
      const Index count = std::max(whole, Index{1});
      visit(Task{strips_in(own), {unit, unit + count}, sources, strips_in({first, first + width})});
      item += count * (own.end - own.begin);
    }
  }

  bool multiplies;  // it writes the target
  bool correlates;  // it makes the weight's gradient
  Index parts;      // of the source's strips, which only a sweep that does not multiply can cut
  Index units;
  Index strips;
  Index strips_per_line;
  Index source_strips;
  Index slice;
};

// The sweeps that make what is asked for: one, unless its work cannot be shared out evenly.
std::vector<Sweep> plan_sweeps(const Pass& pass, int threads, bool multiplies, bool correlates);

// The target's channels whose products are made together.
constexpr Index kPanelChannels = 64;

}  // namespace mkldnn_bn::dense
