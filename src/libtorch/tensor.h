// Reads and makes torch's tensors, through its stable C interface where that has a way. Nothing
// here needs the GIL.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/symbols.h"
#include "norm/problem.h"

namespace mkldnn_bn::libtorch {

// Before anything else in this folder. Throws if this torch lacks a function.
void load_tensors(const Symbols& symbols);

// What `torch.get_num_threads()` gives.
int threads();

// Lies like an at::Tensor. torch counts the references to it, so ours are never copied.
struct Tensor {
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  [[nodiscard]] bool is_defined() const;
  // These are for a defined tensor.
  [[nodiscard]] bool is_negated() const;
  [[nodiscard]] bool is_inference() const;
  [[nodiscard]] bool requires_grad() const;
  // Tells autograd that it has been changed in place.
  void increment_version() const;
  [[nodiscard]] bool is_dense_cpu() const;
  // The rest are for a dense one.
  [[nodiscard]] Index rank() const;
  [[nodiscard]] const Index* shape() const;
  [[nodiscard]] const Index* strides() const;
  [[nodiscard]] std::int32_t dtype() const;
  // False for zeros that have no memory, as some of torch's gradients are, and for their views.
  [[nodiscard]] bool has_memory() const;
  // The bytes of its storage from its first value on.
  [[nodiscard]] Index room() const;
  [[nodiscard]] const void* data() const;
  // A copy-on-write tensor first gets memory of its own.
  [[nodiscard]] void* mutable_data() const;
  // Throws if its storage was shrunk, so that torch's own kernels would read past the end.
  void check_storage() const;

  void* impl;
};

struct Release {
  void operator()(Tensor* tensor) const;
};
using Owned = std::unique_ptr<Tensor, Release>;

// torch could not allocate a tensor.
struct OutOfMemory : std::exception {
  explicit OutOfMemory(Index nbytes) : nbytes(nbytes) {}
  Index nbytes;
};

Owned undefined_tensor();
// Autograd does not record it.
void copy(const Tensor& from, const Tensor& to);

// What a tensor must be like for the kernels to use its memory as it is.
class Spec {
 public:
  // `dtype` is torch's name for it.
  Spec(std::vector<Index> shape, std::vector<Index> strides, const std::string& dtype);

  // A new tensor like that, from the arena if it is large. Its storage has `spare` more bytes.
  [[nodiscard]] Owned make(Index spare = 0) const;
  // One like that on the memory of `tensor`, which must have room. Autograd does not record it.
  [[nodiscard]] Owned alias_of(const Tensor& tensor) const;
  // For a dense CPU tensor.
  [[nodiscard]] bool fits(const Tensor& tensor) const;

  // A copy like that, of a dense CPU tensor.
  [[nodiscard]] Owned copy_of(const Tensor& tensor) const;

  [[nodiscard]] const std::vector<Index>& shape() const { return shape_; }
  [[nodiscard]] const std::vector<Index>& strides() const { return strides_; }
  [[nodiscard]] Index nbytes() const { return elements_ * itemsize_; }
  [[nodiscard]] Index elements() const { return elements_; }
  [[nodiscard]] Index itemsize() const { return itemsize_; }

 protected:
  // Null `strides` stand for any.
  [[nodiscard]] bool lies_as(Index rank, const Index* shape, const Index* strides) const;

 private:
  // These take a tensor of our shape and dtype. Each returns false, having done nothing, unless it
  // lies as planned but for equal gaps, or with its channels and positions the other way round.
  bool copy_runs(const Tensor& from, void* to) const;
  bool copy_transposed(const Tensor& from, void* to) const;

  std::vector<Index> shape_;
  std::vector<Index> strides_;
  std::int32_t dtype_;
  Index itemsize_;
  Index elements_ = 1;
};

}  // namespace mkldnn_bn::libtorch
