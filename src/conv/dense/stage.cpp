#include "stage.h"

#include <limits>
#include <stdexcept>

#include "base/dispatch.h"
#include "exactness.h"
#include "team.h"

namespace mkldnn_bn::dense {
namespace {

using fused::Image;

constexpr double kNever = std::numeric_limits<double>::infinity();

// Whether the tasks with the target's first strip, between them, read the whole source.
bool reads_all(const Pass& pass) {
  return pass.shape.channel_groups == 1 &&
         std::all_of(pass.axes.begin(), pass.axes.end(), std::mem_fn(&Axis::reads_all));
}

Convolution reversed(Convolution convolution) {
  std::swap(convolution.source_channels, convolution.target_channels);
  for (Slide& slide : convolution.slides) {
    std::swap(slide.source, slide.target);
    slide.scatters = !slide.scatters;
    slide.future = -slide.future;
  }
  return convolution;
}

class Dense final : public Stage {
 public:
  Dense(const Image& input, const Image& output, const Convolution& forward, WeightLayout weight,
        double handicap)
      : Stage(input, output, weight.size()),
        weight_(weight),
        chosen_(directions(forward, handicap)),
        direct_(chosen_.transforms() ? directions(forward, kNever) : chosen_),
        plain_(plain_directions(forward)) {}

  void forward(const fused::Forward& operands) const override {
    if (by_samples && operands.per_sample()) return by_samples->forward(operands);
    const Pass& cut = passes_for(operands).forward;
    const Grouping grouping = cut.grouping(operands.per_sample());
    fused::ForwardIo io(*this, operands, grouping.groups);
    const Call call{cut, grouping, io, operands.weight};
    run(io, call, *plans_.of(call, {true, false}, io.threads));
  }

  void backward(const fused::Backward& operands) const override;
  [[nodiscard]] Split split(int threads, bool backward, bool per_sample) const override;
  [[nodiscard]] bool takes_residual() const override {
    return reads_all(chosen_.forward) && reads_all(direct_.forward) &&
           (!direct_.skips_padding() || reads_all(plain_.forward));
  }
  [[nodiscard]] bool transforms() const override { return chosen_.transforms(); }
  [[nodiscard]] bool has_separate_groups() const override {
    return chosen_.forward.separate_groups > 1;
  }
  [[nodiscard]] std::array<double, 2> cycles() const override { return chosen_.cycles; }

  // Where this stage takes the batch for one row, one that keeps the samples apart.
  std::unique_ptr<const Dense> by_samples;

 private:
  struct Directions {
    Pass forward;
    Pass backward;
    std::array<double, 2> cycles;

    [[nodiscard]] bool transforms() const { return forward.transforms() || backward.transforms(); }
    [[nodiscard]] bool skips_padding() const {
      return dense::skips_padding(forward.axes) || dense::skips_padding(backward.axes);
    }
  };

  [[nodiscard]] Pass pass(const Convolution& convolution, const Axes& axes, bool backward) const {
    Image image = input;
    image.planar |= output.planar;
    return {convolution, axes, image, weight_, backward};
  }

  [[nodiscard]] Directions plain_directions(const Convolution& forward) const {
    const Convolution backward = reversed(forward);
    return {pass(forward, plain_axes(forward), false), pass(backward, plain_axes(backward), true),
            direct_.cycles};
  }

  [[nodiscard]] Directions directions(const Convolution& forward, double handicap) const {
    const Convolution backward = reversed(forward);
    const Chosen there = choose(forward, simd::lanes(), handicap);
    const Chosen back = choose(backward, simd::lanes(), handicap);
    return {pass(forward, there.axes, false),
            pass(backward, back.axes, true),
            {there.cycles, back.cycles}};
  }

  [[nodiscard]] const Directions& passes_for(const fused::Operands& operands) const {
    if (!transforms() && !direct_.skips_padding()) return chosen_;
    const FilterKind kind = classify(weight_, operands.weight, operands.threads);
    // Which products with padding are skipped depends on the threads. With NaN, that would show.
    if (kind == FilterKind::not_finite && direct_.skips_padding()) return plain_;
    return kind == FilterKind::ordinary ? chosen_ : direct_;
  }

  // Whether the weight's gradient is a sum of products of integers.
  [[nodiscard]] bool has_exact_gradient(const fused::Backward& operands) const {
    const bool as_given = !operands.prologue.problem && operands.parts.empty();
    return operands.grad_weight && as_given &&
           are_fixed_point(
               {operands.input, positions(input) * input.channels, input.dtype},
               {operands.grad_output, positions(output) * output.channels, output.dtype});
  }

  // Makes all that `operands` asks for. Returns whether the weight's gradient may stand.
  bool run_backward(const Pass& cut, const fused::Backward& operands) const {
    if (!operands.writes() && !operands.grad_weight && !operands.grad_bias) return true;
    const Grouping grouping = cut.grouping(operands.per_sample());
    fused::BackwardIo io(*this, operands, grouping.groups);
    const Index others = operands.grad_weight ? grouping.chunks - 1 : 0;
    const arena::Scratch parts = arena::scratch(others * weights * sizeof(float));
    Rounding rounding(cut, grouping.chunks);
    const Call call{cut,
                    grouping,
                    io,
                    operands.weight,
                    operands.grad_bias ? &io : nullptr,
                    operands.grad_weight,
                    static_cast<float*>(parts.get()),
                    &rounding};
    const Results makes{operands.writes(), operands.grad_weight != nullptr,
                        cut.backward && operands.grad_bias != nullptr};
    run(io, call, *plans_.of(call, makes, io.threads));
    return rounding.is_harmless();
  }

