// A stage's way to its kernels, as plan.h has it for a layer: one call in each direction, which
// also does the work of the norm before the stage.
#include "stages.h"

#include <pybind11/stl.h>

#include <array>

#include "fused/profiled.h"
#include "fused/widened.h"
#include "libtorch/profiler.h"
#include "norm/batch_norm.h"
#include "norm/channels.h"
#include "norm/segments.h"
#include "overrides/route.h"
#include "plan.h"

namespace mkldnn_bn::python {
namespace {

using namespace py::literals;

// Who adds what reaches a prologue's input through the batch's statistics.
enum class Closer : std::uint8_t {
  stage,     // this call, in a second pass
  producer,  // the stage that measured the input, from its moments' gradient
  ranks,     // the caller, once the ranks have shared the sums
};

// As in _core/call.py.
using Measure = int;
constexpr Measure kNoMoments = 0, kOfSamples = 2;

// The gradient of the moments that a state adopted, from its norm's sums.
void store_moments_gradient(const PreparedNorm& norm, const NormState& state, const double* sums,
                            double* to) {
  const Problem& problem = *norm.problem;
  const Index channels = problem.shape.channels, pooled = problem.shape.pooled;
  *to++ = 0;
  for (Index segment = 0; segment < segments(problem); ++segment) {
    const Operands own = of_segment(problem, norm.operands, segment);
    const Index start = segment * 2 * channels;
    for (Index first = 0; first < channels; first += pooled) {
      const GradientSums total = pooled_sums(problem.shape, own, sums + start, first);
      const double inverse = 1 / (own.statistics[channels + first] + problem.eps);
      const double share = -std::sqrt(inverse) / static_cast<double>(pooled);
      const double slope = share * inverse * total.centred;
      for (Index c = first; c < first + pooled; ++c) {
        const double distance = pooled > 1 ? state.moments.at(start + c) - own.statistics[c] : 0;
        to[start + c] = share * total.plain + distance * slope;
        to[start + channels + c] = slope / 2;
      }
    }
  }
}

// The parts of a concatenation, each with how it must lie.
using PartList = std::vector<std::pair<const TensorSpec*, py::object>>;

// The places in the records of _native/stages.py.
enum Leaf : std::uint8_t {
  kInput,
  kInputMoments,
  kNormWeight,
  kNormBias,
  kWeight,
  kBias,
  kGate,
  kResidual,
  kLeaves
};
enum Result : std::uint8_t { kOutput, kMoments, kActivated };

// Of the leaves.
struct Gradients {
  NewTensor input, moments, norm_weight, norm_bias, weight, bias, gate, residual;
};

// What backward makes for a prologue's norm. A gradient that is not needed is null.
struct NormGradients {
  const NormState* state = nullptr;  // null without a prologue
  Closer closer = Closer::stage;
  double* moments = nullptr;
  void* weight = nullptr;
  void* bias = nullptr;
};

// Its arguments are the records of _native/stages.py, or any tuples or lists like them.
struct StagePlan {
  fused::ProfiledStage stage;
  TensorSpec input;
  TensorSpec output;
  TensorSpec weight;
  TensorSpec bias;
  TensorSpec gate;
  // Those of the whole batch, and those of each sample.
  std::array<TensorSpec, 2> input_moments;
  std::array<TensorSpec, 2> moments;
  Index samples;
  py::object copy;  // for a Fitter

  void check() const {
    const auto fit = [&](const std::array<TensorSpec, 2>& specs, const fused::Image& image) {
      return specs[0].nbytes() == (1 + 2 * image.channels) * 8 &&
             specs[1].nbytes() == (1 + 2 * samples * image.channels) * 8;
    };
    const Index size = size_of(stage->input.dtype);
    if (input.nbytes() != bytes(stage->input) || output.nbytes() != bytes(stage->output) ||
        weight.nbytes() != stage->weights * size ||
        bias.nbytes() != stage->output.channels * size ||
        gate.nbytes() != samples * stage->input.channels * 4 || !fit(input_moments, stage->input) ||
        !fit(moments, stage->output)) {
      throw py::value_error("the tensors of a plan must have the sizes of its stage");
    }
  }

  // The input is a tensor, or a PartList, which is returned.
  PartList find_input(Fitter& find, py::handle x, fused::Operands& call) const {
    if (!py::isinstance<py::list>(x)) {
      call.input = find(input, x);
      return {};
    }
    constexpr Index kWidestVector = 16;
    auto parts = x.cast<PartList>();
    const Index channel_bytes = input.nbytes() / stage->input.channels;
    Index first = 0;
    for (const auto& [spec, tensor] : parts) {
      if (!spec || first % kWidestVector != 0 || spec->nbytes() == 0 || tensor.is_none()) break;
      call.parts.push_back({first, spec->nbytes() / channel_bytes, find(*spec, tensor)});
      first += call.parts.back().channels;
    }
    if (first != stage->input.channels || call.parts.size() != parts.size()) {
      throw py::value_error("the parts do not make up the input");
    }
    call.input = call.parts.front().data;
    return parts;
  }

