// Finds the operands on which a transform would round what a direct convolution gets exactly.
#pragma once

#include "kernels.h"
#include "pass.h"

namespace mkldnn_bn::dense {

// Some values in memory.
struct Values {
  const void* data;
  Index count;
  DType dtype = DType::float32;
};

// Whether both hold integers of at most 16 bits, or such integers times a power of two. Their
// products then add up exactly. Other data fails the test within a few values.
bool are_fixed_point(Values first, Values second = {nullptr, 0});

enum class FilterKind : std::uint8_t {
  ordinary,
  // It must run directly: it is fixed-point, masked or pruned, it is the same for many channels, or
  // one value is so large that its rounding would drown the others.
  delicate,
  not_finite,
};

FilterKind classify(const WeightLayout& layout, const void* weight, int threads);

}  // namespace mkldnn_bn::dense
