// A route runs one kind of call of one of torch's ops on our kernels, without Python.
#pragma once

#include <memory>
#include <vector>

#include "fused/profiled.h"
#include "libtorch/dispatcher.h"

namespace mkldnn_bn::overrides {

using libtorch::Owned;
using libtorch::Spec;
using libtorch::Value;

struct Outcome {
  // Null ones are undefined. With none at all, the result is the op's first argument.
  std::vector<Owned> results;
  std::vector<double> statistics;  // of a norm, as in `Operands`
};

// It is only given arguments with the shapes, dtypes and options that it was made for.
class Route {
 public:
  virtual ~Route() = default;
  // Returns false, having changed nothing, to leave the call to torch after all.
  virtual bool run(const Value* arguments, Outcome& outcome) const = 0;
};
using SharedRoute = std::shared_ptr<Route>;

// Gives the kernels tensors as they need them. The copies last as long as it.
class Fitter {
 public:
  // Null for an absent tensor.
  const void* read(const Spec& spec, const Value& value);
  // For a tensor that the kernels change. `write_back` then updates those that were copied.
  void* update(const Spec& spec, const Value& value);
  void write_back() const;

 private:
  const libtorch::Tensor* fitted(const Spec& spec, const libtorch::Tensor* tensor);

  std::vector<Owned> copies_;
  std::vector<std::pair<const libtorch::Tensor*, const libtorch::Tensor*>> changed_;
};

// Adds a result, which is undefined unless it is wanted. Returns its memory.
void* add_result(Outcome& outcome, const Spec& spec, bool wanted = true, Index spare = 0);

struct ConvolutionTensors {
  Spec input;
  Spec output;
  Spec weight;
  Spec bias;
};

struct NormTensors {
  Spec data;
  Spec vector;
  Spec saved;  // the mean and the inverse deviation that torch's op returns for its backward
};

SharedRoute convolution_route(const fused::ProfiledStage& stage, const ConvolutionTensors& tensors,
                              bool backward);
// For `native_group_norm` if the problem has segments, and otherwise for `native_batch_norm`.
SharedRoute norm_route(const Problem& problem, const NormTensors& tensors, bool backward);
// For a tensor whose values fill a block of memory. `one` has the bits of 1 in its dtype.
SharedRoute bernoulli_route(const Spec& spec, std::uint64_t one);

}  // namespace mkldnn_bn::overrides