  // The state may come from a plan with another activation.
  void lend(const Problem& problem, NormState& state, fused::Operands& call) const {
    if (state.channels() != stage->input.channels || problem.shape.channels != state.channels() ||
        problem.shape.masked || segments(problem) != segments(state.plan().problem) ||
        (segments(problem) != 1 && segments(problem) != samples)) {
      throw py::value_error("the state has other channels or segments");
    }
    call.prologue.problem = &problem;
    state.lend(call.prologue.operands);
  }

  // What both directions take. `norm` is None, or has the state of the prologue.
  PartList find_operands(Fitter& find, py::handle leaves, py::handle norm, py::handle slope,
                         fused::Operands& call) const {
    PartList parts = find_input(find, item_of(leaves, kInput), call);
    call.weight = find(weight, item_of(leaves, kWeight));
    if (!call.input || (stage->weights > 0 && !call.weight)) {
      throw py::value_error("a stage needs its input and its weight");
    }
    call.epilogue = slope.cast<std::optional<float>>();
    call.threads = libtorch::threads();
    if (norm.is_none()) return parts;
    call.gate = find(gate, item_of(leaves, kGate));
    const py::object plan = MKLDNN_BN_FIELD(MKLDNN_BN_FIELD(norm, plan), native);
    lend(plan.cast<const Plan&>().problem, MKLDNN_BN_FIELD(norm, state).cast<NormState&>(), call);
    return parts;
  }

  void check_residual(const fused::Operands& call) const {
    const Problem* norm = call.prologue.problem;
    if (!norm || !stage->takes_residual() || call.gate ||
        (norm->activation != Activation::none && norm->activation != Activation::relu)) {
      throw py::value_error("this stage and its prologue take no residual");
    }
  }

  // Returns the fields of `Results`.
  [[nodiscard]] py::tuple forward(py::handle leaves, py::handle norm, Measure measure,
                                  py::handle slope, Queue* queue) const {
    fused::Forward call;
    Fitter find(copy, queue);
    find_operands(find, leaves, norm, slope, call);
    call.bias = find(bias, item_of(leaves, kBias));
    call.residual = find(input, item_of(leaves, kResidual));
    if (call.residual) check_residual(call);
    const bool per_sample = measure == kOfSamples;
    const NewTensor result = output.create();
    const NewTensor row = measure == kNoMoments ? NewTensor{} : moments[per_sample].create();
    const NewTensor activated = call.residual ? input.create() : NewTensor{};
    call.output_segments = per_sample ? samples : 1;
    call.output = result.data;
    call.moments = static_cast<double*>(row.data);
    call.activated = activated.data;
    py::tuple results = py::make_tuple(result.tensor, row.tensor, activated.tensor);
    find.found.insert(find.found.end(), {results, borrowed(norm)});
    const auto kernels = [this, call] {
      stage.forward(call);
      return Index{0};
    };
    Queue::submit(queue, {kernels, {}, std::move(find.found)});
    return results;
  }

  // `forward`, as a call of `run`. `kind` is the `StageCall` of _stages/function.py, and `plan` its
  // first field. After the call's leaves come the parts of a concatenation.
  [[nodiscard]] py::tuple forward_in(Run& run, py::object kind, py::handle plan, py::handle given,
                                     py::handle norm, Measure measure, py::handle slope) const {
    const py::tuple results = forward(given, norm, measure, slope, &run);
    run.keep(plan);  // which owns this
    const py::handle none = Py_None;
    Tensors leaves(kLeaves);
    for (std::size_t i = 0; i < kLeaves; ++i) leaves[i] = item_of(given, i);
    if (py::isinstance<py::list>(leaves[kInput])) {
      for (const py::handle part : std::exchange(leaves[kInput], none))
        leaves.push_back(item_of(part, 1));
    }
    if (!run.needs_graph(leaves)) {
      run.flush();  // so that its input is not kept
      return results;
    }
    const py::handle result = item_of(results, kOutput), row = item_of(results, kMoments);
    const py::handle sum = item_of(results, kActivated);
    // An output that was not measured may be changed in place, and backward needs none.
    Tensors saved{leaves[kInput],
                  requires_grad(leaves[kNormWeight]) ? leaves[kNormWeight] : none,
                  leaves[kWeight],
                  leaves[kGate],
                  row.is_none() ? none : result,
                  sum};
    saved.insert(saved.end(), leaves.begin() + kLeaves, leaves.end());
    const bool differentiates_sum =
        !sum.is_none() &&
        run.needs_graph({leaves[kInput], leaves[kInputMoments], leaves[kNormWeight],
                         leaves[kNormBias], leaves[kResidual]});
    // The moments are not saved with those, since a hook may round them.
    const py::tuple fields =
        py::make_tuple(plan, norm, slope,
                       row.is_none() ? borrowed(row) : moments[measure == kOfSamples].alias(row));
    const auto enqueue = [this](py::handle own, const Call::Arguments& arguments, Queue& queue) {
      return enqueue_backward(own, arguments, queue);
    };
    run.add({std::move(kind), fields, input.nbytes(), enqueue}, leaves,
            {result, row, differentiates_sum ? sum : none}, saved, {kWeight, kBias + 1});
    if (!sum.is_none()) run.count_residual();
    // autograd then refuses it before any later layer updates its statistics.
    if (norm.is_none() && is_inference(leaves[kInput])) run.close();
    return results;
  }

