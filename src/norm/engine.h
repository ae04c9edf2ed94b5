// Our own kernels: every layout, dtype and activation.
#pragma once

#include "base/split.h"
#include "norm/problem.h"

namespace mkldnn_bn::simd {

// These take one segment. Forward fills `call.statistics` from the input unless they are given, and
// writes any output.
void forward(const Problem& problem, const Forward& call);
void backward(const Problem& problem, const Backward& call);

Index relu_bits_bytes(const Shape& shape);
// Makes the words of a mask, which take as many bytes, from a byte for each position.
void write_mask(const Shape& shape, const std::uint8_t* counts, void* words, int threads);
// The partial sums that make up one channel's.
Index chunks(const Shape& shape);
// Of a pass that follows sums, or of a lone one.
Split split(const Shape& shape, int threads, bool with_sums);

}  // namespace mkldnn_bn::simd
