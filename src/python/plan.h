// One signature's way to the kernels. In each direction, one call checks the tensors, allocates
// the results, runs the kernels without the GIL, and counts the batch.
#pragma once

#include <memory>

#include "tensors.h"

namespace mkldnn_bn::python {

class Step;

// What a backward does about the gradient sums.
enum class Sums : std::uint8_t {
  own,       // works them out and uses them
  to_share,  // leaves them in the step, and makes only the parameters' gradients
  shared,    // takes them from the step, and makes only the others
};

struct Plan : std::enable_shared_from_this<Plan> {
  Plan(const Problem& problem, Engine engine, TensorSpec data, TensorSpec vector, TensorSpec mask);

  // `operands` and `options` are the records of _core/call.py. With `differentiated`, a backward
  // may follow. `step`, unless None, holds shared statistics. `make`, unless None, makes the
  // output. Returns (output, mask, step), or None, having changed nothing, if there is anything
  // about the call that the Python checks should see or mend first.
  py::object forward(py::handle operands, py::handle options, bool differentiated, py::object step,
                     py::handle make) const;

  Problem problem;
  Engine engine;
  TensorSpec data;  // the input, the residual, the output and their gradients
  TensorSpec vector;
  TensorSpec mask;
  TensorSpec counter;
};

// What a forward hands to its backward, besides tensors.
class Step {
 public:
  // Its float64 table has a column per channel, and these rows.
  enum Row : std::uint8_t { kStatistics = 0, kParameters = 2, kSums = 4, kRows = 6 };

  explicit Step(std::shared_ptr<const Plan> plan);

  // Sets the statistics to those of `input` alone.
  void measure(py::handle input);
  // Sets them, and the count, from rows of [count, means, biased variances, ...].
  void merge(py::handle rows, Index parts, Index stride);

  // `saved` is the record of _core/call.py, and `needs` says which of the input, weight, bias and
  // residual want a gradient. Returns those, or None if a tensor does not lie as planned.
  py::object backward(py::handle saved, py::handle grad_output, py::handle needs, Sums sums,
                      py::handle make);

  [[nodiscard]] double* row(Row index) { return &table_[index * channels()]; }
  [[nodiscard]] Index channels() const { return plan_->problem.shape.channels; }
  [[nodiscard]] const Plan& plan() const { return *plan_; }

  Engine engine;
  double count;

 private:
  std::shared_ptr<const Plan> plan_;
  std::vector<double> table_;
};

}  // namespace mkldnn_bn::python
