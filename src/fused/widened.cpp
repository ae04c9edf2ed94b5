#include "widened.h"

#include "base/dispatch.h"
#include "memory/arena.h"

namespace mkldnn_bn::fused {
namespace {

// A parameter or its gradient, with room for the same in float32. It is absent if `narrow` is null.
struct Pair {
  Pair(const void* narrow, Index count)
      : narrow(const_cast<void*>(narrow)),
        count(narrow ? count : 0),
        room(arena::scratch((round_up(this->count, simd::lanes()) + 1) * sizeof(float))) {}

  [[nodiscard]] void* wide() const { return narrow ? room.get() : nullptr; }

  void* narrow;
  Index count;
  arena::Scratch room;
};

class Widened final : public Stage {
 public:
  explicit Widened(std::shared_ptr<const Stage> inner)
      : Stage(inner->input, inner->output, inner->weights), inner_(std::move(inner)) {}

  void forward(const Forward& call) const override {
    const Pair weight(call.weight, weights), bias(call.bias, output.channels);
    convert(weight, bias, true, call.threads);
    Forward wide = call;
    wide.weight = weight.wide();
    wide.bias = bias.wide();
    inner_->forward(wide);
  }

  void backward(const Backward& call) const override {
    const Pair weight(call.weight, weights), of_weight(call.grad_weight, weights);
    const Pair of_bias(call.grad_bias, output.channels);
    convert(weight, {nullptr, 0}, true, call.threads);
    Backward wide = call;
    wide.weight = weight.wide();
    wide.grad_weight = of_weight.wide();
    wide.grad_bias = of_bias.wide();
    inner_->backward(wide);
    convert(of_weight, of_bias, false, call.threads);
  }

  [[nodiscard]] Split split(int threads, bool backward, bool per_sample) const override {
    return inner_->split(threads, backward, per_sample);
  }
  [[nodiscard]] bool takes_residual() const override { return inner_->takes_residual(); }

 private:
  // The kernels see each as one row of whole vectors, and then one that may be partial.
  void convert(const Pair& weight, const Pair& bias, bool widens, int threads) const {
    const Kernels kernels = simd::select_kernels(Choice{input.dtype, false, Activation::none});
    const Index lanes = kernels.width, step = lanes * size_of(input.dtype);
    const auto move = [&](const Pair& pair, Range vectors, Index channels) {
      if (vectors.size() == 0 || channels == 0) return;
      const Strip strip{static_cast<char*>(pair.narrow) + vectors.begin * step, channels, step, 0,
                        false};
      const Ring ring{static_cast<float*>(pair.room.get()) + vectors.begin * lanes, 0};
      const Rows rows{0, 1, vectors.size()};
      widens ? kernels.load(strip, rows, ring) : kernels.store(ring, rows, strip);
    };
    parallel(threads_for(weight.count, threads), [&](Worker worker) {
      for (const Pair* pair : {&weight, &bias}) {
        const Index whole = pair->count / lanes;
        move(*pair, worker.share(whole), lanes);
        if (worker.index == 0) move(*pair, {whole, whole + 1}, pair->count % lanes);
      }
    });
  }

  std::shared_ptr<const Stage> inner_;
};

}  // namespace

std::shared_ptr<const Stage> with_own_dtype_for_parameters(std::shared_ptr<const Stage> stage) {
  if (stage->input.dtype == DType::float32 || stage->weights == 0) return stage;
  return std::make_shared<Widened>(std::move(stage));
}

}  // namespace mkldnn_bn::fused
