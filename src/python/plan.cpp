#include "plan.h"

#include "libtorch/profiler.h"
#include "memory/arena.h"
#include "norm/batch_norm.h"
#include "norm/channels.h"
#include "norm/engine.h"
#include "norm/segments.h"

namespace mkldnn_bn::python {
namespace {

// Among those that a backward may save.
bool has_inference_tensor(py::handle operands) {
  return is_inference(MKLDNN_BN_FIELD(operands, input)) ||
         is_inference(MKLDNN_BN_FIELD(operands, weight)) ||
         is_inference(MKLDNN_BN_FIELD(operands, residual));
}

// The batch counter. An ordinary one is changed where it lies, which spares torch's dispatcher.
class Counter {
 public:
  Counter(const TensorSpec& spec, py::object tensor)
      : tensor_(std::move(tensor)), data_(spec.find(tensor_).value_or(nullptr)) {}

  // The weight of the next batch in a cumulative average.
  [[nodiscard]] double momentum() const {
    if (tensor_.is_none()) return 0;
    return 1 / (1 + (data_ ? static_cast<double>(value()) : py::float_(tensor_).cast<double>()));
  }

  void add(Index batches) const {
    if (batches == 0) return;
    if (data_) {
      write_as(data_, 0, static_cast<std::uint64_t>(value()) + batches);
      increment_version(tensor_);
    } else if (!tensor_.is_none()) {
      tensor_.attr("add_")(batches);
    }
  }

 private:
  [[nodiscard]] std::int64_t value() const { return read_as<std::int64_t>(data_, 0); }

  py::object tensor_;
  void* data_;
};

// Reaches torch through an `OpaqueResults`, from code that does not hold the GIL.
class TorchHost : public onednn::Host {
 public:
  TorchHost(const TensorSpec& spec, py::handle results, NewTensor& result)
      : spec_(spec), results_(results), result_(result) {}

  static bool is_offered(py::handle results) {
    return !results.is_none() && is_true(MKLDNN_BN_FIELD(results, can_host));
  }

  void* run(float* vectors, Index row_length) override {
    const py::gil_scoped_acquire with_gil;
    const auto size = static_cast<py::ssize_t>(onednn::kRows * row_length * sizeof(float));
    result_.tensor = results_.attr("run_primitive")(py::memoryview::from_memory(vectors, size));
    return result_.data = spec_.require(result_.tensor);
  }

  void* allocate() override {
    const py::gil_scoped_acquire with_gil;
    result_ = spec_.create(results_);
    return result_.data;
  }

