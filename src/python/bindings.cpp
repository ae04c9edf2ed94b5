// The Python binding. Tensors arrive as addresses, which mkldnn_bn/_native has checked against
// the problem; 0 stands for an absent tensor. Enumerations arrive as their integer values.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "dlpack_abi.h"
#include "norm/batch_norm.h"
#include "norm/channels.h"
#include "onednn/engine.h"
#include "runtime/arena.h"
#include "runtime/headroom.h"
#include "runtime/torch_allocator.h"
#include "simd/dispatch.h"
#include "simd/engine.h"
#include "simd/reorder.h"

namespace py = pybind11;

namespace mkldnn_bn {
namespace {

using Address = std::uintptr_t;
// input, residual, weight, bias, mask, statistics
using OperandAddresses = std::array<Address, 6>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class Enum>
Enum to_enum(int value, Enum last) {
  if (value < 0 || value > static_cast<int>(last)) throw py::value_error("unknown option code");
  return static_cast<Enum>(value);
}

template <class Call>
Call make_call(const OperandAddresses& operands, double count, int threads) {
  Call call;
  call.input = pointer(operands[0]);
  call.residual = pointer(operands[1]);
  call.weight = pointer(operands[2]);
  call.bias = pointer(operands[3]);
  call.mask = pointer(operands[4]);
  call.statistics = pointer<double>(operands[5]);
  call.count = count;
  call.threads = threads;
  return call;
}

std::pair<int, bool> run_forward(const Problem& problem, const OperandAddresses& operands,
                                 const std::array<Address, 3>& results, double count,
                                 double momentum, bool skip_nonfinite, int engine, int threads) {
  auto call = make_call<Forward>(operands, count, threads);
  call.output = pointer(results[0]);
  call.running_mean = pointer(results[1]);
  call.running_var = pointer(results[2]);
  call.momentum = momentum;
  call.skip_nonfinite = skip_nonfinite;
  const Outcome outcome = forward(problem, call, to_enum(engine, Engine::onednn));
  return {static_cast<int>(outcome.engine), outcome.accepted};
}

int run_backward(const Problem& problem, const OperandAddresses& operands,
                 const std::array<Address, 6>& gradients, double count, bool sums_given, int engine,
                 int threads) {
  auto call = make_call<Backward>(operands, count, threads);
  call.grad_output = pointer(gradients[0]);
  call.grad_input = pointer(gradients[1]);
  call.grad_residual = pointer(gradients[2]);
  call.grad_weight = pointer(gradients[3]);
  call.grad_bias = pointer(gradients[4]);
  call.sums = pointer<double>(gradients[5]);
  call.sums_given = sums_given;
  return static_cast<int>(backward(problem, call, to_enum(engine, Engine::onednn)));
}

void run_statistics(const Shape& shape, Address input, Address statistics, int threads) {
  if (!input || !statistics) throw py::value_error("input and statistics must have memory");
  simd::forward({shape}, make_call<Forward>({input, 0, 0, 0, 0, statistics}, 0, threads));
}

double run_merge(Address rows, Index parts, Index stride, Index channels, Address statistics) {
  if (!rows || !statistics) throw py::value_error("rows and statistics must have memory");
  return merge_statistics(pointer<double>(rows), parts, stride, channels,
                          pointer<double>(statistics));
}

bool run_update(const Problem& problem, const std::array<Address, 3>& vectors, double count,
                double momentum, bool skip_nonfinite) {
  if (!vectors[0] || !vectors[1] || !vectors[2]) throw py::value_error("vectors must have memory");
  auto call = make_call<Forward>({0, 0, 0, 0, 0, vectors[0]}, count, 1);
  call.running_mean = pointer(vectors[1]);
  call.running_var = pointer(vectors[2]);
  call.momentum = momentum;
  call.skip_nonfinite = skip_nonfinite;
  return update_running_statistics(problem, call);
}

void run_reorder(const Shape& from, Address source, const Shape& to, Address destination,
                 int threads) {
  if (!source || !destination || from.batch != to.batch || from.channels != to.channels ||
      from.spatial != to.spatial || from.dtype != to.dtype ||
      (from.layout == Layout::blocked) == (to.layout == Layout::blocked)) {
    throw py::value_error("a reorder goes between the dense and blocked forms of one tensor");
  }
  simd::reorder(from, pointer(source), to, pointer(destination), threads);
}

py::object call_method(py::handle object, PyObject* name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// What a tensor must be like for the kernels to use its memory as it is. This is here, and not in
// Python, only for speed: a small layer's call checks a dozen tensors.
class Expectation {
 public:
  // `type` is a DType, or -1 for bytes, or -2 for int64.
  Expectation(const py::type& tensor_class, std::vector<Index> shape, std::vector<Index> strides,
              int type)
      : class_(tensor_class),
        exchange_(py::capsule(class_.attr("__dlpack_c_exchange_api__"))
                      .get_pointer<const dlpack::Exchange>()),
        shape_(std::move(shape)),
        strides_(std::move(strides)) {
    if (exchange_->major_version != dlpack::kMajorVersion || !exchange_->describe) {
      throw py::import_error("this torch has a DLPack version that mkldnn_bn does not know");
    }
    if (shape_.size() != strides_.size()) throw py::value_error("shape and strides differ in rank");
    if (type >= 0) {
      const DType dtype = to_enum(type, DType::float16);
      code_ = dtype == DType::bfloat16 ? dlpack::kBFloat : dlpack::kFloat;
      size_ = size_of(dtype);
    } else if (type == -2) {
      code_ = dlpack::kSigned;
      size_ = 8;
    }
  }

  // 0 unless the tensor is as expected and owns that much CPU memory.
  [[nodiscard]] Address address(py::handle tensor) const {
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    static PyObject* const untyped_storage = PyUnicode_InternFromString("untyped_storage");
    static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
    if (!PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(class_.ptr()))) return 0;
    dlpack::Tensor view{};
    if (exchange_->describe(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      return 0;
    }
    if (!view.data || view.device_type != dlpack::kCpu || view.type_code != code_ ||
        view.type_bits != 8 * size_ || static_cast<std::size_t>(view.rank) != shape_.size()) {
      return 0;
    }
    Index nbytes = size_;
    for (std::size_t i = 0; i < shape_.size(); ++i) {
      if (view.shape[i] != shape_[i] || (shape_[i] > 1 && view.strides[i] != strides_[i])) return 0;
      nbytes *= shape_[i];
    }
    if (call_method(tensor, is_neg).ptr() != Py_False) return 0;
    const py::object storage = call_method(tensor, untyped_storage);
    const auto base = call_method(storage, data_ptr).cast<Address>();
    const Address start = reinterpret_cast<Address>(view.data) + view.byte_offset;
    return start + nbytes <= base + py::len(storage) ? start : 0;
  }

  // The addresses of several tensors, with 0 for None; or None if one is not as expected.
  [[nodiscard]] py::object addresses(const py::tuple& tensors) const {
    py::tuple result(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const py::handle tensor = PyTuple_GET_ITEM(tensors.ptr(), i);
      const Address start = tensor.is_none() ? 0 : address(tensor);
      if (!start && !tensor.is_none()) return py::none();
      PyTuple_SET_ITEM(result.ptr(), i, py::int_(start).release().ptr());
    }
    return result;
  }

 private:
  py::type class_;
  const dlpack::Exchange* exchange_;
  std::vector<Index> shape_;
  std::vector<Index> strides_;
  std::uint8_t code_ = dlpack::kUnsigned;
  Index size_ = 1;
};

void bind_problems(py::module_& module) {
  py::class_<Shape>(module, "Shape")
      .def(py::init(
          [](Index batch, Index channels, Index spatial, int layout, Index block, int dtype) {
            return make_shape(batch, channels, spatial, to_enum(layout, Layout::blocked), block,
                              to_enum(dtype, DType::float16));
          }))
      .def("mask_bytes", simd::mask_bytes)
      .def("chunks", simd::chunks)
      .def("work_shares", simd::work_shares);
  py::class_<Expectation>(module, "Expectation")
      .def(py::init<const py::type&, std::vector<Index>, std::vector<Index>, int>())
      .def("addresses", &Expectation::addresses);
  py::class_<Problem>(module, "Problem")
      .def(py::init([](const Shape& shape, int vector_dtype, int activation, double negative_slope,
                       int source, double eps) {
        return Problem{shape,
                       to_enum(vector_dtype, DType::float16),
                       to_enum(activation, Activation::hardswish),
                       negative_slope,
                       to_enum(source, Source::shared),
                       eps};
      }));
}

void bind_arena(py::module_& module) {
  module.def("arena_state", [] {
    const arena::State state = arena::state();
    return std::tuple(state.live_bytes, state.idle_bytes, state.limit_bytes);
  });
  module.def("set_arena_limit", arena::set_limit);
  module.def("empty_arena", arena::empty);
  module.def("drain_arena", arena::drain);
  module.def("headroom", [](const std::string& root) {
    const Headroom headroom = read_headroom(root);
    return std::pair(headroom.total, headroom.available);
  });
  module.def("install_allocator", torch_allocator::install);
  module.def("serve_everything", torch_allocator::serve_everything);
  module.def("in_arena", [](const py::object& make) {
    const torch_allocator::Scope scope;
    return make();
  });
  module.attr("ARENA_MIN_BYTES") = arena::kMinBytes;
}

}  // namespace
}  // namespace mkldnn_bn

PYBIND11_MODULE(_C, module) {
  using namespace mkldnn_bn;
  const py::call_guard<py::gil_scoped_release> without_gil;
  bind_problems(module);
  bind_arena(module);
  module.def("forward", run_forward, without_gil);
  module.def("backward", run_backward, without_gil);
  module.def("statistics", run_statistics, without_gil);
  module.def("merge_statistics", run_merge);
  module.def("update_running_statistics", run_update);
  module.def("reorder", run_reorder, without_gil);

  module.def("available_isas", simd::available_isas);
  module.def("current_isa", simd::current_isa);
  module.def("select_isa", simd::select_isa);
  module.def("configure_onednn", onednn::configure);
  module.def("onednn_version", onednn::version);
  module.def("cached_primitives", onednn::cached_primitives);
  module.attr("PRIMITIVE_CACHE_CAPACITY") = onednn::kCacheCapacity;
}
