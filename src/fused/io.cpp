#include "io.h"

#include <algorithm>
#include <atomic>

#include "base/dispatch.h"
#include "norm/channels.h"
#include "norm/pipeline.h"

namespace mkldnn_bn::fused {
namespace {

Kernels kernels_for(const Image& image, const PreparedNorm& prologue) {
  const Activation activation = prologue.problem ? prologue.problem->activation : Activation::none;
  return simd::select_kernels(Choice{image.dtype, image.planar, activation});
}

void add(Lookahead& ahead, Region region) {
  if (region.run_bytes == region.stride) region = {region.run, region.stride * region.runs, 0, 1};
  if (ahead.count < Lookahead::kCapacity) ahead.regions[ahead.count++] = region;
}

}  // namespace

int busy_threads(Index scratch_floats, int threads) {
  return static_cast<int>(std::clamp<Index>(kMaxScratchBytes / (4 * scratch_floats), 1, threads));
}

Sums::Sums(Index groups, Index channels, Index lanes, Index count)
    : groups_(groups),
      channels_(channels),
      lanes_(lanes),
      size_(count * lanes),
      memory_(arena::scratch(groups * round_up(channels, lanes) * count * sizeof(double))) {}

void Sums::clear(Worker worker) const {
  const Range items = worker.share(groups_ * ceil_div(channels_, lanes_));
  std::fill(of(items.begin, 0), of(items.end, 0), 0.0);
}

void Sums::for_each_total(Worker worker,
                          const std::function<void(Index, const double*)>& use) const {
  const Range strips = worker.share(ceil_div(channels_, lanes_));
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    double* totals = of(0, strip);
    for (Index group = 1; group < groups_; ++group) {
      const double* part = of(group, strip);
#pragma omp simd
      for (Index i = 0; i < size_; ++i) totals[i] += part[i];
    }
    const Index first = strip * lanes_;
    for (Index c = first; c < std::min(first + lanes_, channels_); ++c) use(c, totals + c - first);
  }
}

Io::Io(const Stage& stage, const Operands& call, Index groups)
    : kernels(kernels_for(stage.input, call.prologue)),
      threads(
          threads_for(bytes(stage.input) + bytes(stage.output) + 4 * stage.weights, call.threads)),
      has_prologue(call.prologue.problem != nullptr),
      input{stage.input, call.input},
      stage_(stage),
      prologue_(call.prologue),
      input_constants_(round_up(stage.input.channels, kernels.width) * kInputConstants),
      output_constants_(round_up(stage.output.channels, kernels.width) * kOutputConstants),
      input_sums(groups, stage.input.channels, kernels.width, 2),
      output_sums(groups, stage.output.channels, kernels.width, 2) {}

void Io::run(Index scratch_floats, const Work& work, const Work& afterwards) {
  // Everything is allocated here, because a thread must not throw.
  const Index floats = round_up(scratch_floats, kLine);
  const int room = busy_threads(floats, threads);
  const arena::Scratch memory = arena::scratch(room * floats * sizeof(float));
  parallel(threads, [&](Worker worker) {
    const Range channels = has_prologue ? channels_of(worker, stage_.input) : Range{};
    for (Index c = channels.begin; c < channels.end; ++c) {
      const Channel channel(*prologue_.problem, prologue_.operands, c);
      set(kMean, c, channel.mean);
      set(kScale, c, channel.scale);
      set(kShift, c, channel.shift);
      set(kParameter, c, prologue_.problem->parameter);
    }
    set_constants(worker);
    worker.barrier();
    const Worker busy{worker.index, std::min(worker.team, room)};
    if (busy.index < busy.team) work(busy, static_cast<float*>(memory.get()) + busy.index * floats);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // streaming stores are weakly ordered
    worker.barrier();
    store_totals(worker);
    if (afterwards) afterwards(worker, nullptr);
  });
}

void Io::read_activated(Origin from, Rows rows, Ring to) const {
  if (!has_prologue) return kernels.load(strip(input, from), rows, to);
  kernels.activate(loaded(input, from, rows, to), to, rows, input_constants(from.strip));
}

Strip Io::strip(const Tensor& tensor, Origin origin) const {
  const Image& image = tensor.image;
  const Index size = size_of(image.dtype);
  const Index plane = image.height * image.width * size;
  const Index position = image.planar ? size : image.channels * size;
  const Index channel = origin.strip * kernels.width;
  char* data = static_cast<char*>(const_cast<void*>(tensor.data)) +
               origin.image * image.channels * plane + channel * (image.planar ? plane : size) +
               (origin.row * image.width + origin.column) * position;
  return {data, std::min(kernels.width, image.channels - channel), image.planar ? plane : position,
          image.width * position, tensor.stream};
}