 private:
  const TensorSpec& spec_;
  py::handle results_;
  NewTensor& result_;
};

}  // namespace

Plan::Plan(const Problem& problem, Engine engine, TensorSpec data, TensorSpec vector,
           TensorSpec relu_bits)
    : problem(problem),
      engine(engine),
      data(std::move(data)),
      vector(std::move(vector)),
      relu_bits(std::move(relu_bits)),
      counter({}, {}, "int64"),
      moments({1 + 2 * segments(problem) * problem.shape.channels}, {1}, "float64") {
  const Shape& shape = problem.shape;
  if ((this->data.nbytes() != 0 && this->data.nbytes() != bytes(shape)) ||
      this->vector.nbytes() != shape.channels * size_of(problem.vector_dtype) ||
      this->relu_bits.nbytes() != segmented::relu_bits_bytes(problem)) {
    throw py::value_error("the tensors of a plan must have the sizes of its problem");
  }
}

py::object Plan::forward(py::handle operands, py::handle options, bool differentiated,
                         py::object state, py::handle make) const {
  const Goal goal = differentiated ? Goal::output_and_backward : Goal::output;
  return run(operands, options, MKLDNN_BN_FIELD(options, moments), goal, std::move(state), make,
             nullptr);
}

py::object Plan::prepare(py::handle operands, py::handle options, py::handle row, py::object state,
                         Queue* queue) const {
  return run(operands, options, row, Goal::statistics, std::move(state), py::none(), queue);
}

// With a bit per value, ReLU's backward needs no residual, and in a frozen layer no input either.
NewTensor Plan::relu_bits_for(py::handle operands) const {
  if (problem.activation != Activation::relu || problem.shape.masked) return {};
  if (relu_bits.nbytes() != segmented::relu_bits_bytes(problem)) {
    throw std::logic_error("the plan was made for another instruction set");
  }
  const bool frozen = problem.source == Source::running &&
                      !requires_grad(MKLDNN_BN_FIELD(operands, weight)) &&
                      !requires_grad(MKLDNN_BN_FIELD(operands, bias));
  return frozen || !MKLDNN_BN_FIELD(operands, residual).is_none() ? relu_bits.create()
                                                                  : NewTensor{};
}

py::object Plan::run(py::handle operands, py::handle options, py::handle row, Goal goal,
                     py::object state_object, py::handle make, Queue* queue) const {
  const bool differentiated = goal == Goal::output_and_backward;
  const py::object input = MKLDNN_BN_FIELD(operands, input);
  const py::object residual = MKLDNN_BN_FIELD(operands, residual);
  const py::object weight = MKLDNN_BN_FIELD(operands, weight);
  const py::object mean = MKLDNN_BN_FIELD(operands, running_mean);
  const py::object variance = MKLDNN_BN_FIELD(operands, running_var);
  const py::object momentum = MKLDNN_BN_FIELD(options, momentum);
  Forward call;
  Finder find;
  call.input = find(data, input);
  const void* moments = find(this->moments, row);
  call.residual = find(data, residual);
  call.running_mean = find(vector, mean);
  call.running_var = find(vector, variance);
  const Parameters parameters{find(vector, weight), find(vector, MKLDNN_BN_FIELD(operands, bias)),
                              find(vector, MKLDNN_BN_FIELD(operands, slope))};
  const bool training = problem.source != Source::running;
  if (!find.found || MKLDNN_BN_FIELD(options, training).ptr() != (training ? Py_True : Py_False) ||
      !(momentum.is_none() || PyFloat_CheckExact(momentum.ptr())) ||
      mean.is_none() != variance.is_none() || (mean.is_none() && !training) ||
      requires_grad(mean) || requires_grad(variance) ||
      (differentiated && has_inference_tensor(operands))) {
    return py::none();
  }

  if (queue && momentum.is_none()) queue->flush();  // which may count a batch of this layer
  Counter batches(counter, MKLDNN_BN_FIELD(operands, counter));
  call.momentum = momentum.is_none() ? batches.momentum() : PyFloat_AS_DOUBLE(momentum.ptr());
  call.cumulative = momentum.is_none();
  call.skip_nonfinite = py::bool_(MKLDNN_BN_FIELD(options, skip_nonfinite));
  call.threads = libtorch::threads();
  const bool hosted = TorchHost::is_offered(make) && suits_a_host(problem, call, engine);
  NewTensor output = goal == Goal::statistics || hosted ? NewTensor{} : data.create(make);
  TorchHost host(data, make, output);
  const NewTensor bits = differentiated ? relu_bits_for(operands) : NewTensor{};
  call.output = output.data;
  call.relu_bits = bits.data;
  if (state_object.is_none()) state_object = py::cast(NormState(shared_from_this()));
  auto& state = state_object.cast<NormState&>();
  if (&state.plan() != this) throw py::value_error("the state belongs to another plan");
  state.lend(call);
  // A host is only offered to a call without a queue, which this one outlasts.
  const auto kernels = [this, call, parameters, moments, &state,
                        host = hosted ? &host : nullptr]() mutable -> Index {
    const libtorch::Event event(libtorch::kNormForward);
    if (moments && problem.source == Source::batch)
      state.adopt(static_cast<const double*>(moments));
    call.statistics_given = state.measured;
    load_parameters(problem, parameters, call);
    if (data.nbytes() > 0) {
      const auto outcome = mkldnn_bn::forward(problem, call, engine, host);
      state.engine = outcome.engine;
      return outcome.batches;
    }
    const bool others_have_values = call.count > 0 && call.running_mean;
    return others_have_values ? segmented::update_running_statistics(problem, call) : 1;
  };
  Queue::submit(queue, {kernels,
                        [batches = std::move(batches)](Index accepted) { batches.add(accepted); },
                        {borrowed(operands), borrowed(row), state_object}});
  if (goal == Goal::statistics) return state_object;
  return py::make_tuple(output.tensor, bits.tensor, state_object);
}

py::object Plan::finish(py::handle operands, py::handle first_half, bool differentiated,
                        py::handle of_branch, Queue* queue) const {
  auto& prepared = first_half.cast<NormState&>();
  auto* branch = of_branch.is_none() ? nullptr : of_branch.cast<NormState*>();
  const Index channels = problem.shape.channels;
  if (branch && branch->channels() != channels)
    throw py::value_error("the state has other channels");
  Forward call;
  Finder find;
  call.input = find(data, MKLDNN_BN_FIELD(operands, input));
  call.residual = find(data, MKLDNN_BN_FIELD(operands, residual));
  const void* slope = find(vector, MKLDNN_BN_FIELD(operands, slope));
  if (!find.found || (differentiated && has_inference_tensor(operands))) return py::none();

  py::object state_object = py::cast(NormState(shared_from_this(), prepared));
  auto& state = state_object.cast<NormState&>();
  state.lend(call);
  if (branch) {
    call.branch.problem = &branch->plan().problem;
    branch->lend(call.branch.operands);
  }
  const NewTensor output = data.create();
  const NewTensor bits = differentiated ? relu_bits_for(operands) : NewTensor{};
  call.output = output.data;
  call.relu_bits = bits.data;
  call.statistics_given = true;
  const auto kernels = [this, call, slope, &state, &prepared] {
    const libtorch::Event event(libtorch::kNormForward);
    // The first half may only now have run.
    std::copy_n(prepared.row(NormState::kParameters), state.size(), call.parameters);
    for (Index c = 0; slope && c < state.channels(); ++c)
      call.slopes[c] = read(slope, problem.vector_dtype, c);
    return mkldnn_bn::forward(problem, call, Engine::simd).batches;
  };
  py::object result = py::make_tuple(output.tensor, bits.tensor, state_object);
  Queue::submit(
      queue,
      {kernels, {}, {result, borrowed(operands), borrowed(first_half), borrowed(of_branch)}});
  return result;
}

void add_norm(Run& run, py::object kind, py::handle plan, py::handle operands, py::handle result,
              py::handle ranks) {
  const py::object input = MKLDNN_BN_FIELD(operands, input);
  const py::object weight = MKLDNN_BN_FIELD(operands, weight);
  const py::object bias = MKLDNN_BN_FIELD(operands, bias);
  const py::object residual = MKLDNN_BN_FIELD(operands, residual);
  const py::object slope = MKLDNN_BN_FIELD(operands, slope);
  const py::object mask = MKLDNN_BN_FIELD(operands, mask);
  const py::handle output = item_of(result, 0), bits = item_of(result, 1), none = Py_None;
  auto& state = item_of(result, 2).cast<NormState&>();
  const Problem& problem = state.plan().problem;
  // The output is never saved, because models modify it in place. Backward works out the
  // activation's input again, or reads a bit per value where that would need the residual.
  const bool recomputed = bits.is_none() && problem.activation != Activation::none;
  const bool is_fixed = problem.source == Source::running;
  const bool frozen = is_fixed && !requires_grad(weight) && !requires_grad(bias);
  const bool unread = frozen && !recomputed && state.engine == Engine::simd &&
                      !is_true(MKLDNN_BN_FIELD(input, is_mkldnn));
  // The state has the parameters' values. Their tensors serve higher derivatives, and as in stock,
  // autograd watches the weight for changes and not the bias.
  const Tensors saved{unread ? none : input, recomputed ? residual : none, bits,
                      frozen ? none : weight, mask};
  const auto enqueue = [&state, is_usual = ranks.is_none() && slope.is_none()](
                           py::handle /*fields*/, const Call::Arguments& given, Queue& queue) {
    const py::handle gradient = item_of(given.incoming, 0);
    if (!is_usual || gradient.is_none()) return py::object(py::none());
    return state.backward(given.saved, gradient, given.needs, SumsUse::own, Py_None, &queue);
  };
  const py::tuple fields =
      py::make_tuple(plan, item_of(result, 2), ranks, bias, slope, !residual.is_none());
  // With fixed statistics only the parameters need sums, and saliency maps want neither.
  run.add({std::move(kind), fields, state.plan().data.nbytes(), enqueue},
          {input, weight, bias, residual, slope}, {output}, saved,
          is_fixed ? Range{1, 3} : Range{});
  if (!residual.is_none()) run.count_residual();
  if (unread) run.flush();  // so that its input is not kept
}

NormState::NormState(std::shared_ptr<const Plan> plan)
    : engine(plan->data.nbytes() > 0 ? plan->engine : Engine::simd),
      count(plan->data.nbytes() > 0 ? static_cast<double>(values_per_channel(plan->problem.shape))
                                    : 0),
      plan_(std::move(plan)),
      table_((kStatistics + 2 * segments(plan_->problem)) * channels()) {}

NormState::NormState(std::shared_ptr<const Plan> plan, const NormState& other) : NormState(other) {
  const Problem& before = std::exchange(plan_, std::move(plan))->problem;
  if (before.shape.channels != channels() || segments(before) != segments(plan_->problem)) {
    throw py::value_error("the state has other channels or segments");
  }
  engine = Engine::simd;
}

void NormState::restrict_to(py::handle mask) {
  const Shape& shape = plan_->problem.shape;
  if (!shape.masked) throw py::value_error("the plan has no mask");
  const Index positions = values_per_channel(shape);
  const auto* counts =
      static_cast<const std::uint8_t*>(TensorSpec({positions}, {1}, "uint8").require(mask));
  const int threads = libtorch::threads();
  const py::gil_scoped_release without_gil;
  mask_words_ = arena::scratch(simd::relu_bits_bytes(shape));
  simd::write_mask(shape, counts, mask_words_.get(), threads);
  Index total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < positions; ++i) total += counts[i] != 0;
  mask_ = {mask_words_.get(), 0};
  while (total > 0 && !counts[mask_.first]) ++mask_.first;
  count = static_cast<double>(total);
}

