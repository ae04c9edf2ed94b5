#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::simd {

// Copies a tensor from a dense layout to a blocked one, or back. Padding is written as zero.
void reorder(const Shape& from, const void* source, const Shape& to, void* destination,
             int threads);

}  // namespace mkldnn_bn::simd
