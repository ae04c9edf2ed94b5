#include "runs.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <utility>

namespace mkldnn_bn::python {
namespace {

constexpr Index kNowhere = -1;  // the place of a tensor that is absent, or needs no gradient

// The bytes of gradients that may wait in a queue.
//
// A call that waits has allocated its gradients, and has yet to free what it saved. So calls wait
// only within half of what their backward pass has freed so far, which leaves the peak as it was.
class Room {
 public:
  // For an empty queue.
  void renew(const BackwardPass& pass) {
    const bool goes_on = pass.number && pass.number == pass_;
    nbytes_ = goes_on ? nbytes_ + taken_ / 2 : pass.least_room;
    pass_ = pass.number;
    taken_ = 0;
  }

  void take(Index nbytes, const BackwardPass& pass, Queue& queue) {
    // Larger gradients would scatter the arena's free memory, and their kernels outlast any set-up.
    constexpr Index kMostBytes = Index{32} << 20;
    if (taken_ > 0 && taken_ + nbytes > std::min(nbytes_, kMostBytes)) {
      queue.flush();
      renew(pass);
    }
    taken_ += nbytes;
  }

 private:
  std::optional<Index> pass_;
  Index nbytes_ = 0;
  Index taken_ = 0;
};

thread_local Room room;

Index size_of(const std::vector<Index>& places) { return static_cast<Index>(places.size()); }

Index index_in(const std::vector<py::object>& tensors, py::handle tensor) {
  const auto is_it = [&](const py::object& each) { return each.is(tensor); };
  const auto found = std::find_if(tensors.begin(), tensors.end(), is_it);
  return found == tensors.end() ? kNowhere : found - tensors.begin();
}

py::tuple tuple_of(const std::vector<py::object>& items) {
  py::tuple result(items.size());
  for (std::size_t i = 0; i < items.size(); ++i) result[i] = items[i];
  return result;
}

bool are_plain(const py::tuple& gradients) {
  return std::all_of(gradients.begin(), gradients.end(),
                     [](py::handle each) { return each.is_none() || is_plain_cpu(each); });
}

}  // namespace

std::vector<bool> Graph::needs(py::handle is_wanted) const {
  std::vector<bool> found(slots_, true);
  for (std::size_t i = 0; !is_wanted.is_none() && i < inputs_.size(); ++i) {
    if (std::count(optional_.begin(), optional_.end(), inputs_[i]) > 0)
      found[inputs_[i]] = is_true(is_wanted(i));
  }
  return found;
}

std::vector<bool> Graph::steps_to_run(py::handle is_wanted) const {
  std::vector<bool> runs(steps_.size(), true);
  if (is_wanted.is_none() || steps_.size() == 1) return runs;
  std::vector<bool> of_running_step(slots_, false);
  const auto leads_on = [&](Index slot) -> bool {
    if (slot == kNowhere) return false;
    const auto input = std::find(inputs_.begin(), inputs_.end(), slot);
    if (input == inputs_.end()) return of_running_step[slot];
    return is_true(is_wanted(input - inputs_.begin()));
  };
  for (std::size_t s = 0; s < steps_.size(); ++s) {
    const Step& step = steps_[s];
    runs[s] = std::any_of(places_.begin() + step.leaves.begin, places_.begin() + step.leaves.end,
                          leads_on);
    for (Index i = step.results.begin; i < step.results.end; ++i) {
      if (places_[i] != kNowhere) of_running_step[places_[i]] = runs[s];
    }
  }
  return runs;
}

template <class Item>
py::tuple Graph::gathered(Range places, Item item) const {
  py::tuple result(places.size());
  for (Index i = 0; i < places.size(); ++i) result[i] = item(places_[places.begin + i]);
  return result;
}

void Graph::accumulate(const Step& step, py::handle found, Gradients& gradients,
                       Queue& queue) const {
  for (Index i = step.results.begin; i < step.results.end; ++i) {
    if (places_[i] != kNowhere) gradients[places_[i]] = py::none();
  }
  const Index count = std::min(step.leaves.size(), static_cast<Index>(py::len(found)));
  for (Index i = 0; i < count; ++i) {
    const Index slot = places_[step.leaves.begin + i];
    const py::handle gradient = item_of(found, i);
    if (slot == kNowhere || gradient.is_none()) continue;
    py::object& sum = gradients[slot];
    if (!sum.is_none()) queue.flush();
    sum = sum.is_none() ? borrowed(gradient) : sum + gradient;
  }
}

py::tuple Graph::backward(py::list saved, const py::tuple& given, const BackwardPass& pass) const {
  if (given.size() != outputs_.size()) throw py::value_error("each output needs a gradient");
  Gradients gradients(slots_, py::none());
  for (std::size_t i = 0; i < outputs_.size(); ++i) gradients[outputs_[i]] = given[i];
  const std::vector<bool> needed = needs(pass.is_wanted), runs = steps_to_run(pass.is_wanted);
  const bool is_plain = pass.is_plain && are_plain(given);
  const auto tensor = [&](Index i) { return i == kNowhere ? py::none() : item_of(saved, i); };
  const auto gradient = [&](Index slot) { return slot == kNowhere ? py::none() : gradients[slot]; };
  const auto need = [&](Index slot) { return py::bool_(slot != kNowhere && needed[slot]); };
  Queue queue;
  room.renew(pass);
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    if (!runs[steps_.rend() - step - 1]) continue;
    const Call& call = step->call;
    room.take(call.nbytes, pass, queue);
    const Call::Arguments own{gathered(step->saved, tensor), gathered(step->results, gradient),
                              gathered(step->leaves, need)};
    PyList_SetSlice(saved.ptr(), static_cast<Py_ssize_t>(step->first_saved), PY_SSIZE_T_MAX,
                    nullptr);
    py::object found = is_plain ? call.enqueue_backward(call.fields, own, queue) : py::none();
    if (found.is_none()) {
      queue.flush();
      found = call.in_python().attr("backward")(own.saved, own.incoming, own.needs);
    }
    accumulate(*step, found, gradients, queue);
  }
  queue.flush();
  py::tuple result(1 + inputs_.size());
  result[0] = py::none();
  for (std::size_t i = 0; i < inputs_.size(); ++i) result[1 + i] = gradients[inputs_[i]];
  return result;
}

