// One signature's way to the kernels. In each direction, one call checks the tensors, allocates
// the results, runs the kernels without the GIL, and counts the batch.
#pragma once

#include <memory>

#include "runs.h"

namespace mkldnn_bn::python {

class NormState;

// What a backward does about the gradient sums.
enum class SumsUse : std::uint8_t {
  own,       // works them out and uses them
  to_share,  // leaves them in the state, and makes only the parameters' gradients
  shared,    // takes them from the state, and makes only the others
};

struct Plan : std::enable_shared_from_this<Plan> {
  Plan(const Problem& problem, Engine engine, TensorSpec data, TensorSpec vector,
       TensorSpec relu_bits);

  // `operands` and `options` are the records of _core/call.py. With `differentiated`, a backward
  // may follow. `state`, unless None, holds the batch's statistics. `make`, unless None, makes the
  // output. Returns (output, relu_bits, state), or None, having changed nothing, if there is
  // anything about the call that the Python checks should see or mend first.
  py::object forward(py::handle operands, py::handle options, bool differentiated, py::object state,
                     py::handle make) const;

  // `forward` in two halves. `prepare` does all that concerns statistics and parameters, and
  // returns the state or None. `finish` writes the output, for a state of any plan with this shape,
  // and may do so again. Unless `of_branch` is None, the residual is the input of that state's
  // layer. The kernels of either wait in `queue`, unless that is null. `row` stands for
  // `options.moments`.
  py::object prepare(py::handle operands, py::handle options, py::handle row, py::object state,
                     Queue* queue) const;
  py::object finish(py::handle operands, py::handle first_half, bool differentiated,
                    py::handle of_branch, Queue* queue) const;

  Problem problem;
  Engine engine;
  TensorSpec data;  // the input, the residual, the output and their gradients
  TensorSpec vector;
  TensorSpec relu_bits;
  TensorSpec counter;
  TensorSpec moments;

 private:
  enum class Goal : std::uint8_t { statistics, output, output_and_backward };
  py::object run(py::handle operands, py::handle options, py::handle row, Goal goal,
                 py::object state, py::handle make, Queue* queue) const;
  [[nodiscard]] NewTensor relu_bits_for(py::handle operands) const;
};

// What a forward hands to its backward, besides tensors.
class NormState {
 public:
  // Its float64 table has a column per channel, and these rows. The last two repeat for each
  // segment.
  enum Row : std::uint8_t { kParameters = 0, kSums = 2, kSlopes = 4, kStatistics = 6 };

  explicit NormState(std::shared_ptr<const Plan> plan);
  // With the table of `other`, whose plan may differ in its activation.
  NormState(std::shared_ptr<const Plan> plan, const NormState& other);

  // Lets only the true positions of a contiguous boolean tensor count. A masked plan needs this.
  void restrict_to(py::handle mask);
  // Sets the statistics from a stage's moments.
  void adopt(const double* moments);
  // Sets the statistics to those of `input` alone.
  void measure(py::handle input);
  // Sets them, and the count, from rows of [count, means, biased variances, ...].
  void merge(py::handle rows, Index parts, Index stride);

  // `saved` is the record of _core/call.py, and `needs` says which of the input, weight, bias and
  // residual want a gradient. Returns those, or None if a tensor does not lie as planned.
  py::object backward(py::handle saved, py::handle grad_output, py::handle needs, SumsUse sums,
                      py::handle make, Queue* queue);

  // Turns g, the gradient behind the activation, into the input's, in place, with the state's sums.
  void finish_gradient(py::handle input, py::handle gradient);

  // Points a call at the table.
  void lend(Operands& call);
  [[nodiscard]] double* row(Row index) { return &table_[index * channels()]; }
  [[nodiscard]] Index channels() const { return plan_->problem.shape.channels; }
  [[nodiscard]] Index size() const { return static_cast<Index>(table_.size()); }
  [[nodiscard]] const Plan& plan() const { return *plan_; }

  Engine engine;
  double count;
  bool measured = false;
  std::vector<double> moments;  // as adopted, where channels share their statistics

 private:
  std::shared_ptr<const Plan> plan_;
  std::vector<double> table_;
  std::shared_ptr<void> mask_words_;
  Mask mask_;
};

// Makes a call of `run` from the result of a plan's `forward` or `finish`. `kind` is the `NormCall`
// of _norm/eager.py, and `plan` and `ranks` are its fields.
void add_norm(Run& run, py::object kind, py::handle plan, py::handle operands, py::handle result,
              py::handle ranks);

}  // namespace mkldnn_bn::python
