// Lets a stage in half precision take parameters, and give gradients, in that dtype too.
#pragma once

#include <memory>

#include "stage.h"

namespace mkldnn_bn::fused {

// The kernels read float32 parameters, so each call converts them in scratch memory. Any other
// stage is returned as it is.
std::shared_ptr<const Stage> with_own_dtype_for_parameters(std::shared_ptr<const Stage> stage);

}  // namespace mkldnn_bn::fused