  const WeightLayout weight_;
  const Directions chosen_;
  const Directions direct_;
  const Directions plain_;
  Plans plans_;
};

// Backward's pass makes all the gradients from one reading of the output's, if it can. Forward's
// pass can make the parameters' too, and is the better where the input is narrow.
void Dense::backward(const fused::Backward& operands) const {
  if (by_samples && operands.per_sample()) return by_samples->backward(operands);
  const Directions& for_weight = passes_for(operands);
  const Directions& passes =
      for_weight.transforms() && has_exact_gradient(operands) ? direct_ : for_weight;
  const bool together = operands.writes() && passes.cycles[1] < 2 * passes.cycles[0];

  fused::Backward first = operands, second = operands.only_parameters();
  (together ? second : first).grad_weight = nullptr;
  (together && reads_all(passes.backward) ? second : first).grad_bias = nullptr;
  bool stands = run_backward(passes.backward, first);
  stands &= run_backward(passes.forward, second);
  if (stands) return;
  // A transform, or the zeros around the output, may have taken a NaN to taps that never see it,
  // or rounded too much. A pass that gave up has left the bias's gradient unfinished too.
  first = second = operands.only_parameters();
  first.grad_weight = second.grad_bias = nullptr;
  run_backward(passes.forward, first);
  // The direction that gathers has no zeros but the padding's.
  run_backward(plain_.forward.shape.slides[0].scatters ? plain_.backward : plain_.forward, second);
}

Split Dense::split(int threads, bool backward, bool per_sample) const {
  if (by_samples && per_sample) return by_samples->split(threads, backward, true);
  const Pass& cut = backward ? chosen_.backward : chosen_.forward;
  const fused::Forward nothing;
  const fused::ForwardIo io(*this, nothing, 1);
  const Call call{cut, cut.grouping(per_sample), io, nullptr};
  return split_of(*plans_.of(call, {true, backward}, threads), backward ? input : output);
}

// A causal layer pads its input itself, or pads both ends and drops the last outputs. One with a
// square, odd filter masks some taps instead.
bool may_be_causal(const Filter& f, std::size_t axis) {
  const bool square = f.size[1] == f.size[2] && f.size[1] % 2 == 1 && f.padding[1] == f.padding[2];
  if (f.size[axis] == 1 || (square && axis > 0)) return false;
  return f.padding[axis] == 0 || f.padding[axis] >= (f.size[axis] - 1) * f.dilation[axis];
}

std::unique_ptr<Dense> make_dense(const Image& input, bool planar_output, Sizes inputs,
                                  Sizes outputs, const Filter& f, double handicap) {
  Convolution forward{input.batch, input.channels, f.channels, f.groups, {}};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    forward.slides[i] = {inputs[i],     outputs[i],   f.size[i],    f.stride[i],
                         f.dilation[i], f.padding[i], f.transposed, may_be_causal(f, i) ? 1 : 0};
  }
  const Image output{input.batch, f.channels,    outputs[0] * outputs[1],
                     outputs[2],  planar_output, input.dtype};
  const Index taps = f.size[0] * f.size[1] * f.size[2];
  const WeightLayout weight{f.transposed ? input.channels : f.channels,
                            (f.transposed ? f.channels : input.channels) / f.groups, taps,
                            f.channels_last && taps > 1, f.groups};
  return std::make_unique<Dense>(input, output, forward, weight, handicap);
}

}  // namespace

std::unique_ptr<Stage> make_stage(const Image& image, bool planar_output, Sizes inputs,
                                  Sizes outputs, const Filter& f, double handicap) {
  bool valid = image.batch > 0 && image.channels > 0 && f.channels > 0 && f.groups > 0 &&
               image.channels % f.groups == 0 && f.channels % f.groups == 0 &&
               image.dtype != DType::float64 && image.height == inputs[0] * inputs[1] &&
               image.width == inputs[2] && handicap > 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    valid &= std::min({inputs[i], outputs[i], f.size[i], f.stride[i], f.dilation[i]}) > 0 &&
             f.padding[i] >= 0;
  }
  if (!valid) throw std::invalid_argument("the dense kernels cannot run this convolution");
  constexpr Sizes ones{1, 1, 1};
  if (f.size != ones || f.stride != ones || f.padding != Sizes{} || inputs != outputs) {
    return make_dense(image, planar_output, inputs, outputs, f, handicap);
  }
  // Positions have no neighbours, so all that follow one another in memory make one row.
  const auto in_rows = [&](Index rows) {
    const Image input{rows, image.channels, 1, positions(image) / rows, image.planar, image.dtype};
    const Sizes row{1, 1, input.width};
    return make_dense(input, planar_output, row, row, f, handicap);
  };
  if (image.planar || planar_output) return in_rows(image.batch);
  std::unique_ptr<Dense> stage = in_rows(1);
  stage->by_samples = in_rows(image.batch);
  return stage;
}

}  // namespace mkldnn_bn::dense
