// Kernels that wait until Python has set up several calls.
//
// A kernel leaves the caches cold, and Python is several times slower after one. So it first does
// its part for a whole run of calls, and their kernels then follow one another without it.
#pragma once

#include <functional>

#include "tensors.h"

namespace mkldnn_bn::python {

class Queue {
 public:
  struct Launch {
    std::function<Index()> kernels;         // runs without the GIL
    std::function<void(Index)> afterwards;  // may be empty. It gets the kernels' result.
    std::vector<py::object> kept;           // whatever owns the memory that they use
  };

  explicit Queue(bool waits = true) : waits_(waits) {}

  // The kernels of a call that has no queue run at once.
  static void submit(Queue* queue, Launch launch);
  // Keeps it alive for as long as the last call waits.
  void keep(py::handle owner) {
    if (!launches_.empty()) launches_.back().kept.push_back(borrowed(owner));
  }
  // Until this is called, the results of the calls hold anything.
  void flush();

 private:
  bool waits_;
  std::vector<Launch> launches_;
};

// Finds tensors, and copies those that are not as planned.
struct Fitter {
  Fitter(py::handle copy, Queue* queue) : copy(copy), queue(queue) { found.reserve(kUsualTensors); }

  void* operator()(const TensorSpec& spec, py::handle tensor);

  // For unusual ones. `copy(tensor, destination)` raises if the tensor has another shape or dtype.
  py::handle copy;
  Queue* queue;  // that may have yet to write the tensors
  std::vector<py::object> found;

 private:
  static constexpr std::size_t kUsualTensors = 12;
};

}  // namespace mkldnn_bn::python
