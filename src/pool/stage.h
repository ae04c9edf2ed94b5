// Max or average pooling over the planes, rows and columns of each channel.
#pragma once

#include <array>
#include <memory>

#include "fused/stage.h"
#include "kernels.h"

namespace mkldnn_bn::pool {

// Throws std::invalid_argument unless every window covers some of the input.
std::unique_ptr<fused::Stage> make_stage(const fused::Image& input, bool planar_output,
                                         const std::array<Axis, 3>& axes, bool maximum);

}  // namespace mkldnn_bn::pool