  [[nodiscard]] py::object enqueue_backward(py::handle fields, const Call::Arguments& given,
                                            Queue& queue) const {
    const auto saved = [&](std::size_t i) { return item_of(given.saved, i); };
    const py::handle shortcut = item_of(given.incoming, kActivated), none = Py_None;
    const bool has_parts = given.needs.size() > kLeaves;
    if (has_parts || item_of(given.incoming, kOutput).is_none() || !input.has_strides_of(shortcut))
      return py::none();
    return backward(py::make_tuple(saved(0), none, saved(1), none, saved(2), none, saved(3), none),
                    py::make_tuple(saved(4), item_of(fields, 3), saved(5)), given.incoming,
                    given.needs, item_of(fields, 1), item_of(fields, 2), &queue);
  }

  void find_results(Fitter& find, py::handle results, py::handle incoming,
                    fused::Backward& call) const {
    call.grad_output = find(output, item_of(incoming, kOutput));
    call.output = find(output, item_of(results, kOutput));
    call.activated = find(input, item_of(results, kActivated));
    if (call.activated) {
      check_residual(call);
      call.grad_activated = find(input, item_of(incoming, kActivated));
    }
    if (const py::handle gradient = item_of(incoming, kMoments); !gradient.is_none()) {
      const bool per_sample = !moments[0].find(item_of(results, kMoments));
      const TensorSpec& row = moments[per_sample];
      call.output_segments = per_sample ? samples : 1;
      call.moments = static_cast<double*>(row.require(item_of(results, kMoments)));
      call.grad_moments = static_cast<double*>(find(row, gradient));
    }
    if (!call.grad_output || ((call.grad_moments || call.epilogue) && !call.output)) {
      throw py::value_error("backward needs the output's gradient, and a measured output");
    }
  }

  // Returns the gradients that `needs` asks for, as the fields of `Leaves`. That of a concatenation
  // is a list. With Closer::ranks, the norm's sums stand in for the moments' gradient.
  [[nodiscard]] py::tuple backward(py::handle leaves, py::handle results, py::handle incoming,
                                   py::handle needs, py::handle norm, py::handle slope,
                                   Queue* queue) const {
    fused::Backward call;
    Fitter find(copy, queue);
    const PartList parts = find_operands(find, leaves, norm, slope, call);
    find_results(find, results, incoming, call);
    const auto make = [](py::handle needed, const TensorSpec& spec) {
      return is_true(needed) ? spec.create() : NewTensor{};
    };
    Gradients made;
    if (is_true(item_of(needs, kInput))) {
      made.input = parts.empty() ? input.create() : make_parts(parts, call);
    }
    made.weight = make(item_of(needs, kWeight), weight);
    made.bias = make(item_of(needs, kBias), bias);
    if (call.gate) made.gate = make(item_of(needs, kGate), gate);
    if (call.activated) made.residual = make(item_of(needs, kResidual), input);
    call.grad_input = made.input.data;
    call.grad_weight = made.weight.data;
    call.grad_bias = made.bias.data;
    call.grad_gate = made.gate.data;
    call.grad_residual = made.residual.data;
    NormGradients of_norm;
    if (!norm.is_none()) {
      const auto& state = MKLDNN_BN_FIELD(norm, state).cast<const NormState&>();
      const TensorSpec& row = input_moments[call.input_segments() > 1];
      made.moments = make(item_of(needs, kInputMoments), row);
      made.norm_weight = make(item_of(needs, kNormWeight), state.plan().vector);
      made.norm_bias = make(item_of(needs, kNormBias), state.plan().vector);
      of_norm = {&state, MKLDNN_BN_FIELD(norm, closer).cast<Closer>(),
                 static_cast<double*>(made.moments.data), made.norm_weight.data,
                 made.norm_bias.data};
    }
    py::tuple gradients = py::make_tuple(
        made.input.tensor, made.moments.tensor, made.norm_weight.tensor, made.norm_bias.tensor,
        made.weight.tensor, made.bias.tensor, made.gate.tensor, made.residual.tensor);
    find.found.insert(find.found.end(), {gradients, borrowed(item_of(results, kMoments))});
    const auto kernels = [this, call, of_norm] {
      of_norm.state ? run_with_norm(call, of_norm) : stage.backward(call);
      return Index{0};
    };
    Queue::submit(queue, {kernels, {}, std::move(find.found)});
    return gradients;
  }

