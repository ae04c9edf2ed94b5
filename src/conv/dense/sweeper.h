// One thread's work in a sweep. For each block of patches it takes the source to its points, unless
// the team has, and then for each panel of the target's channels makes the products and writes the
// target.
#pragma once

#include <optional>

#include "direct_sums.h"
#include "doubts.h"
#include "in_place.h"

namespace mkldnn_bn::dense {

class Sweeper {
 public:
  // With no memory in the two, it only finds out how much it needs. Every thread and every sweep
  // must be given the same `shared`.
  Sweeper(const Call& call, const Schedule& schedule, const Sweep& sweep, Scratch& shared,
          Scratch& scratch);

  // A worker's part of what the team shares. These belong to the schedule's last sweep.
  void share_weights(Worker worker) const;
  void share_source(Worker worker, Index round) const;
  void run(Worker worker, Index round);

 private:
  // Some strips of the target, for one block.
  struct Panel {
    Range strips;
    Index tiles;
    bool makes_gradient;  // the weight's
    bool adds_gradient;   // to that of the blocks before
    Range channels;       // among the task's
  };
  // Whole strips of a panel, or some lanes of one, that belong to one group of channels.
  struct Part {
    Index group;
    Range strips;
    Range lanes;
  };

  void start(const Task& task);
  void weigh(Index strip, Range channels, Points to) const;
  void walk(Range patches, Index chunk);
  void list_next(Range patches);
  void look_ahead(Range patches, Index tiles);
  Index take_source(Range patches);
  void note_seeing(const Patch& patch, Index first);
  void read_target(Range strips, Range patches);
  void multiply_transient(Panel panel);
  void multiply(const Panel& panel);
  void multiply(const Panel& panel, const Part& part);
  // What the products of all the runs have in common.
  [[nodiscard]] Product target_product(const Part& part) const;
  [[nodiscard]] Product gradient_product(const Panel& panel, const Part& part) const;
  // The block's tiles that take part in a run.
  [[nodiscard]] Range tiles_of(const Panel& panel, const Run& run) const;
  void write_target(Range strips, Range patches);
  void store_gradient(Index chunk, Range patches, bool add);
  [[nodiscard]] float* weights_of(Index strip) const {
    return weight_points_ +
           (sweep_.weighing == Weighing::shared ? strip : strip - task_.slice.begin) * strip_;
  }
  [[nodiscard]] float* gradient_of(Index strip) const {
    return gradient_points_ + (strip - task_.slice.begin) * strip_;
  }
  // The place of a block's first patch in `source_`.
  [[nodiscard]] Index place_of(Range block) const {
    return schedule_.shares_source ? block.begin - round_.begin : 0;
  }

  const Call& call_;
  const Pass& pass_;
  const Schedule& schedule_;
  const Sweep& sweep_;
  const Kernels kernels_;
  const Index point_;  // floats from one point of the weights to the next
  const Index strip_;  // and from one strip to the next
  const Tensors tensors_;
  const Weights weights_;
  const Source source_;
  const TargetTiles target_;
  const InPlace in_place_;
  std::optional<DirectSums> direct_sums_;
  std::optional<Doubts> doubts_;
  float* weight_points_;
  float* gradient_points_;
  Offset* tile_offsets_;
  Offset* term_offsets_;  // [group][link][channel]

  Patch* patches_;  // of the block
  Patch* next_patches_;
  const bool skips_padding_;
  Offset* seeing_;  // for each link, the block's tiles from the first to the last that it is for

  Range round_{};  // its patches
  Task task_{};
  Range next_{};      // those in `next_patches_`
  Range channels_{};  // the task's, of each group of the source
  Range weighed_{};   // the strips whose own weights are at their points
  bool is_last_;      // of the schedule's sweeps, and so the one that adds to the bias's gradient
  Lookahead ahead_;
};

}  // namespace mkldnn_bn::dense
