// A convolution that joins every input channel to every output channel, with stride 1.
#pragma once

#include <memory>

#include "fused/stage.h"

namespace mkldnn_bn::dense {

struct Filter {
  Index channels;      // of the output
  Index size;          // of its side: 3 runs by Winograd's algorithm, and 1 is pointwise
  Index depth;         // 1 or 3
  Index front;         // planes of padding, on each side
  Index top;           // rows of padding
  Index left;          // columns of padding
  bool channels_last;  // the weight's layout
};

// Each sample of the input has `planes` planes. Throws std::invalid_argument unless the kernels can
// run it.
std::unique_ptr<fused::Stage> make_stage(const fused::Image& input, bool planar_output,
                                         Index planes, const Filter& filter);

}  // namespace mkldnn_bn::dense