  static NewTensor make_parts(const PartList& parts, fused::Backward& call) {
    NewTensor result;
    py::list tensors;
    call.grad_parts = call.parts;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const NewTensor part = parts[i].first->create();
      tensors.append(part.tensor);
      call.grad_parts[i].data = part.data;
      if (i == 0) result.data = part.data;
    }
    result.tensor = std::move(tensors);
    return result;
  }

  void run_with_norm(fused::Backward call, const NormGradients& made) const {
    const NormState& state = *made.state;
    const Closer closer = made.closer;
    const Problem& problem = state.plan().problem;
    const bool constant = problem.source == Source::running;
    const bool finishes = call.grad_input && !constant && closer == Closer::stage;
    if (finishes && !call.parts.empty()) {
      throw std::invalid_argument("a concatenation's gradient is finished by its parts");
    }
    std::vector<double> sums(2 * segments(problem) * state.channels());
    const bool needs_sums =
        (call.grad_input && !constant) || made.moments || made.weight || made.bias;
    call.sums = needs_sums ? sums.data() : nullptr;
    call.scaled = constant || closer == Closer::producer;
    stage.backward(call);

    segmented::store_parameter_gradients(call.prologue, sums.data(), made.weight, made.bias);
    if (made.moments && closer == Closer::ranks) {
      made.moments[0] = 0;
      std::copy(sums.begin(), sums.end(), made.moments + 1);
    } else if (made.moments) {
      store_moments_gradient(call.prologue, state, sums.data(), made.moments);
    }
    if (finishes) {
      const libtorch::Event event(libtorch::kNormBackward);
      finish_gradient(call.prologue, call.input, sums.data(), call.grad_input);
    }
  }
};

}  // namespace

void bind_stages(py::module_& module) {
  using Shared = std::shared_ptr<fused::Stage>;
  using Spec = const TensorSpec&;
  using Specs = const std::pair<TensorSpec, TensorSpec>&;
  py::class_<fused::Timing>(module, "Timing")
      .def_readonly("input", &fused::Timing::input)
      .def_readonly("weight", &fused::Timing::weight)
      .def_readonly("seconds", &fused::Timing::seconds);
  module.def("time_stages", fused::time_calls);
  py::enum_<Closer>(module, "Closer")
      .value("stage", Closer::stage)
      .value("producer", Closer::producer)
      .value("ranks", Closer::ranks);
  py::class_<StagePlan>(module, "StagePlan")
      .def(py::init([](Shared stage, const std::string& name, Spec input, Spec output, Spec weight,
                       Spec bias, Spec gate, Specs input_moments, Specs moments, Index samples,
                       py::object copy) {
             StagePlan plan{{fused::with_own_dtype_for_parameters(std::move(stage)), name,
                             input.shape(), weight.shape()},
                            input,
                            output,
                            weight,
                            bias,
                            gate,
                            {input_moments.first, input_moments.second},
                            {moments.first, moments.second},
                            samples,
                            std::move(copy)};
             plan.check();
             return plan;
           }),
           "stage"_a.none(false), "name"_a, py::kw_only(), "input"_a, "output"_a, "weight"_a,
           "bias"_a, "gate"_a, "input_moments"_a, "moments"_a, "samples"_a, "copy"_a)
      .def("route",
           [](const StagePlan& plan, bool backward) {
             return overrides::convolution_route(
                 plan.stage, {plan.input, plan.output, plan.weight, plan.bias}, backward);
           })
      .def("forward",
           [](const StagePlan& plan, py::handle leaves, Measure measure) {
             return plan.forward(leaves, Py_None, measure, Py_None, nullptr);
           })
      .def("forward_in", &StagePlan::forward_in)
      .def("backward",
           [](const StagePlan& plan, py::handle leaves, py::handle results, py::handle incoming,
              py::handle needs, py::handle norm, py::handle slope) {
             return plan.backward(leaves, results, incoming, needs, norm, slope, nullptr);
           });
}

}  // namespace mkldnn_bn::python
