// The routes of `aten::native_batch_norm`, `aten::native_group_norm` and their backwards.
//
// torch saves the mean and the inverse deviation in the parameters' dtype. That rounding costs 7e-3
// of the weight's gradient at a mean of 1000. So the saved mean's storage goes on behind its last
// value, with both in float64. Where a hook has copied it, backward measures the input again.
#include <algorithm>

#include "libtorch/profiler.h"
#include "norm/batch_norm.h"
#include "norm/channels.h"
#include "route.h"

namespace mkldnn_bn::overrides {
namespace {

// What the saved tensors hold for one segment and group of channels.
struct Saved {
  double mean;
  double invstd;
};

double epsilon_of(DType dtype) {
  constexpr double kEpsilons[] = {0x1p-23, 0x1p-52, 0x1p-7, 0x1p-10};
  return kEpsilons[static_cast<int>(dtype)];
}

class Norm : public Route {
 public:
  Norm(const Problem& problem, NormTensors tensors)
      : problem_(problem),
        tensors_(std::move(tensors)),
        channels_(problem.shape.channels),
        groups_(channels_ / problem.shape.pooled),
        is_group_(problem.segment > 0),
        measures_(problem.source == Source::batch) {}

 protected:
  // Gives a call all but its other tensors. Its parameters lie in `table`.
  void start(Operands& call, const Parameters& parameters, std::vector<double>& table,
             Outcome& outcome) const {
    table.resize(2 * channels_);
    outcome.statistics.resize(2 * segments(problem_) * channels_);
    call.parameters = table.data();
    call.statistics = outcome.statistics.data();
    call.count = static_cast<double>(values_per_channel(problem_.shape));
    call.threads = libtorch::threads();
    load_parameters(problem_, parameters, call);
  }

  // Calls `visit(its place in the saved tensors, the mean of its first channel)` for each.
  template <class Visit>
  void for_each_group(const Operands& call, Visit visit) const {
    for (Index segment = 0; segment < segments(problem_); ++segment) {
      double* means = call.statistics + segment * 2 * channels_;
      for (Index g = 0; g < groups_; ++g)
        visit(segment * groups_ + g, means + g * problem_.shape.pooled);
    }
  }

  [[nodiscard]] Saved saved_from(const double* mean) const {
    return {*mean, 1 / std::sqrt(mean[channels_] + problem_.eps)};
  }
  [[nodiscard]] Index exact_bytes() const {
    return tensors_.saved.elements() * Index{sizeof(Saved)};
  }

  const Problem problem_;
  const NormTensors tensors_;
  const Index channels_;
  const Index groups_;
  const bool is_group_;
  const bool measures_;
};

class NormForward final : public Norm {
 public:
  using Norm::Norm;

  bool run(const Value* arguments, Outcome& outcome) const override {
    enum Argument : std::uint8_t { kInput, kWeight, kBias, kMean, kVariance, kMomentum = 6 };
    const libtorch::Event event(libtorch::kNormForward);
    const Spec& vector = tensors_.vector;
    Fitter fit;
    Forward call;
    std::vector<double> table;
    call.input = fit.read(tensors_.data, arguments[kInput]);
    start(call, {fit.read(vector, arguments[kWeight]), fit.read(vector, arguments[kBias]), nullptr},
          table, outcome);
    if (!is_group_) {
      const auto find = [&](const Value& value) {
        return measures_ ? fit.update(vector, value) : const_cast<void*>(fit.read(vector, value));
      };
      call.running_mean = find(arguments[kMean]);
      call.running_var = find(arguments[kVariance]);
      call.momentum = arguments[kMomentum].real;
    }
    call.output = add_result(outcome, tensors_.data);
    void* mean = add_result(outcome, tensors_.saved, true, exact_bytes());
    void* invstd = add_result(outcome, tensors_.saved);
    forward(problem_, call, Engine::simd);
    fit.write_back();
    if (measures_) save(call, mean, invstd);
    return true;
  }