void NormState::adopt(const double* given) {
  const Problem& problem = plan_->problem;
  const Index size = 2 * segments(problem) * channels();
  std::memcpy(row(kStatistics), given + 1, size * sizeof(double));
  measured = true;
  if (problem.shape.pooled == 1) return;
  moments.assign(row(kStatistics), row(kStatistics) + size);
  for (Index start = 0; start < size; start += 2 * channels()) {
    pool_statistics(problem.shape, row(kStatistics) + start, 0, channels());
  }
}

void NormState::lend(Operands& call) {
  call.statistics = row(kStatistics);
  call.parameters = row(kParameters);
  call.slopes = row(kSlopes);
  call.count = count;
  call.mask = mask_;
  call.threads = libtorch::threads();
}

void NormState::finish_gradient(py::handle input, py::handle gradient) {
  const void* values = plan_->data.require(input);
  void* result = plan_->data.require(gradient);
  PreparedNorm norm{&plan_->problem, {}};
  lend(norm.operands);
  const py::gil_scoped_release without_gil;
  const libtorch::Event event(libtorch::kNormBackward);
  mkldnn_bn::finish_gradient(norm, values, row(kSums), result);
}

void NormState::measure(py::handle input) {
  Forward call;
  call.input = plan_->data.require(input);
  lend(call);
  const py::gil_scoped_release without_gil;
  const libtorch::Event event(libtorch::kNormForward);
  if (call.input) mkldnn_bn::forward(plan_->problem, call, Engine::simd);
}

