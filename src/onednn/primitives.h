// oneDNN's batch_normalization primitives, behind a bounded cache.
#pragma once

#include <memory>
#include <string>

#include "norm/problem.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace mkldnn_bn::onednn {

enum class Pass : std::uint8_t {
  forward,            // with given statistics
  backward,           // through batch statistics
  backward_constant,  // the statistics are constants
};

// Per-channel vectors hold the padded channel count, in float32. The primitives have eps = 0.
struct Buffers {
  const void* input;
  const void* grad_output;
  void* output;  // the input gradient in backward
  const float* mean;
  const float* variance;
  const float* scale;
  const float* shift;
  float* grad_scale;
  float* grad_shift;
};

class Primitive {
 public:
  // Plans for OpenMP's default team; see FixedTeam.
  Primitive(const Shape& shape, Pass pass);

  // The name of oneDNN's implementation, empty if it has none.
  [[nodiscard]] const std::string& name() const { return name_; }
  void run(const Buffers& buffers) const;

 private:
  Pass pass_;
  std::string name_;
  dnnl::memory::desc data_, vector_, scratchpad_;
  dnnl::primitive primitive_;
};

std::shared_ptr<const Primitive> cached_primitive(const Shape& shape, Pass pass, int team);

}  // namespace mkldnn_bn::onednn
