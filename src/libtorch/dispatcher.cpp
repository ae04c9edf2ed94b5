#include "dispatcher.h"

#include <algorithm>

#include "dispatcher_abi.h"
#include "profiler.h"

namespace mkldnn_bn::libtorch {
namespace {

struct Torch {
  Keys keys;
  void* (*dispatcher)();
  abi::Handle (*find_op)(void* dispatcher, const char* name, const char* overload);
  const abi::Function* (*first_kernel)(const abi::Entry*, std::uint16_t key);
  void (*construct)(void* wrapped, abi::Function*, abi::NoSignature, void** schema);
  void (*destroy)(void* wrapped);
  std::int32_t (*new_library)(const char* space, const char* key, const char* file,
                              std::uint32_t line, void** library);
  void* (*implement)(void* library, const char* op, void* wrapped, int verify_only);
  abi::DeafHandler* (*warning_handler)();
  void (*set_warning_handler)(abi::DeafHandler*);
  std::int32_t (*box_integer)(Index, Value**);
  std::int32_t (*box_tensor)(const Tensor*, Value**);
  std::int32_t (*delete_value)(Value*);
  void* (*context)();
  bool (*uses_onednn)(void* context);
  int (*precision)(void* context, int backend, int op);
  void* const* (*tracing_state)();  // a reference to a shared_ptr
};

Torch torch;

// Only torch knows how to destroy a value, and it does so for those that it has allocated.
void exchange(Value& value, Value* boxed) {
  if (!boxed) throw std::bad_alloc();
  std::swap_ranges(reinterpret_cast<char*>(&value), reinterpret_cast<char*>(&value + 1),
                   reinterpret_cast<char*>(boxed));
  torch.delete_value(boxed);
}

// torch warns when a kernel overrides another.
class WithoutWarnings {
 public:
  WithoutWarnings() : previous_(torch.warning_handler()) { torch.set_warning_handler(&deaf_); }
  ~WithoutWarnings() { torch.set_warning_handler(previous_); }
  WithoutWarnings(const WithoutWarnings&) = delete;
  WithoutWarnings& operator=(const WithoutWarnings&) = delete;

 private:
  abi::DeafHandler deaf_;
  abi::DeafHandler* previous_;
};

}  // namespace

void load_dispatcher(const Symbols& symbols, Keys keys) {
  torch.keys = keys;
  symbols.find("_ZN3c1010Dispatcher13realSingletonEv", torch.dispatcher);
  symbols.find("_ZN3c1010Dispatcher17findSchemaOrThrowEPKcS2_", torch.find_op);
  symbols.find("_ZNK3c104impl13OperatorEntry23getKernelForDispatchKeyENS_11DispatchKeyE",
               torch.first_kernel);
  symbols.find(
      "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEE"
      "St10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE",
      torch.construct);
  symbols.find("_ZN5torch11CppFunctionD1Ev", torch.destroy);
  symbols.find("aoti_torch_library_init_impl", torch.new_library);
  symbols.find("_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
               torch.implement);
  symbols.find("_ZN3c1012WarningUtils19get_warning_handlerEv", torch.warning_handler);
  symbols.find("_ZN3c1012WarningUtils19set_warning_handlerEPNS_14WarningHandlerE",
               torch.set_warning_handler);
  symbols.find("aoti_torch_int64_to_ivalue", torch.box_integer);
  symbols.find("aoti_torch_tensor_to_ivalue", torch.box_tensor);
  symbols.find("aoti_torch_delete_c10_value_object", torch.delete_value);
  symbols.find("_ZN2at13globalContextEv", torch.context);
  symbols.find("_ZNK2at7Context17userEnabledMkldnnEv", torch.uses_onednn);
  symbols.find("_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE",
               torch.precision);
  symbols.find("_ZN5torch3jit6tracer15getTracingStateEv", torch.tracing_state);
}

void pop(Stack& stack, std::size_t count) {
  for (; count > 0; --count) {
    Value* boxed = nullptr;
    torch.box_integer(0, &boxed);
    exchange(stack.last[-1], boxed);
    --stack.last;
  }
}

void replace(Value& value, const Tensor* tensor) {
  Value* boxed = nullptr;
  torch.box_tensor(tensor ? tensor : undefined_tensor().get(), &boxed);
  exchange(value, boxed);
}

// One registration of a kernel. There is a second once another library's has come on top of the
// first, which from then on passes everything on.
struct Kernel::Layer : abi::Functor {
  explicit Layer(Kernel& kernel) : kernel(kernel) {}

  // Other libraries' kernels come and go, so this is looked up on each call. Without `own`, the
  // caller is the first.
  static const abi::Function* beneath(const abi::Entry* op, const abi::Node* own) {
    const abi::Node* first = abi::Node::of(torch.first_kernel(op, torch.keys.cpu));
    const abi::Node* next = (own ? own : first)->next;
    return next->next == first ? torch.first_kernel(op, torch.keys.composite) : next->function();
  }

  static void run(void* functor, const abi::Handle& op, std::uint64_t keys, Stack* stack) {
    // torch writes its table without a lock, so a call during `install` may lack its functor.
    const auto* layer = static_cast<const Layer*>(functor);
    if (layer && layer == layer->kernel.top_.load() && layer->kernel.call(*stack)) return;
    const abi::Function* next = beneath(op.entry, layer ? layer->node.load() : nullptr);
    const InnerOps inner;
    next->boxed(next->functor, op, keys, stack);
  }

  Kernel& kernel;
  std::atomic<const abi::Node*> node{nullptr};  // null until `install` has found it
};

void Kernel::install(const std::string& op) {
  const std::size_t dot = std::min(op.find('.'), op.size());
  const std::string overload = op.substr(std::min(dot + 1, op.size()));
  const abi::Entry* entry =
      torch.find_op(torch.dispatcher(), op.substr(0, dot).c_str(), overload.c_str()).entry;
  const abi::Function* before = torch.first_kernel(entry, torch.keys.cpu);
  if (before && top_.load() && before->functor == top_.load()) return;
  expect(before || torch.first_kernel(entry, torch.keys.composite), op + " has no CPU kernel");

  void* library = nullptr;
  torch.new_library(op.substr(0, op.find(':')).c_str(), "CPU", __FILE__, __LINE__, &library);
  expect(library != nullptr, "torch made no library for " + op);
  auto* layer = new Layer(*this);
  abi::Function function{layer, Layer::run, {}};
  alignas(16) char wrapped[1024];  // a torch::CppFunction, with room to spare
  void* no_schema = nullptr;
  torch.construct(wrapped, &function, {}, &no_schema);
  const std::unique_ptr<void, void (*)(void*)> destroyed(wrapped, torch.destroy);
  const WithoutWarnings silence;
  torch.implement(library, op.c_str(), wrapped, 0);

  const abi::Function* ours = torch.first_kernel(entry, torch.keys.cpu);
  expect(ours && ours->functor == layer && ours->boxed == Layer::run &&
             (!before || abi::Node::of(ours)->next == abi::Node::of(before)),
         "torch's table of kernels has another layout than the one we know");
  layer->node = abi::Node::of(ours);
  top_ = layer;
}

bool is_tracing() { return *torch.tracing_state() != nullptr; }

Index convolution_settings() {
  void* context = torch.context();
  return torch.uses_onednn(context) ? torch.precision(context, abi::kOneDnn, abi::kConvolution)
                                    : -1;
}

}  // namespace mkldnn_bn::libtorch
