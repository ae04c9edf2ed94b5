// Chooses what a team shares, and how it cuts its sweeps, so that the slowest thread ends soonest.
//
// A thread that takes few of the target's channels repeats the others' work on the source, and one
// that takes few tiles repeats their work on the weights. So the team may transform either once,
// together, before the products. That costs a barrier, and those operands then come from afar.
// Where each thread would still read most of one of them, the team shares its products too.
#pragma once

#include "sweep.h"

namespace mkldnn_bn::dense {

struct Schedule {
  // The units of one round, as a sweep counts them, and their patches.
  [[nodiscard]] Range units(const Sweep& sweep, Index round) const;
  [[nodiscard]] Range groups(Index round) const;
  [[nodiscard]] Range patches(const Sweep& sweep, Range units) const {
    return sweep.makes.gradient ? grouping.of_chunks(units) : grouping.of_groups(units);
  }
  [[nodiscard]] Index most_patches() const;  // in a round
  // The patches whose products a sweep holds at once.
  [[nodiscard]] Index held_patches(const Sweep& sweep) const {
    return sweep.shares_products ? most_patches() : sweep.block;
  }
  // The patches of a shared source that one thread transforms.
  [[nodiscard]] Range source_patches(Worker worker, Index round) const;
  [[nodiscard]] bool shares_weights() const { return sweeps.back().weighing == Weighing::shared; }
  // Those that one thread transforms, as items of [strip of the target][vector of the source].
  [[nodiscard]] Range weight_items(Worker worker) const;
  [[nodiscard]] Index barriers() const {
    return (1 + shares_source + sweeps.back().shares_products) * rounds - 1;
  }
  // Estimates of one thread's work: on the shared weights, and in a round on the shared source and
  // in one sweep.
  [[nodiscard]] double weights_cycles(Worker worker) const;
  [[nodiscard]] double source_cycles(Worker worker, Index round) const;
  [[nodiscard]] double cycles(const Sweep& sweep, Worker worker, Index round) const;

  const Pass* pass;
  Grouping grouping;
  Results makes;
  bool shares_source;
  // A large source is shared in rounds, each of which should fit the team's caches.
  Index rounds;
  std::vector<Sweep> sweeps;
  Shares of_weights;  // a thread with less of the first round's shared source gets more
  // In the estimates, what passes from one thread to another costs each this many fetches.
  double from_afar = 2;

 private:
  // Of one strip of the source, from the tensors to its points.
  [[nodiscard]] double reading_cycles() const;
  // Of one strip of the target, in a sweep that makes one result or two.
  [[nodiscard]] double target_cycles(double results) const;
  [[nodiscard]] double cycles_by_point(const Sweep& sweep, Worker worker, Index round) const;
};

Schedule best_schedule(const Pass& pass, const Grouping& grouping, Results makes, int threads);

}  // namespace mkldnn_bn::dense
