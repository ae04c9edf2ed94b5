// The Python binding. mkldnn_bn/_C.pyi lists what it offers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/dispatch.h"
#include "libtorch/profiler.h"
#include "memory/arena.h"
#include "memory/headroom.h"
#include "memory/torch_allocator.h"
#include "names.h"
#include "norm/batch_norm.h"
#include "norm/engine.h"
#include "norm/reorder.h"
#include "norm/segments.h"
#include "onednn/engine.h"
#include "overrides.h"
#include "plan.h"
#include "stages.h"

namespace mkldnn_bn::python {
namespace {

using namespace py::literals;
using Text = const std::string&;
using Reduction = std::tuple<Index, Index, bool, bool>;  // that of _core/call.py, and masked

py::object reorder(py::handle tensor, const Shape& from, const TensorSpec& source, const Shape& to,
                   const TensorSpec& target) {
  if (source.nbytes() != bytes(from) || target.nbytes() != bytes(to) || from.batch != to.batch ||
      from.channels != to.channels || from.spatial != to.spatial || from.dtype != to.dtype ||
      (from.layout == Layout::blocked) == (to.layout == Layout::blocked)) {
    throw py::value_error("a reorder goes between the dense and blocked forms of one tensor");
  }
  const void* data = source.require(tensor);
  const NewTensor result = target.create();
  const int threads = libtorch::threads();
  {
    const py::gil_scoped_release without_gil;
    const libtorch::Event event("mkldnn_bn::reorder");
    simd::reorder(from, data, to, result.data, threads);
  }
  return result.tensor;
}

void bind_tensors(py::module_& module) {
  module.def("use_torch", use_torch);
  module.def("outline_of", outline_of);
  module.def("use_profiler", [](Text library) { libtorch::load_profiler(Symbols(library)); });
  py::class_<TensorSpec>(module, "TensorSpec")
      .def(py::init<std::vector<Index>, std::vector<Index>, Text>())
      .def("fits", [](const TensorSpec& spec, py::handle t) { return spec.find(t).has_value(); })
      .def("make", [](const TensorSpec& spec) { return spec.create().tensor; });
  py::class_<Box>(module, "Box")
      .def_readonly("size", &Box::size)
      .def_readonly("stride", &Box::stride)
      .def_readonly("offset", &Box::offset);
  py::class_<Share>(module, "Share")
      .def_readonly("work", &Share::work)
      .def_readonly("writes", &Share::writes)
      .def_readonly("has_shared_products", &Share::has_shared_products);
  py::class_<Shape>(module, "Shape")
      .def(py::init([](Index batch, Index channels, Index spatial, Text layout, Index block,
                       Text dtype) {
             return make_shape(batch, channels, spatial, named<Layout>(layout), block,
                               named<DType>(dtype));
           }),
           py::kw_only(), "batch"_a, "channels"_a, "spatial"_a, "layout"_a, "block"_a, "dtype"_a)
      .def("chunks", simd::chunks)
      .def("split", simd::split);
  module.def("reorder", reorder);
}

template <SumsUse Kind>
py::object backward(NormState& state, py::handle saved, py::handle grad_output, py::handle needs,
                    py::handle make) {
  return state.backward(saved, grad_output, needs, Kind, make, nullptr);
}

void bind_plans(py::module_& module) {
  py::class_<Problem>(module, "Problem")
      .def(py::init([](Shape shape, Text vector_dtype, Text activation, double parameter,
                       Text source, double eps, const Reduction& reduction) {
             const auto [segment, pooled, averaged, masked] = reduction;
             const bool own = source == "batch" && !masked;
             if (segment < 0 || pooled < 1 || shape.channels % pooled != 0 ||
                 (segment > 0 && !own) ||
                 (pooled > 1 && (segment != 1 || shape.layout == Layout::blocked))) {
               throw py::value_error("the kernels have no such reduction");
             }
             shape.pooled = pooled;
             shape.masked = masked;
             return Problem{shape,
                            named<DType>(vector_dtype),
                            named<Activation>(activation),
                            parameter,
                            named<Source>(source),
                            eps,
                            segment,
                            averaged};
           }),
           "shape"_a, py::kw_only(), "vector_dtype"_a, "activation"_a, "parameter"_a, "source"_a,
           "eps"_a, "reduction"_a)
      .def("relu_bits_bytes", segmented::relu_bits_bytes);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init([](const Problem& problem, Text engine, const TensorSpec& data,
                       const TensorSpec& vector, const TensorSpec& relu_bits) {
             return std::make_shared<Plan>(problem, named<Engine>(engine), data, vector, relu_bits);
           }),
           "problem"_a, py::kw_only(), "engine"_a, "data"_a, "vector"_a, "relu_bits"_a)
      .def("forward", &Plan::forward)
      .def("prepare", &Plan::prepare)
      .def("finish", &Plan::finish);
  py::class_<NormState>(module, "NormState", py::buffer_protocol())
      .def(py::init<std::shared_ptr<Plan>>())
      .def(py::init<std::shared_ptr<Plan>, const NormState&>())
      .def_buffer([](NormState& state) {
        return py::buffer_info(state.row(NormState::kParameters), state.size());
      })
      .def_property_readonly("engine", [](const NormState& state) { return name_of(state.engine); })
      .def_property_readonly("eps", [](const NormState& state) { return state.plan().problem.eps; })
      .def_readonly("count", &NormState::count)
      .def_property_readonly("channels", &NormState::channels)
      .def("restrict_to", &NormState::restrict_to)
      .def("measure", &NormState::measure)
      .def("merge", &NormState::merge)
      .def("finish_gradient", &NormState::finish_gradient)
      .def("backward", backward<SumsUse::own>)
      .def("backward_to_sums", backward<SumsUse::to_share>)
      .def("backward_from_sums", backward<SumsUse::shared>);
  module.def("add_norm", add_norm);
  module.attr("ACTIVATIONS") = names(Activation{});
  module.attr("TABLE_ROWS") =
      py::dict("statistics"_a = +NormState::kStatistics, "parameters"_a = +NormState::kParameters,
               "sums"_a = +NormState::kSums, "slopes"_a = +NormState::kSlopes);
}

void set_out_of_memory(Index nbytes) {
  const std::string message = "mkldnn_bn could not allocate " + std::to_string(nbytes) +
                              " bytes, even without idle memory.";
  py::set_error(py::module_::import("torch").attr("OutOfMemoryError"), message.c_str());
}

// Calls `make`, which has torch allocate `nbytes`, with the arena under it.
py::object in_arena(const py::object& make, Index nbytes) {
  try {
    const torch_allocator::Scope scope;
    return make();
  } catch (const py::error_already_set& error) {
    const std::string text = py::str(error.value());
    if (!error.matches(PyExc_RuntimeError) || text.find("allocate") == std::string::npos) throw;
    throw libtorch::OutOfMemory(nbytes);
  }
}

void bind_arena(py::module_& module) {
  module.def("arena_state", [] {
    const arena::State state = arena::state();
    return std::tuple(state.live_bytes, state.idle_bytes, state.limit_bytes);
  });
  module.def("set_arena_limit", arena::set_limit);
  module.def("empty_arena", arena::empty);
  module.def("drain_arena", arena::drain);
  module.def("headroom", [](const std::string& root, std::uint64_t offered) {
    const Headroom headroom = read_headroom(offered, root);
    return std::pair(headroom.total, headroom.available);
  });
  module.def("install_allocator", torch_allocator::install);
  module.def("serve_everything", torch_allocator::serve_everything);
  module.def("in_arena", in_arena);
  module.attr("ARENA_MIN_BYTES") = arena::kMinBytes;
}

}  // namespace
}  // namespace mkldnn_bn::python

PYBIND11_MODULE(_C, module) {
  using namespace mkldnn_bn;
  // As torch raises for a tensor, so that callers who retry with a smaller batch catch both.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  pybind11::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const libtorch::OutOfMemory& failure) {
      python::set_out_of_memory(failure.nbytes);
    } catch (const std::bad_alloc&) {
      PyErr_SetString(PyExc_RuntimeError, "mkldnn_bn: can't allocate memory for its scratch space");
    }
  });
  python::bind_tensors(module);
  python::bind_runs(module);
  python::bind_plans(module);
  python::bind_overrides(module);
  python::bind_back_ends(module);
  python::bind_stages(module);
  python::bind_arena(module);
  module.def("available_isas", simd::available_isas);
  module.def("current_isa", simd::current_isa);
  module.def("lanes", &simd::lanes);
  module.def("select_isa", simd::select_isa);
  module.def("configure_onednn", onednn::configure);
  module.def("onednn_version", onednn::version);
  module.def("cached_primitives", onednn::cached_primitives);
  module.attr("PRIMITIVE_CACHE_CAPACITY") = onednn::kCacheCapacity;
}
