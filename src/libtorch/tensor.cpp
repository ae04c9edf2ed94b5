#include "tensor.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "base/threading.h"
#include "memory/torch_allocator.h"
#include "norm/reorder.h"

namespace mkldnn_bn::libtorch {
namespace {

// Each returns 0, or prints torch's error and returns something else.
using Status = std::int32_t;
template <class Value>
using Getter = Status (*)(const Tensor*, Value*);

struct Shim {
  std::optional<Symbols> symbols;
  Getter<bool> is_defined;
  Getter<std::int32_t> layout, device_type, dtype;
  Getter<Index> rank, storage_size, storage_offset;
  Getter<const Index*> shape, strides;
  Getter<const void*> data;
  Getter<void*> mutable_data;
  Status (*threads)(std::uint32_t*);
  Status (*undefined)(Tensor**);
  Status (*empty)(Index rank, const Index* shape, const Index* strides, std::int32_t dtype,
                  std::int32_t device_type, std::int32_t device_index, Tensor**);
  Status (*reinterpret)(const Tensor*, Index rank, const Index* shape, const Index* strides,
                        Index offset, Tensor**);
  Status (*copy)(const Tensor* to, const Tensor* from, std::int32_t non_blocking);
  Status (*release)(Tensor*);
  bool (*has_gradients)();
  void (*set_gradients)(bool);
  std::size_t (*itemsize)(std::int32_t dtype);
  std::int32_t cpu, strided;
  // The stable interface lacks these.
  bool (*is_negated)(const Tensor*);
  bool (*is_inference)(const Tensor*);
  bool (*requires_grad)(const void* impl);
  void (*increment_version)(const Tensor*);
};

Shim shim;

void check(Status status) {
  if (status != 0) throw std::runtime_error("mkldnn_bn: torch refused to handle a tensor");
}

template <class Value>
Value get(Getter<Value> getter, const Tensor* tensor) {
  Value value{};
  check(getter(tensor, &value));
  return value;
}

std::int32_t constant(const std::string& name) {
  if (!shim.symbols) throw std::logic_error("load_tensors has not been called");
  std::int32_t (*function)() = nullptr;
  shim.symbols->find(("aoti_torch_" + name).c_str(), function);
  return function();
}

// From one position of a sample to the next, or 0 if they are not evenly spaced.
Index position_stride(const std::vector<Index>& shape, const Index* strides) {
  Index stride = 0, positions = 1;
  for (std::size_t i = shape.size(); i-- > 2; positions *= shape[i]) {
    if (positions == 1) stride = strides[i];
    if (shape[i] > 1 && strides[i] != stride * positions) return 0;
  }
  return stride;
}

}  // namespace

void load_tensors(const Symbols& symbols) {
  shim.symbols = symbols;
  symbols.find("aoti_torch_is_defined", shim.is_defined);
  symbols.find("aoti_torch_get_layout", shim.layout);
  symbols.find("aoti_torch_get_device_type", shim.device_type);
  symbols.find("aoti_torch_get_dtype", shim.dtype);
  symbols.find("aoti_torch_get_dim", shim.rank);
  symbols.find("aoti_torch_get_storage_size", shim.storage_size);
  symbols.find("aoti_torch_get_storage_offset", shim.storage_offset);
  symbols.find("aoti_torch_get_sizes", shim.shape);
  symbols.find("aoti_torch_get_strides", shim.strides);
  symbols.find("torch_get_const_data_ptr", shim.data);
  symbols.find("torch_get_mutable_data_ptr", shim.mutable_data);
  symbols.find("torch_get_num_threads", shim.threads);
  symbols.find("aoti_torch_new_uninitialized_tensor", shim.undefined);
  symbols.find("aoti_torch_empty_strided", shim.empty);
  symbols.find("aoti_torch__reinterpret_tensor", shim.reinterpret);
  symbols.find("aoti_torch_copy_", shim.copy);
  symbols.find("aoti_torch_delete_tensor_object", shim.release);
  symbols.find("aoti_torch_dtype_element_size", shim.itemsize);
  symbols.find("aoti_torch_grad_mode_is_enabled", shim.has_gradients);
  symbols.find("aoti_torch_grad_mode_set_enabled", shim.set_gradients);
  symbols.find("_ZN2at6native6is_negERKNS_6TensorE", shim.is_negated);
  symbols.find("_ZN2at6native12is_inferenceERKNS_6TensorE", shim.is_inference);
  symbols.find("_ZNK3c1010TensorImpl13requires_gradEv", shim.requires_grad);
  symbols.find("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", shim.increment_version);
  shim.cpu = constant("device_type_cpu");
  shim.strided = constant("layout_strided");
}

int threads() {
  std::uint32_t count = 1;
  check(shim.threads(&count));
  return static_cast<int>(count);
}

bool Tensor::is_defined() const { return get(shim.is_defined, this); }
bool Tensor::is_negated() const { return shim.is_negated(this); }
bool Tensor::is_inference() const { return shim.is_inference(this); }
bool Tensor::requires_grad() const { return shim.requires_grad(impl); }

void Tensor::increment_version() const {
  if (!is_inference()) shim.increment_version(this);  // such a tensor keeps no count
}

bool Tensor::is_dense_cpu() const {
  return get(shim.layout, this) == shim.strided && get(shim.device_type, this) == shim.cpu;
}

Index Tensor::rank() const { return get(shim.rank, this); }
const Index* Tensor::shape() const { return get(shim.shape, this); }
const Index* Tensor::strides() const { return get(shim.strides, this); }
std::int32_t Tensor::dtype() const { return get(shim.dtype, this); }
const void* Tensor::data() const { return get(shim.data, this); }
void* Tensor::mutable_data() const { return get(shim.mutable_data, this); }

bool Tensor::has_memory() const {
  const auto address = reinterpret_cast<std::uintptr_t>(data());
  return address != 0 && address != get(shim.storage_offset, this) * shim.itemsize(dtype());
}

Index Tensor::room() const {
  const auto itemsize = static_cast<Index>(shim.itemsize(dtype()));
  return get(shim.storage_size, this) - get(shim.storage_offset, this) * itemsize;
}

void Tensor::check_storage() const {
  const Index *sizes = shape(), *steps = strides();
  Index reach = 1;
  for (Index i = rank(); i-- > 0;) {
    if (sizes[i] == 0) return;
    reach += (sizes[i] - 1) * steps[i];
  }
  const Index needed = reach * static_cast<Index>(shim.itemsize(dtype()));
  if (needed <= room()) return;
  throw std::runtime_error("A tensor must have its values in CPU memory, got a storage of " +
                           std::to_string(get(shim.storage_size, this)) + " bytes where " +
                           std::to_string(needed) + " are needed.");
}

void Release::operator()(Tensor* tensor) const { shim.release(tensor); }

Owned undefined_tensor() {
  Tensor* tensor = nullptr;
  check(shim.undefined(&tensor));
  return Owned(tensor);
}

void copy(const Tensor& from, const Tensor& to) {
  from.check_storage();
  to.check_storage();
  const bool had_gradients = shim.has_gradients();
  shim.set_gradients(false);
  const Status status = shim.copy(&to, &from, 0);
  shim.set_gradients(had_gradients);
  check(status);
}

Spec::Spec(std::vector<Index> shape, std::vector<Index> strides, const std::string& dtype)
    : shape_(std::move(shape)),
      strides_(std::move(strides)),
      dtype_(constant("dtype_" + dtype)),
      itemsize_(static_cast<Index>(shim.itemsize(dtype_))) {
  if (shape_.size() != strides_.size())
    throw std::invalid_argument("shape and strides differ in rank");
  for (const Index size : shape_) elements_ *= size;
}

Owned Spec::make(Index spare) const {
  const torch_allocator::Scope in_arena;
  const auto empty = [&](Index rank, const Index* shape, const Index* strides) {
    Tensor* tensor = nullptr;
    if (shim.empty(rank, shape, strides, dtype_, shim.cpu, -1, &tensor) != 0)
      throw OutOfMemory(nbytes());
    return Owned(tensor);
  };
  const auto rank = static_cast<Index>(shape_.size());
  if (spare == 0) return empty(rank, shape_.data(), strides_.data());
  const Index length = elements_ + ceil_div(spare, itemsize_), step = 1;
  return alias_of(*empty(1, &length, &step));
}

Owned Spec::alias_of(const Tensor& tensor) const {
  const auto rank = static_cast<Index>(shape_.size());
  Tensor* alias = nullptr;
  check(shim.reinterpret(&tensor, rank, shape_.data(), strides_.data(), 0, &alias));
  return Owned(alias);
}

Owned Spec::copy_of(const Tensor& tensor) const {
  Owned result = make();
  const bool is_plain = !tensor.is_negated() && tensor.dtype() == dtype_ && elements_ > 0 &&
                        lies_as(tensor.rank(), tensor.shape(), nullptr) && tensor.has_memory();
  if (is_plain) tensor.check_storage();
  void* to = result->mutable_data();
  if (!is_plain || !(copy_runs(tensor, to) || copy_transposed(tensor, to))) copy(tensor, *result);
  return result;
}

// `chunk` and a concatenation's backward make such slices of the channels, which torch copies
// slowly.
bool Spec::copy_runs(const Tensor& from, void* to) const {
  constexpr Index kShortestRun = 32;  // bytes
  const Index* steps = from.strides();
  // In elements: the innermost stride that differs, as planned and as given.
  Index run = elements_, period = elements_;
  for (std::size_t i = 0; i < shape_.size(); ++i) {
    if (shape_[i] > 1 && steps[i] != strides_[i] && strides_[i] < run) {
      run = strides_[i];
      period = steps[i];
    }
  }
  if (run * itemsize_ < kShortestRun) return false;
  for (std::size_t i = 0; i < shape_.size(); ++i) {
    if (shape_[i] > 1 && strides_[i] >= run && steps[i] != strides_[i] / run * period) return false;
  }
  const auto* values = static_cast<const char*>(from.data());
  parallel(threads_for(nbytes(), threads()), [&](Worker worker) {
    const Range own = worker.share(elements_);
    for (Index at = own.begin, index = at / run; at < own.end; ++index) {
      const Index end = std::min((index + 1) * run, own.end);
      std::memcpy(static_cast<char*>(to) + at * itemsize_,
                  values + (at + index * (period - run)) * itemsize_, (end - at) * itemsize_);
      at = end;
    }
  });
  return true;
}

// A loss or a flattening hands a channels-last layer its gradient in NCHW.
bool Spec::copy_transposed(const Tensor& from, void* to) const {
  constexpr Index kShortestSide = 16;  // bytes
  if (shape_.size() < 3 || itemsize_ == 1) return false;
  const Index batch = shape_[0], channels = shape_[1], positions = elements_ / batch / channels;
  if (std::min(channels, positions) * itemsize_ < kShortestSide) return false;
  if (batch > 1 && strides_[0] != channels * positions) return false;
  const Index* steps = from.strides();
  const Index given = position_stride(shape_, steps);
  const Index planned = position_stride(shape_, strides_.data());
  const bool to_last = given == 1 && planned == channels && strides_[1] == 1;
  const bool to_planar = given > 0 && steps[1] == 1 && planned == 1 && strides_[1] == positions;
  if (!to_last && !to_planar) return false;
  const auto [rows, columns] =
      to_last ? std::pair(channels, positions) : std::pair(positions, channels);
  simd::transpose(
      {from.data(), batch, rows, columns, steps[0], to_last ? steps[1] : given, itemsize_}, to,
      threads());
  return true;
}

bool Spec::lies_as(Index rank, const Index* shape, const Index* strides) const {
  if (static_cast<std::size_t>(rank) != shape_.size()) return false;
  for (Index i = 0; i < rank; ++i) {
    const bool steps = strides && elements_ > 0 && shape_[i] > 1;
    if (shape[i] != shape_[i] || (steps && strides[i] != strides_[i])) return false;
  }
  return true;
}

bool Spec::fits(const Tensor& tensor) const {
  return tensor.dtype() == dtype_ && lies_as(tensor.rank(), tensor.shape(), tensor.strides()) &&
         tensor.room() >= nbytes();
}

}  // namespace mkldnn_bn::libtorch