Place Io::place(const Tensor& tensor, Origin origin, Ring ring) const {
  const Image& image = tensor.image;
  if (!tensor.data || image.planar || image.dtype != DType::float32 ||
      (origin.strip + 1) * kernels.width > image.channels) {
    return {ring, kernels.width, false, false};
  }
  auto* data = reinterpret_cast<float*>(strip(tensor, origin).data);
  return {{data, image.width * image.channels}, image.channels, true, tensor.stream};
}

Place Io::loaded(const Tensor& tensor, Origin origin, Rows rows, Ring ring) const {
  const Place result = place(tensor, origin, ring);
  if (!result.in_tensor) kernels.load(strip(tensor, origin), rows, ring);
  return result;
}

const float* Io::input_constants(Index strip) const {
  return &input_constants_[strip * kInputConstants * kernels.width];
}

const float* Io::output_constants(Index strip) const {
  return &output_constants_[strip * kOutputConstants * kernels.width];
}

void Io::set(InputConstant constant, Index channel, double value) {
  const Index lane = channel & (kernels.width - 1);
  input_constants_[(channel - lane) * kInputConstants + constant * kernels.width + lane] =
      static_cast<float>(simd::plain_nan(value));
}

void Io::set(OutputConstant constant, Index channel, double value) {
  const Index lane = channel & (kernels.width - 1);
  output_constants_[(channel - lane) * kOutputConstants + constant * kernels.width + lane] =
      static_cast<float>(simd::plain_nan(value));
}

Range Io::channels_of(Worker worker, const Image& image) const {
  const Range strips = worker.share(ceil_div(image.channels, kernels.width));
  return {strips.begin * kernels.width, std::min(strips.end * kernels.width, image.channels)};
}

Tensor Io::written(const Image& image, void* data) const {
  const bool whole_lines = !image.planar && kernels.width * size_of(image.dtype) == kLine &&
                           image.channels % kernels.width == 0 &&
                           reinterpret_cast<std::uintptr_t>(data) % kLine == 0;
  return {image, data, whole_lines && bytes(image) > simd::kStreamBytesPerThread * threads};
}

void Io::will_touch(Lookahead& ahead, const Tensor& tensor, Origin origin, Rows rows,
                    Index strips) const {
  const Image& image = tensor.image;
  if (!tensor.data || tensor.stream || rows.begin >= rows.end) return;
  origin.row += rows.begin;
  const Strip first = strip(tensor, origin);
  const auto start = reinterpret_cast<std::uintptr_t>(first.data);
  const Index size = size_of(image.dtype);
  const Index channels =
      std::min(strips * kernels.width, image.channels - origin.strip * kernels.width);
  const Index height = rows.end - rows.begin;
  if (!image.planar && channels == image.channels) {
    return add(ahead, {start, rows.width * first.step, first.pitch, height});
  }
  // Whole rows follow one another.
  const Index joined = rows.width == image.width ? height : 1;
  for (Index row = 0; row < height; row += joined) {
    const std::uintptr_t run = start + row * first.pitch;
    add(ahead, image.planar ? Region{run, joined * rows.width * size, first.step, channels}
                            : Region{run, channels * size, first.step, joined * rows.width});
  }
}

void reset(Lookahead& ahead) {
  ahead.count = ahead.current = 0;
  ahead.done = 0;
}

void pace(Lookahead& ahead, Index steps) {
  Index lines = 0;
  for (int i = 0; i < ahead.count; ++i) {
    lines += ceil_div(ahead.regions[i].run_bytes, kLine) * ahead.regions[i].runs;
  }
  ahead.lines = ceil_div(lines, std::max(steps, Index{1}));
}

ForwardIo::ForwardIo(const Stage& stage, const Forward& call, Index groups)
    : Io(stage, call, groups), output(written(stage.output, call.output)), call_(call) {}

void ForwardIo::read(Origin from, Rows rows, Ring to, Ring /*spare*/) const {
  read_activated(from, rows, to);
}

void ForwardIo::write(Ring from, Origin to, Rows rows, Index group, Ring /*spare*/) const {
  const Place y = place(output, to, from);
  kernels.finish(from, y, rows, output_constants(to.strip), moment_sums(group, to.strip));
  if (!y.in_tensor) kernels.store(from, rows, strip(output, to));
}

void ForwardIo::will_read(Lookahead& ahead, Origin from, Rows rows, Index strips) const {
  will_touch(ahead, input, from, rows, strips);
}

void ForwardIo::will_write(Lookahead& ahead, Origin to, Rows rows, Index strips) const {
  will_touch(ahead, output, to, rows, strips);
}

double* ForwardIo::moment_sums(Index group, Index strip) const {
  return call_.moments ? output_sums.of(group, strip) : nullptr;
}

