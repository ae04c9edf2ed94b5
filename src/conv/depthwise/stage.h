// A convolution with one filter per channel.
#pragma once

#include <memory>

#include "fused/stage.h"
#include "kernels.h"

namespace mkldnn_bn::depthwise {

struct Filter {
  Axis rows;
  Axis columns;
};

// The weight is contiguous. Throws std::invalid_argument unless the kernels can run it.
std::unique_ptr<fused::Stage> make_stage(const fused::Image& input, const fused::Image& output,
                                         const Filter& filter);

}  // namespace mkldnn_bn::depthwise
