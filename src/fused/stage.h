// A stage is an op that can apply a norm and activation to its input as it reads it (the prologue),
// and measure the moments of its output as it writes it.
#pragma once

#include <vector>

#include "norm/problem.h"

namespace mkldnn_bn::fused {

// A stage's input or output. The planes of a volume lie one below the other.
struct Image {
  Index batch;
  Index channels;
  Index height;
  Index width;
  bool planar;  // NCHW, not channels-last
  DType dtype;
};

static constexpr Index positions(const Image& i) { return i.batch * i.height * i.width; }
static constexpr Index bytes(const Image& i) {
  return positions(i) * i.channels * size_of(i.dtype);
}

// Optional memory is null. The weight, the bias and their gradients are float32. Moments are
// [1 + 2 * channels]: the count, the means and the biased variances.
struct Operands {
  const void* input = nullptr;
  const void* weight = nullptr;
  PreparedNorm prologue;  // there is none unless it has a problem
  int threads = 1;
};

struct Forward : Operands {
  const void* bias = nullptr;
  void* output = nullptr;
  double* moments = nullptr;
};

struct Backward : Operands {
  const void* grad_output = nullptr;
  // The moments' gradient, if there is one, reaches the output as the stage reads `grad_output`.
  const double* grad_moments = nullptr;
  const double* moments = nullptr;
  const void* output = nullptr;

  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
  // With a prologue this takes g, the gradient behind the activation, times the norm's scale if
  // `scaled`. What reaches the input through the batch's statistics is left to the caller.
  void* grad_input = nullptr;
  bool scaled = false;
  double* sums = nullptr;  // [2, channels]: sum(g), sum(g * (x - mean))
};

class Stage {
 public:
  Stage(const Image& input, const Image& output, Index weights)
      : input(input), output(output), weights(weights) {}
  virtual ~Stage() = default;

  virtual void forward(const Forward& call) const = 0;
  virtual void backward(const Backward& call) const = 0;
  // The work that each of `threads` threads gets, in any unit.
  [[nodiscard]] virtual std::vector<Index> work_shares(int threads, bool backward) const = 0;

  const Image input;
  const Image output;
  const Index weights;  // the number of values in the weight
};

}  // namespace mkldnn_bn::fused
