// The routes of `aten::convolution` and its backward.
#include "route.h"

namespace mkldnn_bn::overrides {
namespace {

class Convolution : public Route {
 public:
  Convolution(fused::ProfiledStage stage, ConvolutionTensors tensors)
      : stage_(std::move(stage)), tensors_(std::move(tensors)) {}

 protected:
  const fused::ProfiledStage stage_;
  const ConvolutionTensors tensors_;
};

class Forward final : public Convolution {
 public:
  using Convolution::Convolution;

  bool run(const Value* arguments, Outcome& outcome) const override {
    enum Argument : std::uint8_t { kInput, kWeight, kBias };
    Fitter fit;
    fused::Forward call;
    call.input = fit.read(tensors_.input, arguments[kInput]);
    call.weight = fit.read(tensors_.weight, arguments[kWeight]);
    call.bias = fit.read(tensors_.bias, arguments[kBias]);
    call.output = add_result(outcome, tensors_.output);
    call.threads = libtorch::threads();
    stage_.forward(call);
    return true;
  }
};

class Backward final : public Convolution {
 public:
  using Convolution::Convolution;

  bool run(const Value* arguments, Outcome& outcome) const override {
    enum Argument : std::uint8_t { kGradient, kInput, kWeight, kNeeds = 10 };
    const Value* needs = arguments[kNeeds].list->items.begin();
    Fitter fit;
    fused::Backward call;
    call.grad_output = fit.read(tensors_.output, arguments[kGradient]);
    call.input = fit.read(tensors_.input, arguments[kInput]);
    call.weight = fit.read(tensors_.weight, arguments[kWeight]);
    call.grad_input = add_result(outcome, tensors_.input, needs[0].flag);
    call.grad_weight = add_result(outcome, tensors_.weight, needs[1].flag);
    call.grad_bias = add_result(outcome, tensors_.bias, needs[2].flag);
    call.threads = libtorch::threads();
    stage_.backward(call);
    return true;
  }
};

}  // namespace

SharedRoute convolution_route(const fused::ProfiledStage& stage, const ConvolutionTensors& tensors,
                              bool backward) {
  if (backward) return std::make_shared<Backward>(stage, tensors);
  return std::make_shared<Forward>(stage, tensors);
}

}  // namespace mkldnn_bn::overrides
