#include "tensors.h"

#include <algorithm>

#include "names.h"

namespace mkldnn_bn::python {
namespace {

const Torch* the_torch = nullptr;  // never destroyed: the interpreter may be gone by then

// A tensor's Python object starts with the tensor itself. `use_torch` verifies that.
const libtorch::Tensor& held_by(py::handle tensor) {
  return *reinterpret_cast<const libtorch::Tensor*>(tensor.ptr() + 1);
}

bool is_tensor(py::handle value) {
  auto* tensor_class = reinterpret_cast<PyTypeObject*>(torch().tensor_class.ptr());
  return !value.is_none() && PyObject_TypeCheck(value.ptr(), tensor_class);
}

bool has_plain_type(py::handle tensor) {
  const py::handle type = py::type::handle_of(tensor);
  return type.is(torch().tensor_class) || type.is(torch().parameter_class);
}

// False for any tensor without strides into CPU memory.
bool view_of(py::handle tensor, dlpack::Tensor& view) {
  // torch takes milliseconds to refuse one, because it writes a backtrace into the error.
  if (has_plain_type(tensor) && !held_by(tensor).is_dense_cpu()) return false;
  if (torch().exchange->describe(tensor.ptr(), &view) == 0) return view.device_type == dlpack::kCpu;
  PyErr_Clear();
  return false;
}

std::uint8_t code_of(const std::string& dtype) {
  if (dtype == "int64") return dlpack::kSigned;
  if (dtype == "uint8") return dlpack::kUnsigned;
  return named<DType>(dtype) == DType::bfloat16 ? dlpack::kBFloat : dlpack::kFloat;
}

}  // namespace

void use_torch(const std::string& library, const py::type& tensor_class,
               const py::type& parameter_class, py::handle example) {
  const Symbols symbols(library);
  libtorch::load_tensors(symbols);
  Torch found{tensor_class, parameter_class, nullptr, nullptr};
  found.exchange = py::capsule(tensor_class.attr("__dlpack_c_exchange_api__"))
                       .get_pointer<const dlpack::Exchange>();
  expect(found.exchange->major_version == dlpack::kMajorVersion && found.exchange->describe,
         "torch has another version of DLPack than the one we know");
  expect(reinterpret_cast<std::uintptr_t>(held_by(example).impl) ==
             example.attr("_cdata").cast<std::uintptr_t>(),
         "torch's Python tensors have another layout than the one we know");
  symbols.find("_Z16THPVariable_WrapRKN2at10TensorBaseE", found.wrap);
  the_torch = new Torch(std::move(found));
}

const Torch& torch() {
  if (!the_torch) throw std::runtime_error("the kernels cannot use this torch's tensors");
  return *the_torch;
}

py::object to_python(const libtorch::Tensor& tensor) {
  PyObject* object = torch().wrap(tensor);
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::object call_with(py::handle function, const py::tuple& arguments) {
  PyObject* result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool requires_grad(py::handle tensor) {
  return is_tensor(tensor) && held_by(tensor).requires_grad();
}

bool is_inference(py::handle tensor) { return is_tensor(tensor) && held_by(tensor).is_inference(); }

void increment_version(py::handle tensor) {
  if (is_tensor(tensor)) held_by(tensor).increment_version();
}

bool is_plain_cpu(py::handle tensor) {
  dlpack::Tensor view{};
  return has_plain_type(tensor) && view_of(tensor, view);
}

py::object outline_of(const py::dict& known, py::handle make, py::handle tensor) {
  constexpr std::size_t kMostKnown = 4096;
  if (!the_torch || !is_plain_cpu(tensor)) return py::none();
  const libtorch::Tensor& held = held_by(tensor);
  const Index rank = held.rank();
  std::vector<Index> numbers(1 + 2 * rank, held.dtype());
  std::copy_n(held.strides(), rank, std::copy_n(held.shape(), rank, numbers.begin()));
  const py::bytes key(reinterpret_cast<const char*>(numbers.data()),
                      numbers.size() * sizeof(Index));
  if (PyObject* found = PyDict_GetItem(known.ptr(), key.ptr())) return borrowed(found);
  py::object outline = make(tensor);
  if (known.size() >= kMostKnown) PyDict_Clear(known.ptr());
  known[key] = outline;
  return outline;
}

py::handle item_of(py::handle sequence, std::size_t index) {
  PyObject* items = sequence.ptr();
  const auto place = static_cast<Py_ssize_t>(index);
  PyObject* item =
      PyList_Check(items) ? PyList_GetItem(items, place) : PyTuple_GetItem(items, place);
  if (!item) throw py::error_already_set();
  return item;
}

TensorSpec::TensorSpec(std::vector<Index> shape, std::vector<Index> strides,
                       const std::string& dtype)
    : Spec(std::move(shape), std::move(strides), dtype), code_(code_of(dtype)) {}

std::optional<void*> TensorSpec::describe(py::handle tensor, bool any_strides) const {
  if (!is_tensor(tensor)) return std::nullopt;
  dlpack::Tensor view{};
  if (!view_of(tensor, view) || view.type_code != code_ || view.type_bits != 8 * itemsize() ||
      !lies_as(view.rank, view.shape, any_strides ? nullptr : view.strides)) {
    return std::nullopt;
  }
  if (nbytes() == 0) return nullptr;
  if (!view.data || !held_by(tensor).has_memory()) return std::nullopt;
  return static_cast<char*>(view.data) + view.byte_offset;
}

std::optional<void*> TensorSpec::find(py::handle tensor) const {
  if (tensor.is_none()) return nullptr;
  const std::optional<void*> data = describe(tensor);
  if (!data || nbytes() == 0) return data;
  if (held_by(tensor).is_negated()) return std::nullopt;
  return held_by(tensor).room() >= nbytes() ? data : std::nullopt;
}

std::optional<NewTensor> TensorSpec::rearranged(py::handle tensor) const {
  // torch would show the copy to a subclass.
  if (!py::type::handle_of(tensor).is(torch().tensor_class) || !describe(tensor, true))
    return std::nullopt;
  libtorch::Owned made;
  {
    const py::gil_scoped_release without_gil;
    made = copy_of(held_by(tensor));
  }
  return NewTensor{to_python(*made), nbytes() > 0 ? made->mutable_data() : nullptr};
}

bool TensorSpec::has_strides_of(py::handle tensor) const {
  return tensor.is_none() || (describe(tensor) && std::equal(strides().begin(), strides().end(),
                                                             held_by(tensor).strides()));
}

py::object TensorSpec::alias(py::handle tensor) const {
  return to_python(*alias_of(held_by(tensor)));
}

void* TensorSpec::require(py::handle tensor) const {
  const std::optional<void*> data = find(tensor);
  if (!data || tensor.is_none()) throw py::value_error("a tensor does not lie as planned");
  return *data;
}

NewTensor TensorSpec::create(py::handle maker) const {
  if (maker.is_none()) {
    const libtorch::Owned made = make();
    return {to_python(*made), nbytes() > 0 ? made->mutable_data() : nullptr};
  }
  py::object tensor = maker();
  const std::optional<void*> data = describe(tensor);
  if (!data) throw std::runtime_error("torch did not make the CPU tensor that was asked for");
  return {std::move(tensor), *data};
}

}  // namespace mkldnn_bn::python
