#include "route.h"

namespace mkldnn_bn::overrides {

const libtorch::Tensor* Fitter::fitted(const Spec& spec, const libtorch::Tensor* tensor) {
  if (spec.fits(*tensor)) return tensor;
  return copies_.emplace_back(spec.copy_of(*tensor)).get();
}

const void* Fitter::read(const Spec& spec, const Value& value) {
  const libtorch::Tensor* tensor = value.tensor();
  return tensor ? fitted(spec, tensor)->data() : nullptr;
}

void* Fitter::update(const Spec& spec, const Value& value) {
  const libtorch::Tensor* tensor = value.tensor();
  if (!tensor) return nullptr;
  const libtorch::Tensor* used = fitted(spec, tensor);
  if (used != tensor) changed_.emplace_back(used, tensor);
  return used->mutable_data();
}

void Fitter::write_back() const {
  for (const auto& [copy, original] : changed_) libtorch::copy(*copy, *original);
}

void* add_result(Outcome& outcome, const Spec& spec, bool wanted, Index spare) {
  const Owned& result = outcome.results.emplace_back(wanted ? spec.make(spare) : nullptr);
  return wanted ? result->mutable_data() : nullptr;
}

}  // namespace mkldnn_bn::overrides
