// Finds the memory of torch's tensors, and has torch make new ones. Callers hold the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <string>
#include <vector>

#include "dlpack_abi.h"
#include "norm/problem.h"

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
  py::object get_num_threads;
  py::object increment_version;
  const dlpack::Exchange* exchange;
};

void use_torch(const py::type& tensor_class, const py::object& get_num_threads,
               const py::object& increment_version);
const Torch& torch();
int torch_threads();

py::object call_method(py::handle object, py::handle name);

inline bool is_true(const py::object& value) { return value.ptr() == Py_True; }

struct NewTensor {
  py::object tensor = py::none();
  void* data = nullptr;
};

// What a tensor must be like for the kernels to use its memory as it is.
class TensorSpec {
 public:
  // `make` returns a new tensor like that.
  TensorSpec(std::vector<Index> shape, std::vector<Index> strides, const std::string& dtype,
             py::object make);

  // The address of its values, or null for None. Nothing if it is not like that, or does not own
  // that much CPU memory.
  [[nodiscard]] std::optional<void*> find(py::handle tensor) const;
  // The same, but for None too this throws.
  [[nodiscard]] void* require(py::handle tensor) const;
  // From `other` instead of our own function, unless that is None.
  [[nodiscard]] NewTensor make(py::handle other = Py_None) const;

  [[nodiscard]] Index nbytes() const { return nbytes_; }

 private:
  [[nodiscard]] std::optional<void*> describe(py::handle tensor) const;

  std::vector<Index> shape_;
  std::vector<Index> strides_;
  py::object make_;
  std::uint8_t code_ = dlpack::kUnsigned;
  Index size_ = 1;
  Index nbytes_ = 0;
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

// Finds tensors, and has Python copy those that are not as planned. The copies last as long as it.
class Fitter {
 public:
  // `copy(tensor, destination)` raises if the tensor has another shape or dtype.
  explicit Fitter(py::handle copy) : copy_(copy) {}

  void* operator()(const TensorSpec& spec, py::handle tensor);

 private:
  py::handle copy_;
  std::vector<py::object> copies_;
};

}  // namespace mkldnn_bn::python
