#include "batch_norm.h"

#include <stdexcept>
#include <string>
#include <vector>

#include "channels.h"
#include "norm/engine.h"
#include "onednn/engine.h"
#include "segments.h"

namespace mkldnn_bn {
namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void check_operands(const Problem& problem, const Operands& call) {
  require(call.statistics != nullptr, "statistics must have memory");
  require(!call.relu_bits || problem.activation == Activation::relu, "only ReLU has bits");
  require(problem.shape.masked == (call.mask.words != nullptr), "a masked call needs its mask");
}

// Why oneDNN cannot run a call on any CPU, or null.
const char* onednn_objection(const Problem& problem, const Operands& call) {
  if (problem.activation != Activation::none) {
    return "its only fused activation is a ReLU that turns NaN into 0";
  }
  if (call.residual) return "it cannot add a residual";
  if (problem.segment > 0 || problem.shape.masked)
    return "it knows only the whole batch's statistics";
  if (problem.source == Source::shared) return "it has no backward from synchronised sums";
  return nullptr;
}

Engine choose_engine(const Problem& problem, const Operands& call, Engine requested) {
  if (requested == Engine::simd) return requested;
  const char* objection = onednn_objection(problem, call);
  if (requested == Engine::automatic) {
    const bool fast = problem.shape.layout == Layout::blocked && !objection &&
                      onednn::support(problem, call.threads) == onednn::Support::jit;
    return fast ? Engine::onednn : Engine::simd;
  }
  if (onednn::version().empty()) objection = "this build of mkldnn_bn has no oneDNN";
  if (!objection && onednn::support(problem, call.threads) == onednn::Support::none) {
    const char* const reasons[] = {"it has no float32 kernel for this shape",
                                   "it has no float64 kernels",
                                   "it has no bfloat16 kernel for this CPU and layout",
                                   "it has no float16 kernel for this CPU and layout"};
    objection = reasons[static_cast<int>(problem.shape.dtype)];
  }
  if (!objection) return Engine::onednn;
  throw std::runtime_error(std::string("engine 'onednn' cannot run this call: ") + objection +
                           ". Use engine 'auto' or 'simd'.");
}

}  // namespace

Shape make_shape(Index batch, Index channels, Index spatial, Layout layout, Index block,
                 DType dtype) {
  require(batch > 0 && channels > 0 && spatial > 0, "sizes must be positive");
  require(
      static_cast<double>(batch) * static_cast<double>(channels) * static_cast<double>(spatial) <
          0x1p48,
      "the tensor is too large");
  require(layout == Layout::blocked ? block == 8 || block == 16 : block == 0,
          "block must be 8 or 16 for the blocked layout, and 0 for the others");
  // With one value per image the dense layouts are the same, and rows of channels are faster.
  if (layout == Layout::planar && spatial == 1) layout = Layout::channels_last;
  Index lanes = block;
  if (layout != Layout::blocked) lanes = layout == Layout::planar ? 1 : channels;
  return {batch, channels, spatial, ceil_div(channels, lanes), lanes, layout, dtype};
}

bool suits_a_host(const Problem& problem, const Operands& call, Engine requested) {
  return requested == Engine::automatic && bytes(problem.shape) <= onednn::kMaxBytes &&
         choose_engine(problem, call, requested) == Engine::onednn;
}

Outcome forward(const Problem& problem, Forward call, Engine requested, onednn::Host* host) {
  check_operands(problem, call);
  require(call.input != nullptr, "input must have memory");
  require(!call.running_mean == !call.running_var, "running statistics come as a pair");
  require(!call.branch.problem || (call.residual && problem.activation <= Activation::relu),
          "a branch needs its input, and goes only before ReLU or no activation");
  require(!call.branch.problem || segments(*call.branch.problem) == segments(problem),
          "a branch must have the same segments");
  const Engine engine =
      call.output || host ? choose_engine(problem, call, requested) : Engine::simd;
  if (problem.source == Source::running && !call.statistics_given) {
    require(call.running_mean != nullptr, "running statistics must have memory");
    load_running_statistics(problem, call);
    call.statistics_given = true;
  }
  if (engine == Engine::simd) {
    if (call.output || !call.statistics_given) segmented::forward(problem, call);
  } else {
    if (!call.statistics_given) {
      // oneDNN's own statistics take two reads and are lost in rounding when the mean is large.
      Forward statistics_only = call;
      statistics_only.output = nullptr;
      simd::forward(problem, statistics_only);
    }
    onednn::forward(problem, call, host);
  }
  const bool updates = problem.source != Source::running && call.running_mean && call.count > 0;
  return {engine,
          updates ? segmented::update_running_statistics(problem, call) : segments(problem)};
}

Engine backward(const Problem& problem, const Backward& call, Engine requested,
                onednn::Host* host) {
  check_operands(problem, call);
  const bool constant = problem.source == Source::running && requested == Engine::simd &&
                        !call.grad_weight && !call.grad_bias && !call.sums;
  require(call.input || (constant && (call.relu_bits || problem.activation == Activation::none)),
          "input must have memory");
  require(call.grad_output != nullptr, "grad_output must have memory");
  require(!call.sums_given || call.sums, "given sums must have memory");
  require(!call.grad_residual || problem.activation != Activation::none || problem.shape.masked,
          "without an activation the residual's gradient is grad_output");
  const Engine engine = choose_engine(problem, call, requested);
  if (engine == Engine::simd) {
    segmented::backward(problem, call);
  } else if (!onednn::backward(problem, call, host)) {
    std::vector<double> sums(2 * problem.shape.channels);
    Backward in_steps = call;
    in_steps.sums = sums.data();
    onednn::gradient_sums(problem, in_steps);
    // oneDNN has no backward from given sums, so the last step is ours.
    in_steps.sums_given = true;
    if (host) in_steps.grad_input = host->allocate();
    if (in_steps.grad_input) simd::backward(problem, in_steps);
  }
  return engine;
}

void finish_gradient(const PreparedNorm& norm, const void* input, double* sums, void* gradient) {
  Problem problem = *norm.problem;
  problem.activation = Activation::none;
  Backward call;
  static_cast<Operands&>(call) = norm.operands;
  call.input = input;
  call.grad_output = call.grad_input = gradient;
  call.sums = sums;
  call.sums_given = true;
  segmented::backward(problem, call);
}

}  // namespace mkldnn_bn
