// Makes the kernels of each kind of stage.
#include <pybind11/stl.h>

#include <array>

#include "conv/dense/stage.h"
#include "conv/depthwise/stage.h"
#include "names.h"
#include "pool/stage.h"
#include "stages.h"
#include "tensors.h"

namespace mkldnn_bn::python {
namespace {

using namespace py::literals;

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

void bind_back_ends(py::module_& module) {
  using fused::Stage;
  using Shared = std::shared_ptr<Stage>;
  using Sizes = const std::vector<Index>&;
  using Planar = std::array<bool, 2>;  // the input, and the output
  py::class_<Stage, Shared>(module, "Stage")
      .def("split", &Stage::split)
      .def_property_readonly("takes_residual", &Stage::takes_residual);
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
      .def(py::init([](Sizes shape, Sizes outputs, Planar planar, const std::string& dtype,
                       Index groups, Sizes size, Sizes stride, Sizes dilation, Sizes padding,
                       bool transposed, bool channels_last, double handicap) {
             const fused::Image input = image_of(shape, planar[0], dtype);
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
           "input"_a, "output"_a, "planar"_a, "dtype"_a, py::kw_only(), "groups"_a, "size"_a,
           "stride"_a, "dilation"_a, "padding"_a, "transposed"_a, "channels_last"_a, "handicap"_a)
      .def_property_readonly("transforms", &dense::Stage::transforms)
      .def_property_readonly("has_separate_groups", &dense::Stage::has_separate_groups)
      .def_property_readonly("cycles", &dense::Stage::cycles);
  module.def(
      "pool_stage",
      [](Sizes input, Sizes output, Planar planar, const std::string& dtype, Sizes size,
         Sizes stride, Sizes padding, bool maximum, bool counts_padding) {
        const auto axis = [&](int i) {
          return pool::Axis{on_three_axes(size)[i],       on_three_axes(stride)[i],
                            on_three_axes(padding, 0)[i], sides_of(input)[i],
                            sides_of(output)[i],          counts_padding};
        };
        return Shared(pool::make_stage(image_of(input, planar[0], dtype), planar[1],
                                       {axis(0), axis(1), axis(2)}, maximum));
      },
      "input"_a, "output"_a, "planar"_a, "dtype"_a, py::kw_only(), "size"_a, "stride"_a,
      "padding"_a, "maximum"_a, "counts_padding"_a);
}

}  // namespace mkldnn_bn::python
