#include "queue.h"

#include <utility>

namespace mkldnn_bn::python {

void Queue::submit(Queue* queue, Launch launch) {
  Queue own(false);
  Queue& waiting = queue ? *queue : own;
  waiting.launches_.push_back(std::move(launch));
  if (!waiting.waits_) waiting.flush();
}

void Queue::flush() {
  if (launches_.empty()) return;
  const std::vector<Launch> launches = std::exchange(launches_, {});
  std::vector<Index> results;
  results.reserve(launches.size());
  {
    const py::gil_scoped_release without_gil;
    for (const Launch& launch : launches) results.push_back(launch.kernels());
  }
  for (std::size_t i = 0; i < launches.size(); ++i) {
    if (launches[i].afterwards) launches[i].afterwards(results[i]);
  }
}

void* Fitter::operator()(const TensorSpec& spec, py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  if (const std::optional<void*> data = spec.find(tensor)) {
    found.push_back(borrowed(tensor));
    return *data;
  }
  if (queue) queue->flush();
  if (const std::optional<NewTensor> rearranged = spec.rearranged(tensor)) {
    found.push_back(rearranged->tensor);
    return rearranged->data;
  }
  const NewTensor fitting = spec.create();
  copy(tensor, found.emplace_back(fitting.tensor));
  return fitting.data;
}

}  // namespace mkldnn_bn::python
