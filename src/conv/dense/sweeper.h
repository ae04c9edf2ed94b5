// One thread's work in a sweep. For each block of patches it takes the source to its points, unless
// the team has, and then for each panel of the target's channels makes the products, unless the
// team has, and writes the target.
#pragma once

#include <optional>

#include "direct_sums.h"
#include "doubts.h"
#include "multiplier.h"

namespace mkldnn_bn::dense {

class Sweeper {
 public:
  // With no memory in the two, it only finds out how much it needs. Every thread and every sweep
  // must be given the same `shared`.
  Sweeper(const Call& call, const Schedule& schedule, const Sweep& sweep, Scratch& shared,
          Scratch& scratch);

  // A worker's part of what the team shares. These belong to the schedule's last sweep.
  void share_weights(Worker worker) const;
  void share_source(Worker worker, Index round);
  void share_products(Worker worker, Index round);
  void run(Worker worker, Index round);

 private:
  void open(Index round);
  void start(const Task& task);
  void weigh(Index strip, Range channels, Points to) const;
  void walk(Range patches, Index chunk);
  void take_back(Range strips, Range patches);
  void list_next(Range patches);
  void look_ahead(Range patches, Index tiles);
  Index take_source(Range patches);
  void read_target(Range strips, Range patches);
  void multiply_transient(Panel panel);
  void write_target(Range strips, Range patches);
  void store_gradient(Index chunk, Range patches, bool add);
  // The place of a block's first patch in `source_`.
  [[nodiscard]] Index place_of(Range block) const {
    return schedule_.shares_source ? block.begin - round_.begin : 0;
  }
  // The place of a block's first tile in `target_`.
  [[nodiscard]] Index place_of(const Patch& first) const {
    return sweep_.shares_products ? pass_.tiles_before(first) - round_tiles_.begin : 0;
  }

  const Call& call_;
  const Pass& pass_;
  const Schedule& schedule_;
  const Sweep& sweep_;
  const Kernels kernels_;
  const Tensors tensors_;
  const Weights weights_;
  const Source source_;
  const TargetTiles target_;
  Multiplier multiplier_;
  std::optional<DirectSums> direct_sums_;
  std::optional<Doubts> doubts_;

  Patch* patches_;  // of the block
  Patch* next_patches_;

  Range round_{};        // its patches
  Range round_tiles_{};  // set only if the team shares the products
  Task task_{};
  Range next_{};     // those in `next_patches_`
  Range weighed_{};  // the strips whose own weights are at their points
  bool is_last_;     // of the schedule's sweeps, and so the one that adds to the bias's gradient
  Lookahead ahead_;
};

}  // namespace mkldnn_bn::dense
