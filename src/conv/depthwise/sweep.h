// What both directions need for one sweep over the tensors: constants, sums, rings and addresses.
#pragma once

#include <functional>
#include <vector>

#include "bands.h"
#include "memory/arena.h"

namespace mkldnn_bn::depthwise {

// One of a call's tensors.
struct Image {
  const void* data;
  Index height;
  Index width;
};

// The columns [0, width) and at least `rows` rows that a ring must have.
struct RingSize {
  Index rows;
  Index width;
};

class Sweep {
 public:
  // A tile's work: its rings, which start as zeros, its constants, its sums, and the tile after it.
  using Visit = std::function<void(const Tile&, const Ring*, const float*, double*, const Tile&)>;

  // Each channel gets `sums` sums.
  Sweep(const Problem& problem, const Operands& call, Index rows, Index sums);

  void set(Constant constant, Index channel, double value);
  void run(const std::vector<RingSize>& rings, const Visit& visit);
  // After `run`.
  [[nodiscard]] double sum(Index which, Index channel) const;

  [[nodiscard]] Strip strip(const Image& image, const Tile& tile) const;
  // The share of the rows `rows` of `next` that one tile should fetch.
  [[nodiscard]] Region region(const Image& image, const Tile& next, Range rows) const;
  // The strip itself, if stages can work on it where it lies, and otherwise `ring`.
  [[nodiscard]] Place place(const Strip& strip, Index width, Ring ring) const;
  // `ring` without its first columns.
  [[nodiscard]] Ring from_column(Ring ring, Index column) const;

  const Kernels kernels;

 private:
  void add_chunks(Range items);

  const Problem& problem_;
  Bands bands_;
  int threads_;
  Index constants_per_strip_;
  Index sums_per_strip_;
  std::vector<float> constants_;
  arena::Scratch sums_;  // [chunks, strips, sums, width]
};

// Spreads the fetching of its regions over `blocks` blocks.
void pace(Lookahead& ahead, Index blocks);

}  // namespace mkldnn_bn::depthwise
