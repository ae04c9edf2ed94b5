#include "engine.h"

#include <utility>

#include "base/dispatch.h"
#include "norm/channels.h"
#include "pipeline.h"

namespace mkldnn_bn::simd {
namespace {

// `step(c)` for each channel, as a loop that the compiler vectorises.
template <class Step>
ChannelStep each_channel(Step step) {
  return [step](Range channels) __attribute__((flatten)) {
    const Step copy = step;  // which no store can change
#pragma omp simd
    for (Index c = channels.begin; c < channels.end; ++c) copy(c);
  };
}

Tiling tiling_of(const Shape& shape) {
  return {shape, select_kernels(shape.dtype, Activation::none, Bits::none).width};
}

KernelArgs kernel_args(const Problem& problem, const Operands& operands) {
  KernelArgs args{};
  args.input = operands.input;
  args.residual = operands.residual;
  args.relu_bits = problem.shape.masked ? operands.mask.words : operands.relu_bits;
  args.batch_statistics = problem.source != Source::running;
  return args;
}

Kernels kernels_for(const Problem& problem, const Operands& call) {
  const Bits bits = problem.shape.masked ? Bits::mask : call.relu_bits ? Bits::relu : Bits::none;
  return select_kernels(problem.shape.dtype, problem.activation, bits);
}

template <class Real>
Channel channel_of(const Problem& problem, const Operands& call, Index c) {
  return {problem, call, c, sizeof(Real) == 8};
}

template <class Real>
void add_parameter(Pipeline& pipeline, const Problem& problem, const Operands& call) {
  const Tables<Real> tables = pipeline.tables<Real>();
  if (problem.activation == Activation::prelu) {
    pipeline.then(each_channel([=](Index c) { tables.set(kParameter, c, call.slopes[c]); }));
  } else if (problem.parameter != 0) {
    pipeline.then(each_channel([=](Index c) { tables.set(kParameter, c, problem.parameter); }));
  }
}

// Sets the tables `mean`, and the scale and the shift that follow it.
template <class Real>
void set_affine(Tables<Real> tables, Table mean, Index c, const Channel& channel) {
  tables.set(mean, c, channel.mean);
  tables.set(static_cast<Table>(mean + 1), c, channel.scale);
  tables.set(static_cast<Table>(mean + 2), c, channel.shift);
}

// One read, of distances from each channel's first value; for bfloat16, from 0.
template <class Real>
void add_statistics(Pipeline& pipeline, const Kernels& kernels, const Shape& shape,
                    const Operands& call) {
  const Tables<Real> tables = pipeline.tables<Real>();
  const double count = std::max(call.count, 1.0);
  const Index image = call.mask.first / shape.spatial;
  const Index start =
      (call.mask.first + image * (shape.channel_blocks - 1) * shape.spatial) * shape.lanes;
  const auto set_centre = [=](Index c, Index first, auto dtype) {
    tables.set(kCentre, c, finite_or_zero(read(call.input, dtype, start + first)));
  };
  with_dtype(shape.dtype, [&](auto dtype) {
    if (dtype == DType::bfloat16) return;
    if (shape.channel_blocks == 1)
      return pipeline.then(each_channel([=](Index c) { set_centre(c, c, dtype); }));
    pipeline.then(each_channel([=](Index c) {
      set_centre(c, c / shape.lanes * shape.spatial * shape.lanes + c % shape.lanes, dtype);
    }));
  });
  pipeline.then(kernels.moments);
  if (shape.dtype == DType::float64) {
    // The sums have no bits to spare for this dtype, so it is read again, about the mean.
    pipeline.then(each_channel([=](Index c) {
      tables.set(kCentre, c, finite_or_zero(tables.get(kCentre, c) + tables.first_sum[c] / count));
    }));
    pipeline.then(kernels.moments);
  }
  pipeline.then(each_channel([=](Index c) {
    const double distance = tables.first_sum[c] / count;
    const double variance = tables.second_sum[c] / count - distance * distance;
    call.statistics[c] = tables.get(kCentre, c) + distance;
    call.statistics[shape.channels + c] = variance < 0 ? 0 : variance;
  }));
  if (shape.pooled == 1) return;
  pipeline.then([=](Range c) { pool_statistics(shape, call.statistics, c.begin, c.end); });
}

template <class Real>
void forward_in(const Problem& problem, const Forward& call) {
  const Shape& shape = problem.shape;
  const Kernels kernels = kernels_for(problem, call);
  KernelArgs args = kernel_args(problem, call);
  args.output = call.output;
  args.activation = kernels.value;
  Pipeline pipeline(shape, kernels.width, args);
  if (!call.statistics_given) add_statistics<Real>(pipeline, kernels, shape, call);
  if (!call.output) return pipeline.run(nullptr, call.threads);

  const auto add_affine = [&](Table mean, const Problem& layer, const Operands& operands) {
    pipeline.then(each_channel([=, tables = pipeline.tables<Real>()](Index c) {
      set_affine(tables, mean, c, channel_of<Real>(layer, operands, c));
    }));
  };
  add_affine(kMean, problem, call);
  add_parameter<Real>(pipeline, problem, call);
  if (call.branch.problem) add_affine(kBranchMean, *call.branch.problem, call.branch.operands);
  pipeline.run(call.branch.problem ? kernels.normalize_both : kernels.normalize, call.threads);
}

// Leaves the sums in `call.sums`, and stores the parameters' gradients.
template <class Real>
void add_gradient_sums(Pipeline& pipeline, const Kernels& kernels, const Problem& problem,
                       const Backward& call, const double* invstd) {
  const Tables<Real> tables = pipeline.tables<Real>();
  double* centred = call.sums + problem.shape.channels;
  pipeline.then(kernels.gradient_sums);
  pipeline.then(each_channel([=](Index c) {
    const Channel channel = channel_of<Real>(problem, call, c);
    const GradientSums sums = channel.recentre(
        tables.first_sum[c], tables.second_sum[c] / tables.get(kUnit, c), tables.get(kCentre, c));
    call.sums[c] = sums.plain;
    centred[c] = sums.centred;
  }));
  with_dtype(problem.vector_dtype, [&](auto dtype) {
    const auto store_bias = [=](Index c) { write(call.grad_bias, dtype, c, call.sums[c]); };
    const auto store_weight = [=](Index c) {
      write(call.grad_weight, dtype, c, centred[c] * invstd[c]);
    };
    if (call.grad_bias) pipeline.then(each_channel(store_bias));
    if (call.grad_weight) pipeline.then(each_channel(store_weight));
  });
}

// What the input's gradient subtracts from g is (x - mean) * slope + offset. Channels that share
// their statistics have different weights, which then cannot be factored out.
template <class Real>
void add_slopes(Pipeline& pipeline, const Problem& problem, const Backward& call,
                const double* invstd) {
  const Tables<Real> tables = pipeline.tables<Real>();
  const Shape shape = problem.shape;
  const double share = 1 / (std::max(call.count, 1.0) * static_cast<double>(shape.pooled));
  const auto set = [=](Index c, GradientSums sums) {
    const double slope = sums.centred * invstd[c] * invstd[c] * share;
    const double remainder = channel_of<Real>(problem, call, c).remainder;
    tables.set(kSlope, c, slope);
    tables.set(kOffset, c, sums.plain * share - finite_or_zero(remainder * slope));
  };
  if (shape.pooled == 1) {
    return pipeline.then(
        each_channel([=](Index c) { set(c, {call.sums[c], call.sums[shape.channels + c]}); }));
  }
  pipeline.then([=](Range channels) {
    for (Index first = channels.begin; first < channels.end; first += shape.pooled) {
      set(first, pooled_sums(shape, call, call.sums, first));
      for (Index c = first; c < first + shape.pooled; ++c) {
        tables.set(kSlope, c, tables.get(kSlope, first));
        tables.set(kOffset, c, tables.get(kOffset, first));
        tables.set(kGain, c, call.parameters[c]);
        tables.set(kOuter, c, invstd[c]);
      }
    }
  });
}

template <class Real>
void backward_in(const Problem& problem, Backward call) {
  const Index channels = problem.shape.channels;
  const Kernels kernels = kernels_for(problem, call);
  KernelArgs args = kernel_args(problem, call);
  args.grad_output = call.grad_output;
  args.output = call.grad_input;
  args.grad_residual = call.grad_residual;
  args.activation = kernels.gradient;
  const bool has_slope = call.grad_input && args.batch_statistics;
  const bool needs_sums =
      !call.sums_given && (has_slope || call.grad_weight || call.grad_bias || call.sums);
  const std::unique_ptr<double[]> scratch(new double[3 * channels]);
  double* invstd = scratch.get();
  if (!call.sums) call.sums = invstd + channels;

  Pipeline pipeline(problem.shape, kernels.width, args);
  const Tables<Real> tables = pipeline.tables<Real>();
  pipeline.then(each_channel([=](Index c) {
    const Channel channel = channel_of<Real>(problem, call, c);
    set_affine(tables, kMean, c, channel);
    tables.set(kCentre, c, channel.coarse_mean());
    tables.set(kUnit, c, channel.unit());
    tables.set(kGain, c, 1);
    tables.set(kOuter, c, channel.scale);
    invstd[c] = channel.invstd;
  }));
  add_parameter<Real>(pipeline, problem, call);
  if (problem.activation == Activation::prelu && !call.sums_given) {
    pipeline.then(kernels.parameter_sums);
    pipeline.then(each_channel([=](Index c) { call.slopes[channels + c] = tables.first_sum[c]; }));
  }
  if (needs_sums) add_gradient_sums<Real>(pipeline, kernels, problem, call, invstd);
  if (has_slope) add_slopes<Real>(pipeline, problem, call, invstd);
  if (needs_sums && kernels.sums_store_g && call.grad_residual && call.grad_input) {
    // The activation is not computed a second time, and no pass has more than four streams.
    const Bits bits = problem.shape.masked ? Bits::mask : Bits::none;
    const Kernels plain = select_kernels(problem.shape.dtype, Activation::none, bits);
    pipeline.map_from_stored_gradient();
    return pipeline.run(plain.input_gradient, call.threads);
  }
  const bool writes = call.grad_input || call.grad_residual;
  pipeline.run(writes ? kernels.input_gradient : nullptr, call.threads);
}

}  // namespace

void forward(const Problem& problem, const Forward& call) {
  (problem.shape.dtype == DType::float64 ? forward_in<double> : forward_in<float>)(problem, call);
}

void backward(const Problem& problem, const Backward& call) {
  (problem.shape.dtype == DType::float64 ? backward_in<double> : backward_in<float>)(problem, call);
}

Index relu_bits_bytes(const Shape& shape) { return tiling_of(shape).relu_bits_bytes(); }

void write_mask(const Shape& shape, const std::uint8_t* counts, void* words, int threads) {
  const Tiling tiling = tiling_of(shape);
  parallel(threads_for(values_per_channel(shape) + tiling.relu_bits_bytes(), threads),
           [&](Worker worker) { tiling.write_mask(counts, words, worker); });
}

Index chunks(const Shape& shape) { return tiling_of(shape).chunks(); }

Split split(const Shape& shape, int threads, bool with_sums) {
  // Only a real team shows the split that runs. Its kernels count, and touch no tensor.
  static thread_local Share visited;
  const Map map = [](const KernelArgs& /*args*/, const Tile& tile) {
    const Index columns = tile.end_column - tile.first_column;
    const Index rows = columns == tile.period ? 1 : tile.length / tile.period;
    const Index length = columns == tile.period ? tile.length : columns;
    visited.work += tile.runs * rows * length;
    visited.writes.push_back({{tile.runs, rows, length},
                              {tile.run_stride, tile.period, 1},
                              tile.offset + tile.first_column});
  };
  const Reduce reduce = [](const KernelArgs& /*args*/, const Tile& tile, double* first,
                           double* second) {
    const Index lanes = std::min(tile.lanes, tile.end_column - tile.first_column);
    std::fill_n(first, lanes, 0);
    std::fill_n(second, lanes, 0);
  };
  Pipeline pipeline(shape, select_kernels(shape.dtype, Activation::none, Bits::none).width, {});
  if (with_sums) pipeline.then(reduce);
  pipeline.run(map, threads);
  Split shares(pipeline.team(threads));
  parallel(pipeline.team(threads),
           [&](Worker worker) { shares[worker.index] = std::exchange(visited, {}); });
  return shares;
}

}  // namespace mkldnn_bn::simd
