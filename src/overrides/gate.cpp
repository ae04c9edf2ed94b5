#include "gate.h"

#include "base/fork_safe_mutex.h"

namespace mkldnn_bn::overrides {
namespace {

constexpr std::size_t kMostRoutes = 4096;

void append(std::string& key, const Index* numbers, Index count) {
  key.append(reinterpret_cast<const char*>(numbers), count * sizeof(Index));
}

void append(std::string& key, Index number) { append(key, &number, 1); }

bool append_tensor(std::string& key, const libtorch::Tensor* tensor) {
  if (tensor && !tensor->is_dense_cpu()) return false;
  const Index rank = tensor ? tensor->rank() : -1;
  append(key, rank);
  if (!tensor) return true;
  append(key, tensor->dtype());
  append(key, tensor->shape(), rank);
  append(key, tensor->strides(), rank);
  return true;
}

void append_list(std::string& key, const Value& value, bool of_flags) {
  if (value.tag == Value::kNone) return append(key, -1);
  const libtorch::Values& items = value.list->items;
  append(key, items.end() - items.begin());
  for (const Value& item : items) append(key, of_flags ? item.flag : item.integer);
}

}  // namespace

Gate::Gate(std::string signature) : signature(std::move(signature)) {}

std::optional<std::string> Gate::key_of(const Value* arguments) {
  std::string key;
  key.reserve(512);
  for (std::size_t i = 0; i < signature.size(); ++i) {
    const Value& value = arguments[i];
    const char kind = signature[i];
    if ((kind == 'T' || kind == 'W') && !append_tensor(key, value.tensor())) return std::nullopt;
    if (kind == 'L' || kind == 'B') append_list(key, value, kind == 'B');
    if (kind == 'i' || kind == 'd') append(key, value.integer);
    if (kind == 'b') append(key, value.flag);
    if (kind != 'W') continue;
    if (!value.tensor()) return std::nullopt;
    const Transforms allowed = transforms;
    append(key, allowed == Transforms::by_weight ? may_transform(value.held).value_or(false)
                                                 : allowed == Transforms::all);
    append(key, libtorch::convolution_settings());
    append(key, libtorch::threads() == 1);  // torch then has other kernels, and so other layouts
  }
  return key;
}

SharedRoute Gate::route_for(const Value* arguments) {
  std::optional<std::string> key = key_of(arguments);
  if (!key) return nullptr;
  {
    const std::scoped_lock lock(fork_safe_mutex<Gate>());
    if (const auto found = routes_.find(*key); found != routes_.end()) return found->second;
  }
  const std::optional<SharedRoute> planned = plan(arguments);
  if (!planned) return nullptr;
  // Another thread may have changed a setting meanwhile, which Python would have seen.
  if (key != key_of(arguments)) return *planned;
  const std::scoped_lock lock(fork_safe_mutex<Gate>());
  if (routes_.size() == kMostRoutes) routes_.clear();
  return routes_[std::move(*key)] = *planned;
}

void Gate::forget_routes() {
  const std::scoped_lock lock(fork_safe_mutex<Gate>());
  routes_.clear();
}

bool Gate::call(libtorch::Stack& stack) {
  const bool serves = serving.load(std::memory_order_relaxed);
  if (!serves && !idle_gates_report) return false;
  // The tracer pauses inside an op that it has recorded. For any other, such as a convolution, it
  // records the ops that torch's kernel calls, and would take our result for a constant.
  if (libtorch::is_tracing()) return false;
  Value* arguments = stack.end() - signature.size();
  const SharedRoute route = serves ? route_for(arguments) : nullptr;
  Outcome outcome;
  bool ran = false;
  try {
    ran = route && route->run(arguments, outcome);
  } catch (const libtorch::OutOfMemory&) {
    ran = false;  // torch needs no copies, or else has its own error
  }
  if (watchers_of_thread > 0 || watchers_everywhere > 0)
    report(arguments, ran ? &outcome : nullptr);
  if (!ran) return false;
  const std::vector<Owned>& results = outcome.results;
  for (std::size_t i = 0; i < results.size(); ++i)
    libtorch::replace(arguments[i], results[i].get());
  libtorch::pop(stack, signature.size() - std::max<std::size_t>(results.size(), 1));
  return true;
}

}  // namespace mkldnn_bn::overrides
