// Puts a kernel under one of torch's ops, through the convention that torch's own boxed kernels
// use. The structs here lie like torch's private ones: a test compares them with its headers, and
// a probe with the library that is loaded.
#pragma once

#include <atomic>

#include "tensor.h"

namespace mkldnn_bn::libtorch {

// The numbers of two of torch's dispatch keys.
struct Keys {
  std::uint16_t cpu;
  std::uint16_t composite;  // CompositeExplicitAutograd
};

// Throws if this torch lacks a function.
void load_dispatcher(const Symbols& symbols, Keys keys);

struct Value;

// A std::vector of values.
struct Values {
  [[nodiscard]] Value* begin() const { return first; }
  [[nodiscard]] Value* end() const { return last; }

  Value* first;
  Value* last;
  Value* capacity;
};

// A c10::IValue. Only the op's schema says which member it has.
struct Value {
  struct List {
    void* virtual_functions;
    std::uint64_t references;
    Values items;
  };
  static constexpr std::uint32_t kNone = 0, kTensor = 1;

  // Null for None, and for an undefined tensor.
  [[nodiscard]] const Tensor* tensor() const {
    return tag == kTensor && held.is_defined() ? &held : nullptr;
  }

  union {
    Tensor held;
    Index integer;
    double real;
    bool flag;
    List* list;
    void* generator;
  };
  std::uint32_t tag;
};

// Its last values are the op's arguments, which the op replaces with its results.
using Stack = Values;

// Drops the last `count` values.
void pop(Stack& stack, std::size_t count);
// Puts a tensor in the place of a value. Null stands for an undefined one.
void replace(Value& value, const Tensor* tensor);

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Returns false, having changed nothing, to pass the call on to the kernel beneath.
  virtual bool call(Stack& stack) = 0;
  // Makes this the op's first CPU kernel, if it is not. It must then live for ever: other threads
  // may be running it, and other libraries may have saved it. `op` is as in "aten::add.Tensor".
  void install(const std::string& op);

 private:
  struct Layer;
  std::atomic<const Layer*> top_{nullptr};
};

// Whether `torch.jit.trace` would record an op that this thread called now.
bool is_tracing();

// A number that changes with torch's settings for oneDNN's convolutions.
Index convolution_settings();

}  // namespace mkldnn_bn::libtorch