void ForwardIo::set_constants(Worker worker) {
  if (call_.moments) output_sums.clear(worker);
  const Range channels = call_.bias ? channels_of(worker, stage_.output) : Range{};
  for (Index c = channels.begin; c < channels.end; ++c)
    set(kBias, c, read_as<float>(call_.bias, c));
}

void ForwardIo::store_totals(Worker worker) const {
  if (!call_.moments) return;
  const auto count = static_cast<double>(positions(stage_.output));
  if (worker.index == 0) call_.moments[0] = count;
  output_sums.for_each_total(worker, [&](Index c, const double* totals) {
    const double mean = totals[0] / count;
    const double variance = totals[kernels.width] / count - mean * mean;
    call_.moments[1 + c] = mean;
    call_.moments[1 + stage_.output.channels + c] = variance < 0 ? 0 : variance;
  });
}

BackwardIo::BackwardIo(const Stage& stage, const Backward& call, Index groups)
    : Io(stage, call, groups),
      writes(call.grad_input || call.sums),
      grad_input(written(stage.input, call.grad_input)),
      call_(call),
      grad_output_{stage.output, call.grad_output},
      output_{stage.output, call.grad_moments ? call.output : nullptr} {}

void BackwardIo::read(Origin from, Rows rows, Ring to, Ring spare) const {
  if (!output_.data) return kernels.load(strip(grad_output_, from), rows, to);
  kernels.add_moments_gradient(loaded(grad_output_, from, rows, to),
                               loaded(output_, from, rows, spare), to, rows,
                               output_constants(from.strip));
}

void BackwardIo::write(Ring from, Origin to, Rows rows, Index group, Ring spare) const {
  const Place dx = place(grad_input, to, from);
  if (has_prologue) {
    kernels.through_activation(loaded(input, to, rows, spare), from, dx, rows,
                               input_constants(to.strip), input_sums.of(group, to.strip));
  }
  if (grad_input.data && !(has_prologue && dx.in_tensor)) {
    kernels.store(from, rows, strip(grad_input, to));
  }
}

void BackwardIo::will_read(Lookahead& ahead, Origin from, Rows rows, Index strips) const {
  will_touch(ahead, grad_output_, from, rows, strips);
  will_touch(ahead, output_, from, rows, strips);
}

void BackwardIo::will_write(Lookahead& ahead, Origin to, Rows rows, Index strips) const {
  if (has_prologue || call_.grad_weight) will_touch(ahead, input, to, rows, strips);
  will_touch(ahead, grad_input, to, rows, strips);
}

void BackwardIo::add_to_bias(Ring gradient, Rows rows, Index group, Index strip) const {
  if (call_.grad_bias) kernels.sum(gradient, rows, output_sums.of(group, strip));
}

void BackwardIo::set_constants(Worker worker) {
  if (has_prologue) input_sums.clear(worker);
  if (call_.grad_bias) output_sums.clear(worker);
  Range channels = has_prologue ? channels_of(worker, stage_.input) : Range{};
  for (Index c = channels.begin; c < channels.end; ++c) {
    const Channel channel(*prologue_.problem, prologue_.operands, c);
    set(kCentre, c, channel.coarse_mean());
    set(kUnit, c, channel.unit());
    set(kGain, c, call_.scaled ? channel.scale : 1);
  }
  channels = output_.data ? channels_of(worker, stage_.output) : Range{};
  for (Index c = channels.begin; c < channels.end; ++c) {
    // The mean's derivative is 1 / count, and the variance's 2 * (y - mean) / count.
    const Index variance = 1 + stage_.output.channels + c;
    const double count = call_.moments[0];
    const double mean = static_cast<float>(call_.moments[1 + c]);
    const double slope = 2 * call_.grad_moments[variance] / count;
    const double unit = unit_of(1 / std::sqrt(call_.moments[variance]));
    const double remainder = finite_or_zero((call_.moments[1 + c] - mean) * slope);
    set(kOutputMean, c, mean);
    set(kOutputUnit, c, unit);
    set(kSlope, c, slope / unit);
    set(kOffset, c, call_.grad_moments[1 + c] / count - remainder);
  }
}

void BackwardIo::store_totals(Worker worker) const {
  if (call_.grad_bias) {
    output_sums.for_each_total(worker, [&](Index c, const double* totals) {
      write_as(call_.grad_bias, c, static_cast<float>(totals[0]));
    });
  }
  if (!call_.sums) return;
  input_sums.for_each_total(worker, [&](Index c, const double* totals) {
    const Channel channel(*prologue_.problem, prologue_.operands, c);
    const GradientSums sums = channel.recentre(totals[0], totals[kernels.width] / channel.unit(),
                                               static_cast<float>(channel.coarse_mean()));
    call_.sums[c] = sums.plain;
    call_.sums[stage_.input.channels + c] = sums.centred;
  });
}

}  // namespace mkldnn_bn::fused
