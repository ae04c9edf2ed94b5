// Finds the memory of the tensors that Python gives us, and makes new ones. Callers hold the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <vector>

#include "dlpack_abi.h"
#include "libtorch/tensor.h"

// A name as a Python string, made once.
#define MKLDNN_BN_STRING(name)                                       \
  [] {                                                               \
    static PyObject* const text = PyUnicode_InternFromString(#name); \
    return pybind11::handle(text);                                   \
  }()
// A field of one of the package's named tuples.
#define MKLDNN_BN_FIELD(record, name) py::getattr(record, MKLDNN_BN_STRING(name))

namespace mkldnn_bn::python {

namespace py = pybind11;

// What we use of torch. The package hands these over when it is imported.
struct Torch {
  py::type tensor_class;
  py::type parameter_class;
  const dlpack::Exchange* exchange;
  PyObject* (*wrap)(const libtorch::Tensor&);
};

// `library` names the loaded libtorch_python, and `example` is any tensor. Throws
// std::runtime_error if this torch is not as we know it.
void use_torch(const std::string& library, const py::type& tensor_class,
               const py::type& parameter_class, py::handle example);
const Torch& torch();

// None for an undefined tensor.
py::object to_python(const libtorch::Tensor& tensor);

py::object call_with(py::handle function, const py::tuple& arguments);

// Both are false for None.
bool requires_grad(py::handle tensor);
bool is_inference(py::handle tensor);
void increment_version(py::handle tensor);
// Whether it is a tensor or a parameter, and no subclass, with strides into CPU memory.
bool is_plain_cpu(py::handle tensor);
// None unless that holds. Otherwise what `make(tensor)` gave for the first tensor with this shape,
// these strides and this dtype. `known` keeps those.
py::object outline_of(const py::dict& known, py::handle make, py::handle tensor);

// An item of a tuple or a list. Throws if there is none.
py::handle item_of(py::handle sequence, std::size_t index);

inline py::object borrowed(py::handle value) { return py::reinterpret_borrow<py::object>(value); }
inline bool is_true(py::handle value) { return value.ptr() == Py_True; }

struct NewTensor {
  py::object tensor = py::none();
  void* data = nullptr;
};

class TensorSpec : public libtorch::Spec {
 public:
  TensorSpec(std::vector<Index> shape, std::vector<Index> strides, const std::string& dtype);

  // The address of its values, or null for None. Nothing if it is not like that, or does not own
  // that much CPU memory.
  [[nodiscard]] std::optional<void*> find(py::handle tensor) const;
  // The same, but for None too this throws.
  [[nodiscard]] void* require(py::handle tensor) const;
  // Whether it is None, or has just these strides, also on axes of length 1.
  [[nodiscard]] bool has_strides_of(py::handle tensor) const;
  // Another tensor on the memory of one that fits, of which autograd knows nothing.
  [[nodiscard]] py::object alias(py::handle tensor) const;
  // A copy that fits, if the tensor is an ordinary one that differs only in its strides.
  [[nodiscard]] std::optional<NewTensor> rearranged(py::handle tensor) const;
  // A new tensor like that. Unless `maker` is None, it is the function that makes it.
  [[nodiscard]] NewTensor create(py::handle maker = Py_None) const;

 private:
  [[nodiscard]] std::optional<void*> describe(py::handle tensor, bool any_strides = false) const;

  std::uint8_t code_;  // of its dtype, in DLPack
};

// Finds tensors one after another, and remembers whether any was not as planned.
struct Finder {
  bool found = true;

  void* operator()(const TensorSpec& spec, py::handle tensor) {
    const std::optional<void*> data = found ? spec.find(tensor) : std::nullopt;
    found = data.has_value();
    return data.value_or(nullptr);
  }
};

}  // namespace mkldnn_bn::python
