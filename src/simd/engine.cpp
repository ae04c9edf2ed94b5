#include "engine.h"

#include <utility>

#include "dispatch.h"
#include "norm/channels.h"
#include "pipeline.h"

namespace mkldnn_bn::simd {
namespace {

template <class Step>
ChannelStep each_channel(Step step) {
  return [step](Range channels) {
    for (Index c = channels.begin; c < channels.end; ++c) step(c);
  };
}

Tiling tiling_of(const Shape& shape) {
  return {shape, select_kernels(shape.dtype, Activation::none, false).width};
}

KernelArgs kernel_args(const Problem& problem, const Operands& operands) {
  KernelArgs args{};
  args.input = operands.input;
  args.residual = operands.residual;
  args.mask = operands.mask;
  args.parameter = plain_nan(problem.parameter);
  args.batch_statistics = problem.source != Source::running;
  return args;
}

void set_affine(Pipeline& pipeline, Index c, const Channel& channel) {
  pipeline.set(kMean, c, channel.mean);
  pipeline.set(kScale, c, channel.scale);
  pipeline.set(kShift, c, channel.shift);
}

// One read, of distances from each channel's first value; for bfloat16, from 0.
void add_statistics(Pipeline& pipeline, const Kernels& kernels, const Shape& shape,
                    const Operands& operands) {
  const double count = static_cast<double>(values_per_channel(shape));
  if (shape.dtype != DType::bfloat16) {
    pipeline.then(each_channel([&](Index c) {
      const Index first =
          shape.groups == 1 ? c : c / shape.lanes * shape.spatial * shape.lanes + c % shape.lanes;
      pipeline.set(kCentre, c, finite_or_zero(read(operands.input, shape.dtype, first)));
    }));
  }
  pipeline.then(kernels.moments);
  if (shape.dtype == DType::float64) {
    // The sums have no bits to spare for this dtype, so it is read again, about the mean.
    pipeline.then(each_channel([&, count](Index c) {
      const double mean = pipeline.get(kCentre, c) + pipeline.first_sum(c) / count;
      pipeline.set(kCentre, c, finite_or_zero(mean));
    }));
    pipeline.then(kernels.moments);
  }
  pipeline.then(each_channel([&, count](Index c) {
    const double distance = pipeline.first_sum(c) / count;
    const double variance = pipeline.second_sum(c) / count - distance * distance;
    operands.statistics[c] = pipeline.get(kCentre, c) + distance;
    operands.statistics[shape.channels + c] = variance < 0 ? 0 : variance;
  }));
}

}  // namespace

void forward(const Problem& problem, const Forward& call) {
  const Shape& shape = problem.shape;
  const Kernels kernels = select_kernels(shape.dtype, problem.activation, call.mask != nullptr);
  KernelArgs args = kernel_args(problem, call);
  args.output = call.output;
  Pipeline pipeline(shape, kernels.width, args);
  if (problem.source == Source::batch || !call.output) {
    add_statistics(pipeline, kernels, shape, call);
  }
  if (call.output) {
    pipeline.then(each_channel([&](Index c) { set_affine(pipeline, c, {problem, call, c}); }));
  }
  pipeline.run(call.output ? kernels.normalize : nullptr, call.threads);
}

void backward(const Problem& problem, const Backward& call) {
  const Shape& shape = problem.shape;
  const Kernels kernels = select_kernels(shape.dtype, problem.activation, call.mask != nullptr);
  KernelArgs args = kernel_args(problem, call);
  args.grad_output = call.grad_output;
  args.output = call.grad_input;
  args.grad_residual = call.grad_residual;
  const bool has_slope = call.grad_input && args.batch_statistics;
  const bool needs_sums =
      !call.sums_given && (has_slope || call.grad_weight || call.grad_bias || call.sums);

  Pipeline pipeline(shape, kernels.width, args);
  const auto set_slope = [&](Index c, const Channel& channel, GradientSums sums) {
    const double slope = sums.centred * channel.invstd * channel.invstd / call.count;
    pipeline.set(kSlope, c, slope);
    pipeline.set(kOffset, c, sums.plain / call.count - finite_or_zero(channel.remainder * slope));
  };
  pipeline.then(each_channel([&](Index c) {
    const Channel channel(problem, call, c);
    set_affine(pipeline, c, channel);
    if (call.sums_given) set_slope(c, channel, {call.sums[c], call.sums[shape.channels + c]});
    if (!needs_sums) return;
    const double unit = power_of_two_below(channel.invstd);
    pipeline.set(kCentre, c, channel.coarse_mean());
    pipeline.set(kUnit, c, std::isnormal(static_cast<float>(unit)) ? unit : 1);
  }));
  if (needs_sums) {
    pipeline.then(kernels.gradient_sums);
    pipeline.then(each_channel([&](Index c) {
      const Channel channel(problem, call, c);
      const GradientSums sums =
          channel.recentre(pipeline.first_sum(c), pipeline.second_sum(c) / pipeline.get(kUnit, c),
                           pipeline.get(kCentre, c));
      store_sums(problem, call, c, channel.invstd, sums);
      if (has_slope) set_slope(c, channel, sums);
    }));
  }
  const bool writes = call.grad_input || call.grad_residual;
  pipeline.run(writes ? kernels.input_gradient : nullptr, call.threads);
}

Index mask_bytes(const Shape& shape) { return tiling_of(shape).mask_bytes(); }

Index chunks(const Shape& shape) { return tiling_of(shape).chunks(); }

std::vector<Index> work_shares(const Shape& shape, int threads, bool with_sums) {
  // Only a real team shows the split that runs. Its kernels count, and touch no tensor.
  static thread_local Index visited = 0;
  const Map map = [](const KernelArgs& /*args*/, const Tile& tile) {
    visited += tile.runs * tile.length * (tile.end_column - tile.first_column) / tile.period;
  };
  const Reduce reduce = [](const KernelArgs& /*args*/, const Tile& tile, double* first,
                           double* second) {
    const Index lanes = std::min(tile.lanes, tile.end_column - tile.first_column);
    std::fill_n(first, lanes, 0);
    std::fill_n(second, lanes, 0);
  };
  Pipeline pipeline(shape, select_kernels(shape.dtype, Activation::none, false).width, {});
  if (with_sums) pipeline.then(reduce);
  pipeline.run(map, threads);
  std::vector<Index> shares(threads);
  parallel(threads, [&](Worker worker) { shares[worker.index] = std::exchange(visited, 0); });
  return shares;
}

}  // namespace mkldnn_bn::simd
