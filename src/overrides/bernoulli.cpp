// The route of `aten::bernoulli_` with one probability, which makes dropout's mask.
#include <cmath>

#include "base/dispatch.h"
#include "libtorch/generator.h"
#include "libtorch/profiler.h"
#include "route.h"

namespace mkldnn_bn::overrides {
namespace {

class Bernoulli final : public Route {
 public:
  Bernoulli(Spec spec, std::uint64_t one) : spec_(std::move(spec)), one_(one) {}

  bool run(const Value* arguments, Outcome& /*outcome*/) const override {
    enum Argument : std::uint8_t { kSelf, kProbability, kGenerator };
    const libtorch::Tensor& tensor = *arguments[kSelf].tensor();
    const double probability = arguments[kProbability].real;
    if (!(probability >= 0 && probability <= 1) || !spec_.fits(tensor)) return false;
    const libtorch::Event event("mkldnn_bn::bernoulli");
    const random::Mask mask{tensor.mutable_data(), spec_.elements(),
                            static_cast<std::uint64_t>(std::ceil(probability * 0x1p53)), one_};
    const random::Kernels kernels = simd::select_kernels(random::Choice{spec_.itemsize()});
    const Value& given = arguments[kGenerator];
    auto* generator = static_cast<libtorch::Generator*>(given.generator);
    if (given.tag != Value::kNone && !generator) return false;
    return libtorch::draw_from(given.tag == Value::kNone ? nullptr : generator,
                               [&](random::Twister& twister) { kernels.draw(twister, mask); });
  }

 private:
  const Spec spec_;
  const std::uint64_t one_;
};

}  // namespace

SharedRoute bernoulli_route(const Spec& spec, std::uint64_t one) {
  expect(spec.elements() > 0 && spec.itemsize() <= 8, "the kernels cannot draw such a mask");
  return std::make_shared<Bernoulli>(spec, one);
}

}  // namespace mkldnn_bn::overrides
