// What a depthwise call computes and where its memory is.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::depthwise {

// One spatial axis of the input.
struct Axis {
  Index length;
  Index padding;  // on each side
  Index output;   // its length after the convolution
};

struct Problem {
  Index batch;
  Index channels;
  Axis rows;
  Axis columns;
  Index size;  // of the filter's side
  Index stride;
  bool planar;  // NCHW, not channels-last
  DType dtype;
};

// Optional memory is null. The filter, the bias and their gradients are float32.
struct Operands {
  const void* input = nullptr;
  const void* filter = nullptr;
  PreparedNorm
      before;  // if it has a problem, that layer and its activation come before the convolution
  int threads = 1;
};

struct Forward : Operands {
  const void* bias = nullptr;
  void* output = nullptr;
  double* statistics = nullptr;  // the output's count, means and biased variances
};

struct Backward : Operands {
  const void* grad_output = nullptr;
  // With a layer before that uses its batch's statistics, this takes g, and the caller finishes.
  void* grad_input = nullptr;
  void* grad_filter = nullptr;
  void* grad_bias = nullptr;
  mkldnn_bn::Backward layer;  // where that layer's sums and its parameters' gradients go
};

}  // namespace mkldnn_bn::depthwise
