// The arithmetic of a dense convolution, which is built once per instruction set.
//
// Winograd's F(4 x 4, 3 x 3) turns a tile of 4 x 4 positions into 36 points. At each point the
// convolution is then a matrix product over the channels. A pointwise convolution is that product
// alone: its tile is one position, with one point.
#pragma once

#include "fused/kernels.h"

namespace mkldnn_bn::dense {

using fused::Lookahead;
using fused::Ring;

struct Tiling {
  Index side;    // of a tile, in positions
  Index filter;  // the side of the filter
  Index points;
  Index step;  // vectors from one tile to the next; 37 keeps the tiles in different cache sets
};
constexpr Tiling kWinograd{4, 3, 36, 37};
constexpr Tiling kPointwise{1, 1, 1, 1};

// The vectors of one point, as [strip][row]. A row is a tile, or in weights a source channel.
struct Matrix {
  float* data;
  Index strip;  // floats to the next strip
};

// The operands of one point's product.
struct Product {
  Matrix source;
  Matrix weights;  // or their gradient
  Matrix target;
  Index tiles;
  Index channels;  // of the source
  Index strips;    // of the target
  bool add;        // to what the result holds
};

// The taps of one strip of target channels, as [source channel][tap].
struct Taps {
  float* data;
  Index channel;  // floats to the next source channel
  Index tap;      // and to the next tap, which is negative for a flipped filter
};

// Tiles in a ring, which are counted row by row.
struct Grid {
  Index rows;
  Index columns;
};

struct Kernels {
  // target = source * weights
  void (*multiply)(const Product&, Lookahead&);
  // weights = transpose(source) * target
  void (*correlate)(const Product&, Lookahead&);
  // Between taps and points, which lie `point` floats apart.
  void (*transform_weights)(Taps from, Index channels, float* to, Index point);
  void (*restore_gradient)(const float* from, Index point, Index channels, Taps to, bool add);
  // These three are null for a pointwise convolution. The source has a halo of two rows and
  // columns.
  void (*transform_source)(Ring from, Grid, float* to);
  void (*transform_target)(Ring from, Grid, float* to);
  void (*restore_target)(const float* from, Grid, Ring to);
  // About how many multiplications of vectors lie between two fetches.
  Index work_per_fetch;
};

struct Choice {
  bool winograd;
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::dense
