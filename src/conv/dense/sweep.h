// One walk of a team over a pass's tiles. Unlike the pass's own cuts, how it is shared among the
// threads changes no result.
#pragma once

#include "pass.h"
#include "scratch.h"

namespace mkldnn_bn::dense {

// What a sweep makes.
struct Results {
  bool target;
  bool gradient;             // the weight's
  bool source_sums = false;  // the bias's gradient, where the source is the output's gradient
};

// Who takes the weights to their points.
enum class Weighing : std::uint8_t {
  own,        // each thread, for the slice that it works on
  shared,     // the team, once, before the products
  transient,  // each thread, for one sum's terms just before it needs them, so they stay in cache
};

// Some strips of the target, for some units: groups, or chunks in a sweep that makes the weight's
// gradient.
struct Task {
  Range strips;
  Range units;
  Range sources;  // strips of the source
  Range slice;    // the strips that this and the worker's next tasks are among
};

// The products at one point of one phase, for some strips of the target and some of a round's
// tiles.
struct PointTask {
  Range runs;
  Range strips;
  Range tiles;
};

// Cuts some items into a run for each thread.
struct Shares {
  [[nodiscard]] Range of(Worker worker, Index items) const;

  // Where each run starts, as a fraction of the items, and then 1. If it is empty, or for a team of
  // another size, the runs are equal.
  std::vector<double> edges;
};

// Its items are [slice][part][unit][line of the slice], and each thread takes a run of them.
struct Sweep {
  Sweep(const Pass& pass, Results makes) : pass(&pass), makes(makes) {}

  template <class Visit>
  void for_each_task(Worker worker, Range some_units, Visit visit) const {
    const Index lines = pass->target_lines, most = ceil_div(slice, pass->strips_per_line);
    const Index units = some_units.size();
    const Range items = items_of(worker, units);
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
      for (Range some{0, strips.begin}; some.end < strips.end;) {
        some = {some.end, std::min(round_up(some.end + 1, pass->task_targets()), strips.end)};
        visit(Task{some,
                   {some_units.begin + unit, some_units.begin + unit + count},
                   sources_of(some, part),
                   strips_in({first, first + width})});
      }
      item += count * own.size();
    }
  }

  // A worker's part of the shared products, in a round that has that many tiles.
  template <class Visit>
  void for_each_point_task(Worker worker, Index tiles, Visit visit) const;

  // The most strips of the source in a task, and the most channels of those in one group.
  [[nodiscard]] Index sources() const { return ceil_div(pass->task_sources(), parts); }
  [[nodiscard]] Index channels() const {
    return std::min(sources() * pass->lanes, pass->source_width());
  }
  // The strips whose products are made together.
  [[nodiscard]] Index panel() const {
    return std::min({kPanelChannels / pass->lanes, slice, pass->task_targets()});
  }
  // Where a panel's first strip lies among the target's points.
  [[nodiscard]] Index place_of(Range strips) const { return shares_products ? strips.begin : 0; }
  // The floats from one point of the weights to the next, and from one strip to the next.
  [[nodiscard]] Index point() const {
    const Index held = weighing == Weighing::transient ? pass->terms_per_sum() : channels();
    return padded(pass->links.count() * held * pass->lanes);
  }
  [[nodiscard]] Index strip() const { return padded(pass->links.points * point()); }

  const Pass* pass;
  Results makes;
  Weighing weighing = Weighing::own;
  // The team first makes all of a round's products, point by point, so that few threads read each
  // shared operand. After a barrier, the tasks only take them back to the target.
  bool shares_products = false;
  Index slice = 1;  // strips of the target
  Index parts = 1;  // of the source's strips, which only a sweep that makes no target can cut
  Index block = 1;  // the patches that a task works on together
  // A run of items then starts with a slice's first line. Threads repeat less of each other's work,
  // but their shares are less even.
  bool whole_slices = false;
  Shares shares;  // of the items, or of the products if the team shares those

 private:
  [[nodiscard]] Range items_of(Worker worker, Index units) const;
  [[nodiscard]] Range strips_in(Range lines) const;
  [[nodiscard]] Range sources_of(Range strips, Index part) const;
};

template <class Visit>
void Sweep::for_each_point_task(Worker worker, Index tiles, Visit visit) const {
  const Links& links = pass->links;
  // The work is counted in terms. Storing a sum counts as one, since a point may have no others.
  const Index width = pass->source_width();
  const Index all_terms = links.products * width + links.points * pass->phases;
  const Range own = shares.of(worker, all_terms * pass->target_strips * tiles);
  Index done = 0;
  for (Range runs = links.runs_from(0); runs.size() > 0; runs = links.runs_from(runs.end)) {
    const Index terms = links.count_in(runs) * width + 1;
    for (Index first = 0; first < pass->target_strips && done < own.end; first += panel()) {
      const Range strips{first, std::min(first + panel(), pass->target_strips)};
      const Index of_tile = terms * strips.size(), end = done + of_tile * tiles;
      const auto tile = [&](Index at) {
        return ceil_div(std::clamp(at, done, end) - done, of_tile);
      };
      if (end > own.begin && tile(own.begin) < tile(own.end))
        visit(PointTask{runs, strips, {tile(own.begin), tile(own.end)}});
      done = end;
    }
  }
}

// The groups that have channels in some strips of the target.
Range groups_in(const Pass& pass, Range strips);

}  // namespace mkldnn_bn::dense
