// A convolution with one filter per channel.
#pragma once

#include <memory>

#include "fused/stage.h"

namespace mkldnn_bn::depthwise {

struct Filter {
  Index size;  // of its side
  Index stride;
  Index top;   // rows of padding, on each side
  Index left;  // columns of padding
  Index dilation;

  // The positions from its first tap to its last.
  [[nodiscard]] Index span() const { return (size - 1) * dilation + 1; }
};

// The weight is contiguous. Throws std::invalid_argument unless the kernels can run it.
std::unique_ptr<fused::Stage> make_stage(const fused::Image& input, bool planar_output,
                                         const Filter& filter);

}  // namespace mkldnn_bn::depthwise