 private:
  void save(const Operands& call, void* mean, void* invstd) const {
    void* exact = static_cast<char*>(mean) + tensors_.saved.nbytes();
    with_dtype(problem_.vector_dtype, [&](auto dtype) {
      for_each_group(call, [&](Index place, const double* statistics) {
        const Saved saved = saved_from(statistics);
        write(mean, dtype, place, saved.mean);
        write(invstd, dtype, place, saved.invstd);
        write_as(exact, place, saved);
      });
    });
  }
};

class NormBackward final : public Norm {
 public:
  using Norm::Norm;

  bool run(const Value* arguments, Outcome& outcome) const override {
    enum Argument : std::uint8_t { kGradient, kInput, kNeeds = 9 };
    const Value* needs = arguments[kNeeds].list->items.begin();
    const Value& weight = arguments[is_group_ ? 4 : 2];
    // The mean, and after it the inverse deviation or the running variance.
    const Value* statistics = arguments + (is_group_ ? 2 : measures_ ? 5 : 3);
    const libtorch::Event event(libtorch::kNormBackward);
    Fitter fit;
    Backward call;
    std::vector<double> table;
    call.grad_output = fit.read(tensors_.data, arguments[kGradient]);
    call.input = fit.read(tensors_.data, arguments[kInput]);
    start(call, {fit.read(tensors_.vector, weight), nullptr, nullptr}, table, outcome);
    Forward earlier;
    static_cast<Operands&>(earlier) = call;
    if (measures_) {
      recover(earlier, statistics, fit);
    } else {
      earlier.running_mean = const_cast<void*>(fit.read(tensors_.vector, statistics[0]));
      earlier.running_var = const_cast<void*>(fit.read(tensors_.vector, statistics[1]));
      load_running_statistics(problem_, earlier);
    }
    call.grad_input = add_result(outcome, tensors_.data, needs[0].flag);
    call.grad_weight = add_result(outcome, tensors_.vector, needs[1].flag);
    call.grad_bias = add_result(outcome, tensors_.vector, needs[2].flag);
    backward(problem_, call, Engine::simd);
    return true;
  }

 private:
  // Sets the statistics that forward used. Where an exact one does not round to what was saved,
  // someone has changed that, and the saved one counts.
  void recover(const Forward& call, const Value* saved, Fitter& fit) const {
    const Spec& spec = tensors_.saved;
    const void* means = fit.read(spec, saved[0]);
    const void* invstds = fit.read(spec, saved[1]);
    const libtorch::Tensor& holder = *saved[0].tensor();
    const bool has_exact = spec.fits(holder) && holder.room() == spec.nbytes() + exact_bytes();
    const void* exact = static_cast<const char*>(means) + spec.nbytes();
    if (!has_exact) forward(problem_, call, Engine::simd);
    const double rounding = 8 * epsilon_of(problem_.vector_dtype);
    with_dtype(problem_.vector_dtype, [&](auto dtype) {
      for_each_group(call, [&](Index place, double* to) {
        const Saved given{read(means, dtype, place), read(invstds, dtype, place)};
        Saved found = has_exact ? read_as<Saved>(exact, place) : saved_from(to);
        const double scale = std::abs(given.mean) + 1 / given.invstd;
        if (!(std::abs(found.mean - given.mean) <= rounding * scale)) found.mean = given.mean;
        if (!(std::abs(found.invstd - given.invstd) <= rounding * given.invstd))
          found.invstd = given.invstd;
        const double variance = 1 / (found.invstd * found.invstd) - problem_.eps;
        std::fill_n(to, problem_.shape.pooled, found.mean);
        std::fill_n(to + channels_, problem_.shape.pooled, variance);
      });
    });
  }
};

}  // namespace

SharedRoute norm_route(const Problem& problem, const NormTensors& tensors, bool backward) {
  const Index groups = segments(problem) * problem.shape.channels / problem.shape.pooled;
  expect(tensors.saved.elements() == (problem.source == Source::batch ? groups : 0) &&
             tensors.saved.itemsize() == size_of(problem.vector_dtype) && tensors.data.nbytes() > 0,
         "the saved statistics have another size");
  if (backward) return std::make_shared<NormBackward>(problem, tensors);
  return std::make_shared<NormForward>(problem, tensors);
}

}  // namespace mkldnn_bn::overrides
