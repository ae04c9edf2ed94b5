// A depthwise convolution that normalises its input on the way in, and measures its output on the
// way out.
#pragma once

#include <vector>

#include "problem.h"

namespace mkldnn_bn::depthwise {

// Throws std::invalid_argument unless the kernels can run it.
void check(const Problem& problem);

void forward(const Problem& problem, const Forward& call);
void backward(const Problem& problem, const Backward& call);

// The rows of a strip that each of `threads` threads takes, of an image `rows` high.
std::vector<Index> work_shares(const Problem& problem, Index rows, int threads);

}  // namespace mkldnn_bn::depthwise
