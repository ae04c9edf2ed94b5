// Takes patches of the source from the call's tensors to their points.
#pragma once

#include <optional>

#include "locality.h"
#include "rounding.h"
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
  Rounding* rounding = nullptr;                  // of that gradient
};

class Source {
 public:
  // How much it holds.
  struct Room {
    Index strips;
    Index patches;
    bool for_target;  // which needs the check of locality
  };

  // What it holds lies in `store`, which a team may share.
  Source(const Call& call, const Kernels& kernels, const Tensors& tensors, Room room,
         Scratch& store, Scratch& scratch);

  // Reads a patch into place number `index`. Of the threads that read the same values, the one that
  // `owns` them also adds them to the bias's gradient, or stores them for a shortcut.
  void read(const Patch& patch, Index index, Index group, Range strips, bool owns) const;

  // The tensor, if it is narrow and needs no arithmetic on its way in. Its rows are then copied as
  // they lie, and not widened to vectors. Otherwise null.
  const fused::Tensor* const packed;
  const SourceTiles tiles;
  std::optional<Locality> locality;

 private:
  void copy_packed(const Patch& patch, Index index) const;

  const Call& call_;
  const Tensors& tensors_;
};

}  // namespace mkldnn_bn::dense
