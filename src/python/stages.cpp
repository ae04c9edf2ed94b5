// A stage's way to its kernels, as plan.h has it for a layer: one call in each direction, which
// also does the work of the norm before the stage.
#include "stages.h"

#include <pybind11/stl.h>

#include <array>

#include "conv/dense/stage.h"
#include "conv/depthwise/stage.h"
#include "names.h"
#include "norm/batch_norm.h"
#include "norm/channels.h"
#include "norm/segments.h"
#include "plan.h"
#include "pool/stage.h"

namespace mkldnn_bn::python {
namespace {

using namespace py::literals;

// Who adds what reaches a prologue's input through the batch's statistics.
enum class Closer : std::uint8_t {
  stage,     // this call, in a second pass
  producer,  // the stage that measured the input, from its moments' gradient
  ranks,     // the caller, once the ranks have shared the sums
};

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

constexpr std::size_t kGradients = 7;

struct StagePlan {
  std::shared_ptr<const fused::Stage> stage;
  TensorSpec input;
  TensorSpec output;
  TensorSpec weight;
  TensorSpec bias;
  TensorSpec gate;
  // Those of the whole batch, and those of each sample.
  std::array<TensorSpec, 2> input_moments;
  std::array<TensorSpec, 2> moments;
  Index samples;

  void check() const {
    const auto fit = [&](const std::array<TensorSpec, 2>& specs, const fused::Image& image) {
      return specs[0].nbytes() == (1 + 2 * image.channels) * 8 &&
             specs[1].nbytes() == (1 + 2 * samples * image.channels) * 8;
    };
    if (input.nbytes() != bytes(stage->input) || output.nbytes() != bytes(stage->output) ||
        weight.nbytes() != stage->weights * 4 || bias.nbytes() != stage->output.channels * 4 ||
        gate.nbytes() != samples * stage->input.channels * 4 || !fit(input_moments, stage->input) ||
        !fit(moments, stage->output)) {
      throw py::value_error("the tensors of a plan must have the sizes of its stage");
    }
  }

  [[nodiscard]] bool lacks_weight(const fused::Operands& call) const {
    return stage->weights > 0 && !call.weight;
  }

