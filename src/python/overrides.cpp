// How the kernels under torch's ops reach Python: to plan a new kind of call, and to report calls
// to whoever watches.
#include "overrides.h"

#include <pybind11/stl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "libtorch/generator.h"
#include "libtorch/profiler.h"
#include "overrides/gate.h"
#include "plan.h"

namespace mkldnn_bn::python {
namespace {

using overrides::Outcome;
using overrides::SharedRoute;
using overrides::Value;

py::object to_python(const Value& value, char kind) {
  if (value.tag == Value::kNone || kind == 'g') return py::none();
  if (kind == 'T' || kind == 'W') {
    expect(value.tag == Value::kTensor, "torch's values have another layout than the one we know");
    return python::to_python(value.held);
  }
  if (kind == 'i') return py::int_(value.integer);
  if (kind == 'b') return py::bool_(value.flag);
  if (kind == 'd' || kind == 'x') return py::float_(value.real);
  py::list items;
  for (const Value& item : value.list->items)
    items.append(to_python(item, kind == 'L' ? 'i' : 'b'));
  return py::tuple(items);
}

// torch cannot carry our Python exception through its op. But it may be the program's own, from a
// signal handler or from another thread. So it is raised once the op has returned, as in stock.
void raise_later(py::error_already_set& error) {
  if (syscall(SYS_gettid) != getpid()) {  // only the main thread runs handlers and pending calls
    // Here only a class can be raised. One that another thread has sent has no message to lose.
    if (error.matches(PyExc_Exception) && py::len(error.value().attr("args")) > 0)
      throw std::runtime_error(error.what());
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), error.type().ptr());
    return;
  }
  const auto raise = [](void* pending) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(pending))->restore();
    return -1;
  };
  auto pending = std::make_unique<py::error_already_set>(std::move(error));
  if (Py_AddPendingCall(raise, pending.get()) == 0) std::ignore = pending.release();
}

// Nothing on a thread that Python does not know, such as that of a TorchScript task: whoever waits
// for the task holds the GIL.
template <class Ask>
auto from_python(Ask ask) -> std::optional<decltype(ask())> {
  if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return std::nullopt;
  const py::gil_scoped_acquire with_gil;
  try {
    return ask();
  } catch (py::error_already_set& error) {
    raise_later(error);
    return std::nullopt;
  }
}

// Its functions are those of an `Override`, in mkldnn_bn/_overrides/.
class PythonGate final : public overrides::Gate {
 public:
  PythonGate(std::string signature, py::object override)
      : Gate(std::move(signature)), override_(std::move(override)) {}

 private:
  [[nodiscard]] py::tuple converted(const Value* arguments) const {
    py::tuple all(signature.size());
    for (std::size_t i = 0; i < signature.size(); ++i)
      all[i] = to_python(arguments[i], signature[i]);
    return all;
  }

  std::optional<SharedRoute> plan(const Value* arguments) override {
    return from_python(
        [&] { return override_.attr("plan")(converted(arguments)).cast<SharedRoute>(); });
  }

  std::optional<bool> may_transform(const libtorch::Tensor& weight) override {
    return from_python(
        [&] { return is_true(override_.attr("may_transform")(python::to_python(weight))); });
  }

  void report(const Value* arguments, const Outcome* outcome) override {
    from_python([&] {
      py::object ran = py::none();
      if (outcome) {
        py::list results;
        for (const auto& each : outcome->results)
          results.append(each ? python::to_python(*each) : py::none());
        const py::bytes statistics(reinterpret_cast<const char*>(outcome->statistics.data()),
                                   outcome->statistics.size() * sizeof(double));
        ran = py::make_tuple(results, statistics);
      }
      override_.attr("report")(converted(arguments), ran);
      return true;
    });
  }

  py::object override_;
};

}  // namespace

void bind_overrides(py::module_& module) {
  using Text = const std::string&;
  using overrides::Transforms;
  module.def("use_dispatcher", [](Text library, std::uint16_t cpu, std::uint16_t composite) {
    libtorch::load_dispatcher(Symbols(library), {cpu, composite});
  });
  module.def("use_generator", [](Text library) { libtorch::load_generator(Symbols(library)); });
  py::class_<PythonGate, std::unique_ptr<PythonGate, py::nodelete>>(module, "Gate")
      .def(py::init<std::string, py::object>())
      .def("install", [](PythonGate& gate, Text op) { gate.install(op); })
      .def("serve", [](PythonGate& gate, bool on) { gate.serving = on; })
      .def("forget_routes", [](PythonGate& gate) { gate.forget_routes(); });
  const py::class_<overrides::Route, SharedRoute> route(module, "Route");
  module.def("norm_route", [](const Plan& plan, const TensorSpec& saved, bool backward) {
    return overrides::norm_route(plan.problem, {plan.data, plan.vector, saved}, backward);
  });
  module.def("bernoulli_route", [](std::vector<Index> shape, std::vector<Index> strides, Text dtype,
                                   std::uint64_t one) {
    return overrides::bernoulli_route({std::move(shape), std::move(strides), dtype}, one);
  });
  py::enum_<Transforms>(module, "Transforms")
      .value("none", Transforms::none)
      .value("all", Transforms::all)
      .value("by_weight", Transforms::by_weight);
  module.def("allow_transforms", [](Transforms allowed) { overrides::transforms = allowed; });
  module.def("watch_thread", [](int change) { overrides::watchers_of_thread += change; });
  module.def("let_idle_gates_report", [](bool on) { overrides::idle_gates_report = on; });
  module.def("hide_inner_ops", [](bool on) { libtorch::hides_inner_ops = on; });
  module.def("watch_everywhere", [] { ++overrides::watchers_everywhere; });
}

}  // namespace mkldnn_bn::python
