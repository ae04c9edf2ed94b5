// The entry points, and the one place that chooses an engine.
#pragma once

#include "onednn/host.h"
#include "problem.h"

namespace mkldnn_bn {

// `block` is 0 for dense layouts. Throws std::invalid_argument for sizes that make no tensor.
Shape make_shape(Index batch, Index channels, Index spatial, Layout layout, Index block,
                 DType dtype);

struct Outcome {
  Engine engine;
  Index batches;  // to count: one for each segment that `skip_nonfinite` did not reject
};

// Whether the call is one primitive of oneDNN's, which a host may then run. Its call has no memory
// for the output, or for the input's gradient.
bool suits_a_host(const Problem& problem, const Operands& call, Engine requested);

// Throws std::runtime_error, having changed nothing, if the requested engine cannot run the call.
Outcome forward(const Problem& problem, Forward call, Engine requested,
                onednn::Host* host = nullptr);

// Returns the engine that ran, which is the requested one if that came from forward.
Engine backward(const Problem& problem, const Backward& call, Engine requested,
                onednn::Host* host = nullptr);

// Turns g, the gradient behind the activation, into the input's, in place.
void finish_gradient(const PreparedNorm& norm, const void* input, double* sums, void* gradient);

}  // namespace mkldnn_bn