  // `x` is a tensor, or a PartList, which is returned.
  PartList find_input(Finder& find, py::handle x, fused::Operands& call) const {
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

  void lend(NormState& state, fused::Operands& call) const {
    if (const Problem& problem = state.plan().problem;
        state.channels() != stage->input.channels || problem.shape.masked ||
        (segments(problem) != 1 && segments(problem) != samples)) {
      throw py::value_error("the state has other channels or segments");
    }
    call.prologue.problem = &state.plan().problem;
    state.lend(call.prologue.operands);
  }

  // `measure` is 0, 1 for the batch's moments, or 2 for each sample's. `norm`, unless None, is the
  // prologue: (plan, operands, options, state, gate). Without a state, this call prepares one.
  // Returns (output, moments, state), or None, having changed nothing, if a tensor does not lie as
  // planned.
  [[nodiscard]] py::object forward(py::handle x, py::handle w, py::handle b, Index measure,
                                   const std::optional<py::tuple>& norm,
                                   std::optional<float> epilogue) const {
    fused::Forward call;
    call.epilogue = epilogue;
    Finder find;
    find_input(find, x, call);
    if (norm) call.gate = find(gate, (*norm)[4]);
    call.weight = find(weight, w);
    call.bias = find(bias, b);
    if (!find.found || !call.input || lacks_weight(call)) return py::none();
    const NewTensor result = output.make();
    const NewTensor row = measure ? moments[measure > 1].make() : NewTensor{};
    call.output_segments = measure > 1 ? samples : 1;
    call.output = result.data;
    call.moments = static_cast<double*>(row.data);
    call.threads = torch_threads();
    py::object state = py::none();
    if (norm) {
      const auto plan = (*norm)[0].cast<std::shared_ptr<Plan>>();
      state = (*norm)[3].is_none() ? plan->prepare((*norm)[1], (*norm)[2], py::none())
                                   : py::cast(NormState(plan, (*norm)[3].cast<NormState&>()));
      if (state.is_none()) return state;
      lend(state.cast<NormState&>(), call);
    }
    {
      const py::gil_scoped_release without_gil;
      stage->forward(call);
    }
    return py::make_tuple(result.tensor, row.tensor, state);
  }

  // `saved` is (input, weight, output, moments, gate), and `incoming` the gradients of the output
  // and the moments. Returns those that `needs` asks for: of the input, its moments, the norm's
  // weight and bias, the stage's, and the gate. That of a concatenation is a list. With
  // Closer::ranks, the norm's sums stand in for the moments' gradient.
  [[nodiscard]] py::object backward(const std::array<py::object, 5>& saved,
                                    const std::array<py::object, 2>& incoming, NormState* state,
                                    Closer closer, const std::array<bool, kGradients>& needs,
                                    std::optional<float> epilogue) const {
    fused::Backward call;
    call.epilogue = epilogue;
    Finder find;
    const PartList parts = find_input(find, saved[0], call);
    if (state) call.gate = find(gate, saved[4]);
    call.weight = find(weight, saved[1]);
    call.grad_output = find(output, incoming[0]);
    if (!incoming[1].is_none() || epilogue) {
      call.output = output.find(saved[2]).value_or(nullptr);
      if (!call.output) return py::none();
    }
    if (!incoming[1].is_none()) {
      const bool per_sample = !moments[0].find(incoming[1]);
      call.output_segments = per_sample ? samples : 1;
      call.moments = static_cast<double*>(moments[per_sample].find(saved[3]).value_or(nullptr));
      call.grad_moments = static_cast<double*>(moments[per_sample].require(incoming[1]));
      if (!call.moments) return py::none();
    }
    if (!find.found || !call.input || lacks_weight(call) || !call.grad_output) return py::none();

    const TensorSpec* vector = state ? &state->plan().vector : nullptr;
    const TensorSpec* row = state ? &input_moments[segments(state->plan().problem) > 1] : nullptr;
    const std::array<const TensorSpec*, kGradients> specs{
        parts.empty() ? &input : nullptr, row, vector, vector, &weight, &bias,
        call.gate ? &gate : nullptr};
    std::array<NewTensor, kGradients> made;
    for (std::size_t i = 0; i < specs.size(); ++i) {
      if (needs[i] && specs[i]) made[i] = specs[i]->make();
    }
    if (needs[0] && !parts.empty()) made[0] = make_parts(parts, call);
    call.grad_input = made[0].data;
    call.grad_gate = made[6].data;
    call.grad_weight = made[4].data;
    call.grad_bias = made[5].data;
    call.threads = torch_threads();
    if (state) lend(*state, call);
    {
      const py::gil_scoped_release without_gil;
      if (state) {
        run_with_norm(call, *state, closer, made);
      } else {
        stage->backward(call);
      }
    }
    py::tuple results(made.size());
    for (std::size_t i = 0; i < made.size(); ++i) results[i] = made[i].tensor;
    return std::move(results);
  }

  static NewTensor make_parts(const PartList& parts, fused::Backward& call) {
    NewTensor result;
    py::list tensors;
    call.grad_parts = call.parts;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const NewTensor part = parts[i].first->make();
      tensors.append(part.tensor);
      call.grad_parts[i].data = part.data;
      if (i == 0) result.data = part.data;
    }
    result.tensor = std::move(tensors);
    return result;
  }

