#pragma once

#include <cstring>

#include "base/threading.h"
#include "problem.h"

namespace mkldnn_bn {

// Zeroes the padding lanes at `positions` (batch index * spatial + spatial index). Multiplying by
// zero is not enough: a residual or a gradient may arrive with anything there, NaN included.
inline void clear_padding(const Shape& shape, void* data, Range positions) {
  const Index padding = padded_channels(shape) - shape.channels;
  if (padding == 0 || !data) return;
  const Index size = size_of(shape.dtype);
  for (Index position = positions.begin; position < positions.end; ++position) {
    const Index image = position / shape.spatial;
    const Index row = position + (image + 1) * (shape.channel_blocks - 1) * shape.spatial;
    std::memset(static_cast<char*>(data) + ((row + 1) * shape.lanes - padding) * size, 0,
                padding * size);
  }
}

}  // namespace mkldnn_bn
