// One thread's products in a sweep. It keeps the tables by which the kernel finds their operands,
// which others must have taken to their points.
#pragma once

#include "in_place.h"
#include "weights.h"

namespace mkldnn_bn::dense {

// Some strips of the target, for one block.
struct Panel {
  Range strips;
  Range tiles;
  Range runs;
  bool makes_gradient;  // the weight's
  bool adds_gradient;   // to that of the blocks before
  Range channels;       // among the task's
};

class Multiplier {
 public:
  struct Operands {
    const SourceTiles& source;
    const TargetTiles& target;
  };

  Multiplier(const Call& call, const Schedule& schedule, const Sweep& sweep, Operands operands,
             Scratch& shared, Scratch& scratch);

  void start(const Task& task);
  // Lists a patch's tiles as the block's from `first` on. `place` is the patch's in the source.
  void add(const Patch& patch, Index place, Index first) const;
  void multiply(const Panel& panel, Lookahead& ahead) const;

  // The task's, of each group of the source.
  [[nodiscard]] Range channels() const { return channels_; }
  [[nodiscard]] Points weights_of(Index strip) const {
    const Index place = sweep_.weighing == Weighing::shared ? strip : strip - slice_.begin;
    return {weights_ + place * strip_, point_, pass_.source_width() * pass_.lanes};
  }
  [[nodiscard]] Points gradient_of(Index strip) const {
    return {gradient_ + (strip - slice_.begin) * strip_, point_, channels_.size() * pass_.lanes};
  }

  const InPlace in_place;

 private:
  // Whole strips of a panel, or some lanes of one, that belong to one group of channels.
  struct Part {
    Index group;
    Range strips;
    Range lanes;
  };

  void note_seeing(const Patch& patch, Index first) const;
  void multiply(const Panel& panel, const Part& part, Lookahead& ahead) const;
  // What the products of all the runs have in common.
  [[nodiscard]] Product target_product(const Part& part) const;
  [[nodiscard]] Product gradient_product(const Panel& panel, const Part& part) const;
  // The block's tiles that take part in a run.
  [[nodiscard]] Range tiles_of(const Panel& panel, const Run& run) const;

  const Pass& pass_;
  const Schedule& schedule_;
  const Sweep& sweep_;
  const Kernels kernels_;
  const SourceTiles& source_;
  const TargetTiles& target_;
  const Index point_;  // floats from one point of the weights to the next
  const Index strip_;  // and from one strip to the next
  float* weights_;
  float* gradient_;
  Offset* tile_offsets_;
  Offset* term_offsets_;  // [group][link][channel]
  const bool skips_padding_;
  Offset* seeing_;  // for each link, the block's tiles from the first to the last that it is for

  Range slice_{};
  Range channels_{};
};

}  // namespace mkldnn_bn::dense