void NormState::merge(py::handle rows, Index parts, Index stride) {
  if (parts < 1 || stride <= 2 * channels()) throw py::value_error("the rows are too short");
  const void* data = TensorSpec({parts, stride}, {stride, 1}, "float64").require(rows);
  count = merge_statistics(static_cast<const double*>(data), parts, stride, channels(),
                           row(kStatistics));
  measured = true;
}

py::object NormState::backward(py::handle saved, py::handle grad_output, py::handle needs,
                               SumsUse sums, py::handle make, Queue* queue) {
  const Plan& plan = *plan_;
  const Problem& problem = plan.problem;
  Backward call;
  Finder find;
  call.input = find(plan.data, item_of(saved, 0));
  call.residual = find(plan.data, item_of(saved, 1));
  call.relu_bits = find(plan.relu_bits, item_of(saved, 2));
  if (!find.found) return py::none();
  // A concatenation hands each of its parts a slice of its gradient.
  call.grad_output = find(plan.data, grad_output);
  if (queue && !find.found) queue->flush();
  const std::optional<NewTensor> copy =
      find.found ? NewTensor{} : plan.data.rearranged(grad_output);
  if (!copy) return py::none();
  if (copy->data) call.grad_output = copy->data;

  enum Operand : std::uint8_t { kInput, kWeight, kBias, kResidual };
  const auto wanted = [&](Operand operand) { return is_true(item_of(needs, operand)); };
  const auto new_data = [&](bool want) {
    return want && sums != SumsUse::to_share ? plan.data.create(make) : NewTensor{};
  };
  const auto new_vector = [&](bool want) {
    return want && sums != SumsUse::shared ? plan.vector.create() : NewTensor{};
  };
  const bool activated = problem.activation != Activation::none || problem.shape.masked;
  lend(call);
  // torch's backward knows only the batch's own statistics.
  const bool hosted = wanted(kInput) && problem.source == Source::batch &&
                      engine == Engine::onednn && TorchHost::is_offered(make) &&
                      suits_a_host(problem, call, plan.engine);
  NewTensor input = new_data(wanted(kInput) && !hosted);
  TorchHost host(plan.data, make, input);
  const NewTensor weight = new_vector(wanted(kWeight));
  const NewTensor bias = new_vector(wanted(kBias));
  NewTensor residual = new_data(wanted(kResidual) && activated);
  call.grad_input = input.data;
  call.grad_weight = weight.data;
  call.grad_bias = bias.data;
  call.grad_residual = residual.data;
  if (wanted(kResidual) && !activated) {
    residual.tensor = borrowed(grad_output);
  }
  if (sums != SumsUse::own && segments(problem) > 1)
    throw py::value_error("segments share no sums");
  call.sums = sums == SumsUse::own ? nullptr : row(kSums);
  call.sums_given = sums == SumsUse::shared;
  // A host is only offered to a call without a queue, which this one outlasts.
  const auto kernels = [this, call, host = hosted ? &host : nullptr] {
    const libtorch::Event event(libtorch::kNormBackward);
    if (plan_->data.nbytes() > 0) {
      const Engine ran = mkldnn_bn::backward(plan_->problem, call, engine, host);
      if (engine == Engine::automatic) engine = ran;  // only in a state that no forward made
    } else {
      for (Index c = 0; c < channels(); ++c) store_sums(plan_->problem, call, c, 0, {});
    }
    return Index{0};
  };
  Queue::submit(queue, {kernels,
                        {},
                        {borrowed(saved), borrowed(grad_output), copy->tensor, input.tensor,
                         weight.tensor, bias.tensor, residual.tensor}});
  return py::make_tuple(input.tensor, weight.tensor, bias.tensor, residual.tensor);
}

}  // namespace mkldnn_bn::python