py::list Graph::calls() const {
  py::list found;
  for (const Step& step : steps_) found.append(step.call.in_python());
  return found;
}

std::set<Index> Graph::unread(py::handle is_wanted) const {
  const std::vector<bool> runs = steps_to_run(is_wanted);
  std::set<Index> found, read{kNowhere};
  for (std::size_t s = 0; s < steps_.size(); ++s) {
    const Range saved = steps_[s].saved;
    (runs[s] ? read : found).insert(places_.begin() + saved.begin, places_.begin() + saved.end);
  }
  for (const Index each : read) found.erase(each);
  return found;
}

Run::Run(py::object join, Options options)
    : Queue(!options.is_single), join_(std::move(join)), options_(options) {}

bool Run::needs_graph(const Tensors& leaves) const {
  return options_.differentiates && std::any_of(leaves.begin(), leaves.end(), requires_grad);
}

Index Run::slot_of(py::handle leaf, Index first) {
  if (leaf.is_none()) return kNowhere;
  if (const Index own = index_in(outputs_, leaf); own != kNowhere) return graph_.outputs_[own];
  if (!requires_grad(leaf)) return kNowhere;
  // A residual that is also the call's input gets its gradient first, as it does from torch's add.
  // That decides how their sum lies.
  const auto is_it = [&](const py::object& each) { return each.is(leaf); };
  const Index place = std::find_if(inputs_.begin() + first, inputs_.end(), is_it) - inputs_.begin();
  inputs_.insert(inputs_.begin() + place, borrowed(leaf));
  return *graph_.inputs_.insert(graph_.inputs_.begin() + place, graph_.slots_++);
}

