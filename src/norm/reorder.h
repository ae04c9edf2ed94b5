#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::simd {

// Copies a tensor from a dense layout to a blocked one, or back. Padding is written as zero.
void reorder(const Shape& from, const void* source, const Shape& to, void* destination,
             int threads);

// Matrices whose rows are contiguous. The strides are in elements.
struct Matrices {
  const void* data;
  Index count;
  Index rows;
  Index columns;
  Index stride;
  Index row_stride;
  Index itemsize;  // 2, 4 or 8
};

// Writes their transposes, with no gaps.
void transpose(const Matrices& from, void* destination, int threads);

}  // namespace mkldnn_bn::simd
