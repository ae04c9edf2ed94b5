// A run is several consecutive calls of the kernels, which become one node of autograd's graph.
//
// Python first sets up all its calls, and their kernels wait in a queue. So until the run is
// closed, its results must go only to its own further calls. Backward queues its kernels too, as
// far as memory allows.
#pragma once

#include <set>

#include "base/threading.h"
#include "queue.h"

namespace mkldnn_bn::python {

// Tensors, any of which may be None.
using Tensors = std::vector<py::handle>;

// What is left of a call for its backward.
struct Call {
  struct Arguments {
    py::tuple saved;
    py::tuple incoming;  // the gradients of the call's results
    py::tuple needs;     // whether each of its leaves needs a gradient
  };

  // The Python object whose `backward` takes the arguments, and can deal with any.
  [[nodiscard]] py::object in_python() const { return kind(*fields); }

  py::object kind;
  py::tuple fields;
  Index nbytes;  // of its input, and so of its input's gradient
  // Returns the gradients of its first leaves, or None unless the arguments are the usual ones.
  // `fields` outlive the queue.
  std::function<py::object(py::handle fields, const Arguments&, Queue&)> enqueue_backward;
};

// What a node knows of the backward pass that has reached it.
struct BackwardPass {
  bool is_plain;                // nothing watches or differentiates it
  std::optional<Index> number;  // none if it retains its graph
  py::handle is_wanted;         // None, or says for the index of an input whether the pass needs it
  Index least_room;             // the bytes of gradients that may always wait in a queue
};

// The calls of one node. Each tensor that needs a gradient has a slot, and one from outside has one
// for each use.
class Graph {
 public:
  // Empties `saved`, so that each call's tensors are freed as soon as it is done. Returns None, and
  // then the gradients of the inputs.
  [[nodiscard]] py::tuple backward(py::list saved, const py::tuple& given,
                                   const BackwardPass& pass) const;
  [[nodiscard]] py::list calls() const;
  // The indices of the saved tensors that only calls which such a pass skips would read.
  [[nodiscard]] std::set<Index> unread(py::handle is_wanted) const;

 private:
  friend class Run;
  using Gradients = std::vector<py::object>;  // by slot

  struct Step {
    Call call;
    std::size_t first_saved;  // of the tensors that no earlier call saved
    // In `places_`: indices of the node's saved tensors, and slots.
    Range saved, leaves, results;
  };

  [[nodiscard]] std::vector<bool> needs(py::handle is_wanted) const;  // by slot
  // A call's backward runs only if it leads to a wanted input, as a node of its own would.
  [[nodiscard]] std::vector<bool> steps_to_run(py::handle is_wanted) const;
  template <class Item>
  [[nodiscard]] py::tuple gathered(Range places, Item item) const;
  void accumulate(const Step& step, py::handle found, Gradients& gradients, Queue& queue) const;

  Index slots_ = 0;
  std::vector<Step> steps_;
  std::vector<Index> places_;
  std::vector<Index> inputs_;
  std::vector<Index> outputs_;
  std::vector<Index> optional_;  // slots whose gradient is costly, and may not be wanted
};

class Run : public Queue {
 public:
  struct Options {
    bool differentiates;  // autograd is recording
    bool is_single;       // each call runs at once, and has a node of its own
  };

  // `join((graph, outputs, saved), *inputs)` makes a node.
  Run(py::object join, Options options);

  // Whether autograd would record a call that has these leaves.
  [[nodiscard]] bool needs_graph(const Tensors& leaves) const;
  // Notes a call that has a backward. `optional` has the places of some of its leaves.
  void add(Call call, const Tensors& leaves, const Tensors& results, const Tensors& saved,
           Range optional);
  // Notes that a waiting call reads a residual. Backward does not need that, so it might be freed
  // but for the queue, which therefore holds only a few.
  void count_residual();
  // Gives its calls their node. Their kernels may still wait, with those of the next calls.
  void end();
  // Their results may then be read.
  void close();

 private:
  // `first` is where this call's inputs start.
  Index slot_of(py::handle leaf, Index first);
  Index save(py::handle tensor);

  py::object join_;
  Options options_;
  Index residuals_ = 0;
  Graph graph_;
  std::vector<py::object> inputs_, outputs_, saved_;
};

void bind_runs(py::module_& module);

}  // namespace mkldnn_bn::python
