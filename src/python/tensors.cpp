#include "tensors.h"

#include "names.h"

namespace mkldnn_bn::python {
namespace {

const Torch* the_torch = nullptr;  // never destroyed: the interpreter may be gone by then

}  // namespace

void use_torch(const py::type& tensor_class, const py::object& get_num_threads,
               const py::object& increment_version) {
  const auto* exchange = py::capsule(tensor_class.attr("__dlpack_c_exchange_api__"))
                             .get_pointer<const dlpack::Exchange>();
  if (exchange->major_version != dlpack::kMajorVersion || !exchange->describe) {
    throw py::import_error("this torch has a DLPack version that mkldnn_bn does not know");
  }
  the_torch = new Torch{tensor_class, get_num_threads, increment_version, exchange};
}

const Torch& torch() {
  if (!the_torch) throw std::logic_error("use_torch has not been called");
  return *the_torch;
}

int torch_threads() { return torch().get_num_threads().cast<int>(); }

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

TensorSpec::TensorSpec(std::vector<Index> shape, std::vector<Index> strides,
                       const std::string& dtype, py::object make)
    : shape_(std::move(shape)), strides_(std::move(strides)), make_(std::move(make)) {
  if (shape_.size() != strides_.size()) throw py::value_error("shape and strides differ in rank");
  if (dtype == "int64") {
    code_ = dlpack::kSigned;
    size_ = 8;
  } else if (dtype != "uint8") {
    const auto type = named<DType>(dtype);
    code_ = type == DType::bfloat16 ? dlpack::kBFloat : dlpack::kFloat;
    size_ = size_of(type);
  }
  nbytes_ = size_;
  for (const Index size : shape_) nbytes_ *= size;
}

std::optional<void*> TensorSpec::describe(py::handle tensor) const {
  auto* tensor_class = reinterpret_cast<PyTypeObject*>(torch().tensor_class.ptr());
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_class)) return std::nullopt;
  dlpack::Tensor view{};
  if (torch().exchange->describe(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  if (view.device_type != dlpack::kCpu || view.type_code != code_ || view.type_bits != 8 * size_ ||
      static_cast<std::size_t>(view.rank) != shape_.size()) {
    return std::nullopt;
  }
  for (std::size_t i = 0; i < shape_.size(); ++i) {
    const bool steps = nbytes_ > 0 && shape_[i] > 1;
    if (view.shape[i] != shape_[i] || (steps && view.strides[i] != strides_[i]))
      return std::nullopt;
  }
  if (nbytes_ == 0) return nullptr;
  if (!view.data) return std::nullopt;
  return static_cast<char*>(view.data) + view.byte_offset;
}

std::optional<void*> TensorSpec::find(py::handle tensor) const {
  if (tensor.is_none()) return nullptr;
  const std::optional<void*> data = describe(tensor);
  if (!data || nbytes_ == 0) return data;
  if (call_method(tensor, MKLDNN_BN_STRING(is_neg)).ptr() != Py_False) return std::nullopt;
  const py::object storage = call_method(tensor, MKLDNN_BN_STRING(untyped_storage));
  const auto base = call_method(storage, MKLDNN_BN_STRING(data_ptr)).cast<std::uintptr_t>();
  const bool owned = reinterpret_cast<std::uintptr_t>(*data) + nbytes_ <= base + py::len(storage);
  return owned ? data : std::nullopt;
}

void* TensorSpec::require(py::handle tensor) const {
  const std::optional<void*> data = find(tensor);
  if (!data || tensor.is_none()) throw py::value_error("a tensor does not lie as planned");
  return *data;
}

NewTensor TensorSpec::make(py::handle other) const {
  py::object tensor = other.is_none() ? make_() : other();
  const std::optional<void*> data = describe(tensor);
  if (!data) throw std::runtime_error("torch did not make the CPU tensor that was asked for");
  return {std::move(tensor), *data};
}

void* Fitter::operator()(const TensorSpec& spec, py::handle tensor) {
  if (const std::optional<void*> data = spec.find(tensor)) return *data;
  const NewTensor copy = spec.make();
  copy_(tensor, copies_.emplace_back(copy.tensor));
  return copy.data;
}

}  // namespace mkldnn_bn::python
