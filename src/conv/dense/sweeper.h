// One thread's work in a sweep. For each block of patches it takes the source to its points, and
// then for each panel of the target's channels makes the products and writes the target.
#pragma once

#include <optional>

#include "doubts.h"
#include "locality.h"
#include "sweep.h"
#include "tiles.h"

namespace mkldnn_bn::dense {

// What all the threads of a call share.
struct Call {
  const Pass& pass;
  Grouping grouping;
  const fused::Io& io;
  const void* weight;
  const fused::BackwardIo* bias_sums = nullptr;  // set if the bias wants a gradient
  void* grad_weight = nullptr;                   // takes the first chunk's part
  float* chunk_gradients = nullptr;              // and this the others', laid out alike
};

class Sweeper {
 public:
  // With no memory in `scratch`, it only finds out how much it needs.
  Sweeper(const Call& call, const Sweep& sweep, Scratch& scratch);

  // With `adds_bias`, it also sums the output's gradient for the bias's. Returns whether its
  // part of the weight's gradient is finite.
  bool run(Worker worker, bool adds_bias);

 private:
  // Some strips of the target, for one block.
  struct Panel {
    Range strips;
    Index tiles;
    bool adds_gradient;  // to that of the blocks before
  };
  // Whole strips of a panel, or some lanes of one, that belong to one group of channels.
  struct Part {
    Index group;
    Range strips;
    Range lanes;
  };

  void start(const Task& task);
  void walk(Range patches, Index chunk);
  void list_next(Range patches);
  void look_ahead(Range patches, Index tiles);
  Index read_source(Range patches);
  void read_source(const Patch& patch, Index index, Index group);
  void keep_local(Locality& locality, const Patch& patch, Index index);
  void note_seeing(const Patch& patch, Index first);
  void read_target(Range strips, Range patches);
  void multiply(const Panel& panel);
  void multiply(const Panel& panel, const Part& part);
  // The product that makes the target.
  [[nodiscard]] Product product(const Panel& panel, const Part& part, const Run& run,
                                float* weights) const;
  void write_target(Range strips, Range patches);
  void store_gradient(Index chunk, Range patches, bool add);
  // Those of the task's strips that `done` does not hold already.
  template <class Prepare>
  void prepare_weights(Range& done, Prepare prepare);

  const Call& call_;
  const Pass& pass_;
  const Sweep& sweep_;
  const Kernels kernels_;
  const Index sources_;        // the most strips of the source in a task
  const Index most_channels_;  // of those, in one group
  const Index point_;          // floats from one point of the weights to the next
  const Index strip_;          // and from one strip to the next
  const Tensors tensors_;
  const Weights weights_;
  const SourceTiles source_;
  const TargetTiles target_;
  std::optional<Locality> locality_;
  std::optional<Doubts> doubts_;
  float* weight_points_;
  float* gradient_points_;
  Offset* tile_offsets_;
  Offset* term_offsets_;  // [group][link][channel]

  Patch* patches_;  // of the block
  Patch* next_patches_;
  const bool skips_padding_;
  Offset* seeing_;  // for each link, the block's tiles from the first to the last that it is for

  Task task_{};
  Range next_{};      // those in `next_patches_`
  Range channels_{};  // the task's, of each group of the source
  bool finite_ = true;
  bool adds_bias_ = false;
  bool keeps_source_ = false;  // for the shortcut that reads it too
  Range transformed_{};        // the strips whose weights are at their points
  Range direct_{};             // and those whose weights `locality_` has
  Lookahead ahead_;
};

}  // namespace mkldnn_bn::dense
