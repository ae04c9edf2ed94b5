// The plan of a depthwise convolution, as plan.h has it for a layer.
#include "stages.h"

#include <pybind11/stl.h>

#include <array>

#include "conv/depthwise/engine.h"
#include "names.h"
#include "plan.h"

namespace mkldnn_bn::python {
namespace {

using namespace py::literals;
using Pair = std::array<Index, 2>;

// The tensors must lie as planned. `layer`, unless None, is the state of the layer that comes
// first.
struct DepthwisePlan {
  depthwise::Problem problem;
  TensorSpec input;
  TensorSpec output;
  TensorSpec filter;
  TensorSpec bias;
  TensorSpec statistics;

  void check() const {
    const depthwise::Problem& p = problem;
    depthwise::check(p);
    const Index position = p.batch * p.channels * size_of(p.dtype);
    if (input.nbytes() != position * p.rows.length * p.columns.length ||
        output.nbytes() != position * p.rows.output * p.columns.output ||
        filter.nbytes() != p.channels * p.size * p.size * 4 || bias.nbytes() != p.channels * 4 ||
        statistics.nbytes() != (1 + 2 * p.channels) * 8) {
      throw py::value_error("the tensors of a plan must have the sizes of its problem");
    }
  }

  void find(depthwise::Operands& call, py::handle x, py::handle taps, NormState* layer) const {
    call.input = input.require(x);
    call.filter = filter.require(taps);
    call.threads = torch_threads();
    if (!layer) return;
    if (layer->channels() != problem.channels)
      throw py::value_error("the state has other channels");
    call.before.problem = &layer->plan().problem;
    layer->lend(call.before.operands);
  }

  // Returns the output, and with `measure` its count, means and biased variances.
  [[nodiscard]] py::tuple forward(py::handle x, py::handle taps, py::handle shifts,
                                  NormState* layer, bool measure) const {
    depthwise::Forward call;
    find(call, x, taps, layer);
    call.bias = shifts.is_none() ? nullptr : bias.require(shifts);
    const NewTensor result = output.make();
    const NewTensor row = measure ? statistics.make() : NewTensor{};
    call.output = result.data;
    call.statistics = static_cast<double*>(row.data);
    {
      const py::gil_scoped_release without_gil;
      depthwise::forward(problem, call);
    }
    return py::make_tuple(result.tensor, row.tensor);
  }

  // The gradients that `needs` asks for: of the input, the layer's weight and bias, the filter and
  // the convolution's bias. The layer's sums go into its state.
  [[nodiscard]] py::tuple backward(py::handle x, py::handle taps, py::handle grad_output,
                                   NormState* layer, std::array<bool, 5> needs) const {
    depthwise::Backward call;
    find(call, x, taps, layer);
    call.grad_output = output.require(grad_output);
    const TensorSpec* vector = layer ? &layer->plan().vector : nullptr;
    const std::array<const TensorSpec*, 5> specs{&input, vector, vector, &filter, &bias};
    const std::array<void**, 5> places{&call.grad_input, &call.layer.grad_weight,
                                       &call.layer.grad_bias, &call.grad_filter, &call.grad_bias};
    py::tuple results(specs.size());
    for (std::size_t i = 0; i < specs.size(); ++i) {
      const NewTensor gradient = needs[i] && specs[i] ? specs[i]->make() : NewTensor{};
      *places[i] = gradient.data;
      results[i] = gradient.tensor;
    }
    call.layer.sums = layer ? layer->row(NormState::kSums) : nullptr;
    {
      const py::gil_scoped_release without_gil;
      depthwise::backward(problem, call);
    }
    return results;
  }
};

}  // namespace

void bind_depthwise(py::module_& module) {
  using depthwise::Problem;
  using Spec = const TensorSpec&;
  py::class_<Problem>(module, "Depthwise")
      .def(py::init([](std::array<Index, 4> shape, Pair output, Pair padding, Index size,
                       Index stride, bool planar, const std::string& dtype) {
             const Problem problem{shape[0],
                                   shape[1],
                                   {shape[2], padding[0], output[0]},
                                   {shape[3], padding[1], output[1]},
                                   size,
                                   stride,
                                   planar,
                                   named<DType>(dtype)};
             depthwise::check(problem);
             return problem;
           }),
           py::kw_only(), "shape"_a, "output"_a, "padding"_a, "size"_a, "stride"_a, "planar"_a,
           "dtype"_a)
      .def("work_shares", [](const Problem& problem, int threads, bool backward) {
        return work_shares(problem, backward ? problem.rows.length : problem.rows.output, threads);
      });
  py::class_<DepthwisePlan>(module, "DepthwisePlan")
      .def(py::init([](const Problem& problem, Spec input, Spec output, Spec filter, Spec bias,
                       Spec statistics) {
             DepthwisePlan plan{problem, input, output, filter, bias, statistics};
             plan.check();
             return plan;
           }),
           "problem"_a, py::kw_only(), "input"_a, "output"_a, "filter"_a, "bias"_a, "statistics"_a)
      .def("forward", &DepthwisePlan::forward)
      .def("backward", &DepthwisePlan::backward);
}

}  // namespace mkldnn_bn::python
