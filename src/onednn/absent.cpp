// Stands in for this folder where oneDNN is not available. With no support reported, the entry
// points never choose the engine.
#include <stdexcept>

#include "engine.h"

namespace mkldnn_bn::onednn {
namespace {

[[noreturn]] void unavailable() { throw std::logic_error("this build has no oneDNN"); }

}  // namespace

Support support(const Problem& /*problem*/, int /*threads*/) { return Support::none; }
void forward(const Problem& /*problem*/, const Forward& /*call*/, Host* /*host*/) { unavailable(); }
bool backward(const Problem& /*problem*/, const Backward& /*call*/, Host* /*host*/) {
  unavailable();
}
void gradient_sums(const Problem& /*problem*/, const Backward& /*call*/) { unavailable(); }
void configure(const std::string& /*max_isa*/) {}
std::string version() { return {}; }
std::size_t cached_primitives() { return 0; }

}  // namespace mkldnn_bn::onednn
