// How a pass is shared among the threads. Unlike the pass's own cuts, this changes no result.
#pragma once

#include "pass.h"

namespace mkldnn_bn::dense {

// What a sweep makes.
struct Results {
  bool target;
  bool gradient;  // the weight's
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
  Sweep(const Pass& pass, const Grouping& grouping, int threads, Results makes, Index parts = 1);

  template <class Visit>
  void for_each_task(Worker worker, Visit visit) const {
    const Index lines = pass->target_lines, most = ceil_div(slice, pass->strips_per_line);
    const Range items = worker.share(lines * units * parts);
    for (Index item = items.begin; item < items.end;) {
      const Index first = item / (units * parts * most) * most;
      const Index width = std::min(most, lines - first);
      const Index place = item - first * units * parts;
      const Index part = place / (units * width), unit = place / width % units;
      const Index line = place % width, left = items.end - item;
      const Index whole = line == 0 ? std::min(left / width, units - unit) : 0;
      const Range own{first + line, first + std::min(width, line + left)};
      const Index count = std::max(whole, Index{1});
      const Range strips = strips_in(own);
      visit(Task{strips,
                 {unit, unit + count},
                 sources_of(strips, part),
                 strips_in({first, first + width})});
      item += count * own.size();
    }
  }

  const Pass* pass;
  Results makes;
  Index parts;  // of the source's strips, which only a sweep that makes no target can cut
  Index units;
  Index slice;

 private:
  [[nodiscard]] Range strips_in(Range lines) const;
  [[nodiscard]] Range sources_of(Range strips, Index part) const;
};

// The sweeps that make what is asked for: one, unless its work cannot be shared out evenly.
std::vector<Sweep> plan_sweeps(const Pass& pass, const Grouping& grouping, int threads,
                               Results makes);

// The groups that have channels in some strips of the target.
Range groups_in(const Pass& pass, Range strips);

}  // namespace mkldnn_bn::dense
