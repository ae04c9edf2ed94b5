// One thread's work in a sweep. For each block of tiles it transforms the source, and then for each
// panel of the target's channels makes the products and writes the target.
#pragma once

#include "fused/io.h"
#include "weights.h"

namespace mkldnn_bn::dense {

// What all the threads of a call share.
struct Call {
  const Pass& pass;
  const fused::Io& io;
  const void* weight;
  const fused::BackwardIo* bias_sums = nullptr;  // set if the bias wants a gradient
  void* grad_weight = nullptr;                   // takes the first chunk's part
  float* chunk_gradients = nullptr;              // and this the others', laid out alike
};

// How a sweep lays out a thread's scratch memory, in floats.
struct Buffers {
  Buffers(const Pass& pass, const Sweep& sweep);

  Index tile;
  Index tiles;     // of one strip of the source or the target
  Index channels;  // of the source, for one plane of the filter
  Index point;     // of one strip of weights
  Index strip;
  Index pitch;  // of a patch's ring
  // Where each starts.
  Index source, target, weights, gradient, ring, spare, taps, end;
};

class Sweeper {
 public:
  Sweeper(const Call& call, const Sweep& sweep, float* scratch);

  // With `adds_bias`, it also sums the source for the bias's gradient.
  void run(Worker worker, bool adds_bias);

 private:
  // The part of a patch's halo that lies inside the source.
  struct Window {
    fused::Origin origin;
    fused::Rows rows;
    Index column;  // in the ring
  };

  void transform_weights(const Task& task);
  void walk(const Task& task, Range patches, Index chunk);
  void look_ahead(const Task& task, Range patches);
  Index read_source(const Task& task, Range patches);
  void read_target(Range strips, Range patches);
  void multiply(const Task& task, Range strips, Index tiles, bool adds_gradient);
  void write_target(Range strips, Range patches);
  void store_gradient(const Task& task, Index chunk, bool add);

  [[nodiscard]] Window window(const Patch& patch, Index plane, Index strip) const;
  [[nodiscard]] fused::Origin origin(const Patch& patch, Index strip) const;
  [[nodiscard]] Range channels(Range sources) const;
  [[nodiscard]] Ring ring(Index start) const { return {memory_ + start, at_.pitch}; }
  void clear_ring(Grid grid, Index halo) const;

  const Call& call_;
  const Pass& pass_;
  const Sweep& sweep_;
  const Buffers at_;
  const Kernels kernels_;
  const WeightStrips weight_strips_;
  float* memory_;
  bool adds_bias_ = false;
  Range transformed_{};  // the strips whose weights are ready
  Lookahead ahead_;
};

}  // namespace mkldnn_bn::dense