// A result that the next call reads is saved only once.
Index Run::save(py::handle tensor) {
  if (tensor.is_none()) return kNowhere;
  const Index known = options_.is_single ? kNowhere : index_in(saved_, tensor);
  if (known != kNowhere) return known;
  saved_.push_back(borrowed(tensor));
  return static_cast<Index>(saved_.size()) - 1;
}

void Run::add(Call call, const Tensors& leaves, const Tensors& results, const Tensors& saved,
              Range optional) {
  constexpr std::size_t kUsualPlaces = 64, kUsualTensors = 16;
  std::vector<Index>& places = graph_.places_;
  // Growing step by step would take many allocations, which are slow just after a kernel.
  places.reserve(kUsualPlaces);
  for (auto* slots : {&graph_.inputs_, &graph_.outputs_, &graph_.optional_})
    slots->reserve(kUsualTensors);
  for (auto* tensors : {&inputs_, &outputs_, &saved_}) tensors->reserve(kUsualTensors);
  const auto placed = [&](const Tensors& tensors, auto place_of) {
    const Index begin = size_of(places);
    for (const py::handle each : tensors) places.push_back(place_of(each));
    return Range{begin, size_of(places)};
  };
  const auto new_slot = [&](py::handle result) {
    if (result.is_none()) return kNowhere;
    // So the run's further calls see it as they would once it has its node.
    if (!options_.is_single) py::setattr(result, MKLDNN_BN_STRING(requires_grad), Py_True);
    outputs_.push_back(borrowed(result));
    return graph_.outputs_.emplace_back(graph_.slots_++);
  };
  const Index inputs = size_of(graph_.inputs_), outputs = size_of(graph_.outputs_);
  const Graph::Step& step = graph_.steps_.emplace_back(Graph::Step{
      std::move(call), saved_.size(), placed(saved, [&](py::handle each) { return save(each); }),
      placed(leaves, [&](py::handle each) { return slot_of(each, inputs); }),
      placed(results, new_slot)});
  for (Index i = optional.begin; i < optional.end; ++i)
    graph_.optional_.push_back(places[step.leaves.begin + i]);
  // The last call's tensors come first. autograd then adds a tensor's gradients in the order that
  // separate nodes would give, and a hook on the node finds them where it does on torch's.
  const auto to_front = [](Index first, auto&... lists) {
    (std::rotate(lists.begin(), lists.begin() + first, lists.end()), ...);
  };
  to_front(inputs, inputs_, graph_.inputs_);
  to_front(outputs, outputs_, graph_.outputs_);
  if (options_.is_single) end();
}

void Run::count_residual() {
  constexpr Index kMostResiduals = 8;
  if (++residuals_ % kMostResiduals == 0) flush();
}

void Run::end() {
  if (graph_.steps_.empty()) return;
  std::vector<py::object> arguments = std::exchange(inputs_, {});
  arguments.insert(arguments.begin(),
                   py::make_tuple(std::exchange(graph_, {}), tuple_of(std::exchange(outputs_, {})),
                                  tuple_of(std::exchange(saved_, {}))));
  call_with(join_, tuple_of(arguments));
}

void Run::close() {
  try {
    end();
  } catch (...) {  // layers that were called before an error still update their statistics
    flush();
    throw;
  }
  flush();
}

void bind_runs(py::module_& module) {
  py::class_<Queue>(module, "Queue").def("flush", &Queue::flush);
  py::class_<Run, Queue>(module, "Run")
      .def(py::init([](py::object join, bool differentiates, bool is_single) {
        return std::make_unique<Run>(std::move(join), Run::Options{differentiates, is_single});
      }))
      .def("end", &Run::end)
      .def("close", &Run::close);
  py::class_<Graph>(module, "Graph")
      .def_property_readonly("calls", &Graph::calls)
      .def("unread", &Graph::unread)
      .def("backward", [](const Graph& graph, py::list saved, const py::tuple& given, bool is_plain,
                          std::optional<Index> number, py::handle is_wanted, Index least_room) {
        return graph.backward(std::move(saved), given, {is_plain, number, is_wanted, least_room});
      });
}

}  // namespace mkldnn_bn::python
