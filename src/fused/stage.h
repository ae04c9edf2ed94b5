// A stage is an op that can apply a norm and activation to its input as it reads it (the prologue),
// and measure the moments of its output as it writes it.
#pragma once

#include <optional>
#include <vector>

#include "base/split.h"
#include "base/threading.h"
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

// Some channels, rows and columns of one sample.
static constexpr Box box_of(const Image& i, Index sample, Range channels, Range rows,
                            Range columns) {
  const Index plane = i.height * i.width;
  const Index channel = i.planar ? plane : 1, column = i.planar ? 1 : i.channels;
  return {{(channels.end < i.channels ? channels.end : i.channels) - channels.begin,
           rows.end - rows.begin, columns.end - columns.begin},
          {channel, i.width * column, column},
          sample * i.channels * plane + channels.begin * channel +
              (rows.begin * i.width + columns.begin) * column};
}

// The groups of positions that are summed apart, when each sample must have its own. A sample can
// be cut into `most`.
static constexpr Index groups_per_sample(Index groups, Index batch, Index most) {
  return batch * (ceil_div(groups, batch) < most ? ceil_div(groups, batch) : most);
}

// Some channels of a concatenation that is never built. They lie in a tensor of their own.
struct Part {
  Index first;  // a multiple of every vector's width
  Index channels;
  const void* data;
};
using Parts = std::vector<Part>;

// Optional memory is null. The weight, the bias and their gradients are float32. Moments are
// the count, and then for each segment the means and the biased variances. A segment is the whole
// batch or one sample.
struct Operands {
  const void* input = nullptr;
  Parts parts;  // of the input, if it is a concatenation. `input` is then the first one's data
  const void* weight = nullptr;
  PreparedNorm prologue;       // there is none unless it has a problem
  const void* gate = nullptr;  // float32 [batch, channels], which scales the prologue's result
  // A prologue may add a residual before its activation, which is then ReLU or none. Forward stores
  // the result here, since a shortcut reads it too, and backward reads it.
  void* activated = nullptr;
  // The slope of a leaky ReLU that follows the op, which may be 0 but not less. Backward finds its
  // side of the kink from the output.
  std::optional<float> epilogue;
  Index output_segments = 1;
  int threads = 1;

  [[nodiscard]] Index input_segments() const {
    return prologue.problem ? segments(*prologue.problem) : 1;
  }
  // If so, no sum may span two samples.
  [[nodiscard]] bool per_sample() const {
    return gate || input_segments() > 1 || output_segments > 1;
  }
};

struct Forward : Operands {
  const void* residual = nullptr;
  const void* bias = nullptr;
  void* output = nullptr;
  double* moments = nullptr;
};

struct Backward : Operands {
  const void* grad_output = nullptr;
  // The moments' gradient, if there is one, reaches the output as the stage reads `grad_output`.
  const double* grad_moments = nullptr;
  const double* moments = nullptr;
  const void* output = nullptr;          // for that, and for an epilogue
  const void* grad_activated = nullptr;  // from its other readers

  void* grad_residual = nullptr;
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
  void* grad_gate = nullptr;
  // With a prologue this takes g, the gradient behind the activation, times the norm's scale if
  // `scaled`. What reaches the input through the batch's statistics is left to the caller.
  void* grad_input = nullptr;
  Parts grad_parts;
  bool scaled = false;
  double* sums = nullptr;  // [segments, 2, channels]: sum(g), sum(g * (x - mean))

  // Whether it needs the gradient of the activated input.
  [[nodiscard]] bool writes() const { return grad_input || sums || grad_gate || grad_residual; }
  // The same call, for the gradients of the stage's own weight and bias alone.
  [[nodiscard]] Backward only_parameters() const {
    Backward call = *this;
    call.grad_input = call.grad_gate = call.grad_residual = nullptr;
    call.sums = nullptr;
    call.grad_parts.clear();
    return call;
  }
};

class Stage {
 public:
  Stage(const Image& input, const Image& output, Index weights)
      : input(input), output(output), weights(weights) {}
  virtual ~Stage() = default;

  virtual void forward(const Forward& call) const = 0;
  virtual void backward(const Backward& call) const = 0;
  [[nodiscard]] virtual Split split(int threads, bool backward, bool per_sample) const = 0;
  // Whether its prologue can have a residual. Forward must then read every value of the input.
  [[nodiscard]] virtual bool takes_residual() const { return false; }

  const Image input;
  const Image output;
  const Index weights;  // the number of values in the weight
};

}  // namespace mkldnn_bn::fused
