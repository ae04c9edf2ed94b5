// The private structs through which torch's dispatcher registers and calls a kernel.
#pragma once

#include "dispatcher.h"

namespace mkldnn_bn::libtorch::abi {

struct Entry;  // an op's table of kernels

// c10::OperatorHandle. Its destructor makes functions return it through memory.
struct Handle {
  ~Handle() {}  // NOLINT(modernize-use-equals-default)

  const Entry* entry;
  void* place;
};

using Boxed = void(void* functor, const Handle& op, std::uint64_t keys, Stack* stack);

// c10::KernelFunction, with zeros for the fields that we do not use.
struct Function {
  void* functor;
  Boxed* boxed;
  void* others[14];
};

// c10::OperatorKernel, with so many references that torch never deletes it.
struct Functor {
  void* virtual_functions = nullptr;
  std::atomic<std::uint32_t> references{1U << 20};
  std::atomic<std::uint32_t> weak_references{1};
};

// An op's kernels for one key lie in a std::list, the newest first. The list's own head is a node
// without a function, between the last and the first.
struct Node {
  static const Node* of(const Function* function) {
    return reinterpret_cast<const Node*>(function) - 1;
  }
  [[nodiscard]] const Function* function() const {
    return reinterpret_cast<const Function*>(this + 1);
  }

  const Node* next;
  const Node* previous;
};

// An empty std::optional<c10::impl::CppSignature>.
struct NoSignature {
  const void* type = nullptr;
  bool engaged = false;
};

// c10::WarningHandler, which ignores what it is told.
struct DeafHandler {
  virtual ~DeafHandler() = default;
  virtual void process(const void* /*warning*/) {}
};

// The values of at::Float32Backend::MKLDNN and at::Float32Op::CONV.
constexpr int kOneDnn = 2, kConvolution = 1;

}  // namespace mkldnn_bn::libtorch::abi
