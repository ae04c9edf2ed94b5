// Compares our declarations of torch's private structs with the headers that torch ships.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "libtorch/dispatcher_abi.h"
#include "libtorch/generator.h"
#include "libtorch/profiler.h"

namespace ours = mkldnn_bn::libtorch;

#define SAME_PLACE(Ours, our_field, Theirs, their_field)                     \
  static_assert(offsetof(Ours, our_field) == offsetof(Theirs, their_field)); \
  static_assert(sizeof(Ours::our_field) == sizeof(Theirs::their_field))

static_assert(sizeof(ours::Tensor) == sizeof(at::Tensor));
static_assert(sizeof(ours::Value) == sizeof(c10::IValue));
SAME_PLACE(ours::Value, tag, c10::IValue, tag);
static_assert(ours::Value::kNone == static_cast<unsigned>(c10::IValue::Tag::None));
static_assert(ours::Value::kTensor == static_cast<unsigned>(c10::IValue::Tag::Tensor));
SAME_PLACE(ours::Value::List, items, c10::detail::ListImpl, list);

static_assert(sizeof(ours::abi::Handle) == sizeof(c10::OperatorHandle));
static_assert(offsetof(c10::OperatorHandle, operatorDef_) == 0);
static_assert(offsetof(c10::Dispatcher::OperatorDef, op) == 0);
static_assert(sizeof(ours::abi::Functor) == sizeof(c10::OperatorKernel));
static_assert(sizeof(ours::abi::Function) >= sizeof(c10::KernelFunction));
static_assert(offsetof(c10::impl::AnnotatedKernel, kernel) == 0);
SAME_PLACE(ours::abi::Function, functor, c10::BoxedKernel, functor_);
SAME_PLACE(ours::abi::Function, boxed, c10::BoxedKernel, boxed_kernel_func_);
static_assert(offsetof(c10::KernelFunction, boxed_kernel_func_) == 0);
static_assert(sizeof(ours::abi::NoSignature) == sizeof(std::optional<c10::impl::CppSignature>));
static_assert(sizeof(torch::CppFunction) <= 1024);
static_assert(sizeof(at::RecordFunction) <= sizeof(ours::Event::record_));
static_assert(static_cast<int>(at::RecordScope::FUNCTION) == 0);
static_assert(ours::abi::kOneDnn == static_cast<int>(at::Float32Backend::MKLDNN));
static_assert(ours::abi::kConvolution == static_cast<int>(at::Float32Op::CONV));

SAME_PLACE(ours::Generator, mutex, c10::GeneratorImpl, mutex_);
static_assert(offsetof(ours::Generator, device_type) == offsetof(c10::GeneratorImpl, device_));
static_assert(sizeof(ours::Engine) >= sizeof(at::mt19937));
static_assert(std::is_trivially_copyable_v<at::mt19937>);
SAME_PLACE(ours::Engine, left, at::mt19937_data_pod, left_);
SAME_PLACE(ours::Engine, next, at::mt19937_data_pod, next_);
SAME_PLACE(ours::Engine, words, at::mt19937_data_pod, state_);