  void run_with_norm(fused::Backward& call, NormState& state, Closer closer,
                     const std::array<NewTensor, kGradients>& made) const {
    const Problem& problem = state.plan().problem;
    const bool constant = problem.source == Source::running;
    const bool finishes = call.grad_input && !constant && closer == Closer::stage;
    if (finishes && !call.parts.empty()) {
      throw std::invalid_argument("a concatenation's gradient is finished by its parts");
    }
    std::vector<double> sums(2 * segments(problem) * state.channels());
    const bool needs_sums =
        (made[0].data && !constant) || made[1].data || made[2].data || made[3].data;
    call.sums = needs_sums ? sums.data() : nullptr;
    call.scaled = constant || closer == Closer::producer;
    stage->backward(call);

    segmented::store_parameter_gradients(call.prologue, sums.data(), made[2].data, made[3].data);
    if (auto* row = static_cast<double*>(made[1].data); row && closer == Closer::ranks) {
      row[0] = 0;
      std::copy(sums.begin(), sums.end(), row + 1);
    } else if (row) {
      store_moments_gradient(call.prologue, state, sums.data(), row);
    }
    if (finishes) {
      finish_gradient(call.prologue, call.input, sums.data(), call.grad_input);
    }
  }
};

// A signal is an image of one row, and an image a volume of one plane.
std::array<Index, 3> on_three_axes(const std::vector<Index>& values, Index missing = 1) {
  if (values.empty() || values.size() > 3) throw py::value_error("a stage has 1 to 3 axes");
  std::array<Index, 3> all{missing, missing, missing};
  std::copy_backward(values.begin(), values.end(), all.end());
  return all;
}

std::array<Index, 3> sides_of(const std::vector<Index>& shape) {
  if (shape.size() < 3) throw py::value_error("a stage has 1 to 3 axes");
  return on_three_axes({shape.begin() + 2, shape.end()});
}

fused::Image image_of(const std::vector<Index>& shape, bool planar, const std::string& dtype) {
  const auto [planes, rows, columns] = sides_of(shape);
  return {shape[0], shape[1], planes * rows, columns, planar, named<DType>(dtype)};
}

}  // namespace

void bind_stages(py::module_& module) {
  using fused::Stage;
  using Shared = std::shared_ptr<Stage>;
  using Sizes = const std::vector<Index>&;
  using Planar = std::array<bool, 2>;  // the input, and the output
  using Spec = const TensorSpec&;
  using Specs = const std::pair<TensorSpec, TensorSpec>&;
  py::class_<Stage, Shared>(module, "Stage").def("split", &Stage::split);
  module.def(
      "depthwise_stage",
      [](Sizes input, Sizes output, Planar planar, const std::string& dtype, Sizes size,
         Sizes stride, Sizes dilation, Sizes padding) {
        const auto axis = [&](int i) {
          return depthwise::Axis{on_three_axes(size)[i], on_three_axes(stride)[i],
                                 on_three_axes(dilation)[i], on_three_axes(padding, 0)[i]};
        };
        return Shared(depthwise::make_stage(image_of(input, planar[0], dtype),
                                            image_of(output, planar[1], dtype),
                                            {axis(1), axis(2)}));
      },
      "input"_a, "output"_a, "planar"_a, "dtype"_a, py::kw_only(), "size"_a, "stride"_a,
      "dilation"_a, "padding"_a);
  py::class_<dense::Stage, Stage, std::shared_ptr<dense::Stage>>(module, "DenseStage")
      .def(py::init([](Sizes shape, Sizes outputs, Planar planar, Index groups, Sizes size,
                       Sizes stride, Sizes dilation, Sizes padding, bool transposed,
                       bool channels_last, double handicap) {
             const fused::Image input = image_of(shape, planar[0], "float32");
             const dense::Filter filter{outputs.at(1),
                                        groups,
                                        on_three_axes(size),
                                        on_three_axes(stride),
                                        on_three_axes(dilation),
                                        on_three_axes(padding, 0),
                                        transposed,
                                        channels_last};
             return dense::make_stage(input, planar[1], sides_of(shape), sides_of(outputs), filter,
                                      handicap);
           }),
           "input"_a, "output"_a, "planar"_a, py::kw_only(), "groups"_a, "size"_a, "stride"_a,
           "dilation"_a, "padding"_a, "transposed"_a, "channels_last"_a, "handicap"_a)
      .def_property_readonly("transforms", &dense::Stage::transforms)
      .def_property_readonly("cycles", &dense::Stage::cycles);
  module.def(
      "pool_stage",
      [](Sizes input, Sizes output, Planar planar, Sizes size, Sizes stride, Sizes padding,
         bool maximum, bool counts_padding) {
        const auto axis = [&](int i) {
          return pool::Axis{on_three_axes(size)[i],       on_three_axes(stride)[i],
                            on_three_axes(padding, 0)[i], sides_of(input)[i],
                            sides_of(output)[i],          counts_padding};
        };
        return Shared(pool::make_stage(image_of(input, planar[0], "float32"), planar[1],
                                       {axis(0), axis(1), axis(2)}, maximum));
      },
      "input"_a, "output"_a, "planar"_a, py::kw_only(), "size"_a, "stride"_a, "padding"_a,
      "maximum"_a, "counts_padding"_a);
  py::enum_<Closer>(module, "Closer")
      .value("stage", Closer::stage)
      .value("producer", Closer::producer)
      .value("ranks", Closer::ranks);
  py::class_<StagePlan>(module, "StagePlan")
      .def(py::init([](Shared stage, Spec input, Spec output, Spec weight, Spec bias, Spec gate,
                       Specs input_moments, Specs moments, Index samples) {
             StagePlan plan{std::move(stage),
                            input,
                            output,
                            weight,
                            bias,
                            gate,
                            {input_moments.first, input_moments.second},
                            {moments.first, moments.second},
                            samples};
             plan.check();
             return plan;
           }),
           "stage"_a.none(false), py::kw_only(), "input"_a, "output"_a, "weight"_a, "bias"_a,
           "gate"_a, "input_moments"_a, "moments"_a, "samples"_a)
      .def("forward", &StagePlan::forward)
      .def("backward", &StagePlan::backward);
}

}  // namespace mkldnn_bn::python
