#include "io.h"

#include <algorithm>
#include <atomic>

#include "base/dispatch.h"
#include "norm/channels.h"
#include "norm/pipeline.h"

namespace mkldnn_bn::fused {
namespace {

// A variance is the difference of two sums. Where it is this much smaller than they are, even with
// a norm's eps, float64 has too few bits left for it.
constexpr double kMaxCancellation = 0x1p26;
constexpr double kUsualEps = 1e-5;

Kernels kernels_for(const Image& image, const Operands& call) {
  const PreparedNorm& prologue = call.prologue;
  const Activation activation = prologue.problem ? prologue.problem->activation : Activation::none;
  return simd::select_kernels(Choice{image.dtype, image.planar, activation,
                                     call.epilogue.has_value(), call.activated != nullptr});
}

Tensor in_parts(const Image& image, const Parts& parts) {
  return {image, parts.front().data, false, &parts};
}

bool is_plain(const Tensor& tensor) {
  return tensor.image.dtype == DType::float32 && !tensor.parts;
}

// Null unless they are plain, in channels-last, and in whole runs of `lanes` channels.
float* values_of(const Tensor& tensor, Index lanes) {
  const Image& image = tensor.image;
  const bool suits =
      is_plain(tensor) && !image.planar && !tensor.stream && image.channels % lanes == 0;
  return suits ? static_cast<float*>(const_cast<void*>(tensor.data)) : nullptr;
}

void add(Lookahead& ahead, Region region) {
  if (region.run_bytes == region.stride) region = {region.run, region.stride * region.runs, 0, 1};
  if (ahead.count < Lookahead::kCapacity) ahead.regions[ahead.count++] = region;
}

}  // namespace

int busy_threads(Index scratch_floats, int threads) {
  return static_cast<int>(std::clamp<Index>(kMaxScratchBytes / (4 * scratch_floats), 1, threads));
}

Index strips_per_line(const Image& image, Index lanes) {
  return image.planar ? 1 : kLine / (lanes * size_of(image.dtype));
}

Io::Io(const Stage& stage, const Operands& call, Index input_groups, Index output_groups)
    : kernels(kernels_for(stage.input, call)),
      threads(
          threads_for(bytes(stage.input) + bytes(stage.output) + 4 * stage.weights, call.threads)),
      has_prologue(call.prologue.problem != nullptr),
      input(call.parts.empty() ? Tensor{stage.input, call.input}
                               : in_parts(stage.input, call.parts)),
      activated(written(stage.input, call.activated, true)),
      stage_(stage),
      output_kernels_(kernels_for(stage.output, call)),
      prologue_(call.prologue),
      gate_(call.gate),
      input_constants_(gate_ ? stage.input.batch : call.input_segments(), stage.input.channels,
                       kernels.width, kInputConstants),
      output_constants_(call.output_segments, stage.output.channels, kernels.width,
                        kOutputConstants),
      input_sums(input_groups, stage.input.channels, kernels.width, 2),
      output_sums(output_groups, stage.output.channels, kernels.width, 2) {
  output_constants_.clear({0, 1});
  // With a gate they are many, so the team clears a prologue's.
  if (!has_prologue) input_constants_.clear({0, 1});
}

void Io::run(Index scratch_floats, const Phases& phases) {
  // Everything is allocated here, because a thread must not throw.
  const Index floats = round_up(scratch_floats, kLine);
  const int room = busy_threads(floats, threads);
  const arena::Scratch memory = arena::scratch(room * floats * sizeof(float));
  parallel(threads, [&](Worker worker) {
    const auto fill = [&](Index segment, Index c, auto set) {
      const Channel own = channel(segment, c);
      set(kMean, own.mean);
      set(kScale, own.scale);
      set(kShift, own.shift);
      set(kParameter, prologue_.problem->parameter);
      set(kGate, gate_ ? read_as<float>(gate_, segment * stage_.input.channels + c) : 1);
    };
    if (has_prologue) {
      input_constants_.clear(worker);
      input_constants_.fill(worker, fill);
    }
    set_constants(worker);
    const Worker busy{worker.index, std::min(worker.team, room)};
    const bool is_busy = busy.index < busy.team;
    float* scratch = is_busy ? static_cast<float*>(memory.get()) + busy.index * floats : nullptr;
    if (is_busy && phases.before) phases.before(busy, scratch);
    if (has_prologue || has_constants() || has_totals() || phases.before) worker.barrier();
    if (is_busy) phases.work(busy, scratch);
    for (Index i = 0; !is_busy && i < phases.barriers; ++i) busy.barrier();
    std::atomic_thread_fence(std::memory_order_seq_cst);  // streaming stores are weakly ordered
    if (!has_totals() && !phases.afterwards) return;
    worker.barrier();
    store_totals(worker);
    if (phases.afterwards) phases.afterwards(worker, nullptr);
  });
}

const Tensor* Io::plain_input() const {
  return !has_prologue && is_plain(input) ? &input : nullptr;
}

void Io::keep_activated(const Ring& from, const Origin& to, const Rows& rows) const {
  kernels.store(from, rows, strip(activated, to));
}

Tensor Io::written(const Image& image, void* data, bool has_norm) const {
  // With no norm to serve, products can write their results in place, but only through the cache.
  // That is the faster as long as the third level holds them.
  constexpr Index kSharedCacheBytes = Index{32} << 20;
  const Index cached =
      std::max(simd::kStreamBytesPerThread * threads, has_norm ? 0 : kSharedCacheBytes);
  const bool whole_lines = !image.planar && kernels.width * size_of(image.dtype) == kLine &&
                           image.channels % kernels.width == 0 &&
                           reinterpret_cast<std::uintptr_t>(data) % kLine == 0;
  return {image, data, whole_lines && bytes(image) > cached};
}

void Io::will_touch(Lookahead& ahead, const Tensor& tensor, Origin origin, const Rows& rows,
                    Index strips) const {
  const Image& image = tensor.image;
  if (!tensor.data || tensor.stream || rows.begin >= rows.end) return;
  if (tensor.parts) {
    const Index end = std::min(origin.strip + strips, ceil_div(image.channels, kernels.width));
    while (origin.strip < end) {
      Origin within = origin;
      const Tensor part = part_of(tensor, within);
      will_touch(ahead, part, within, rows, end - origin.strip);
      origin.strip += ceil_div(part.image.channels, kernels.width) - within.strip;
    }
    return;
  }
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
  ahead.left = 0;
}

void pace(Lookahead& ahead, Index steps) {
  Index lines = 0;
  for (int i = 0; i < ahead.count; ++i) {
    lines += ceil_div(ahead.regions[i].run_bytes, kLine) * ahead.regions[i].runs;
  }
  ahead.lines = ceil_div(lines, std::max(steps, Index{1}));
}

ForwardIo::ForwardIo(const Stage& stage, const Forward& call, Index groups)
    : Io(stage, call, 0, call.moments ? groups : 0),
      output(written(stage.output, call.output, has_prologue || call.moments)),
      call_(call),
      residual_{stage.input, call.residual} {}

void ForwardIo::read(const Origin& from, const Rows& rows, const Ring& to,
                     const Ring& spare) const {
  if (!residual_.data) return read_activated(from, rows, to);
  kernels.activate_sum(loaded(input, from, rows, to), loaded(residual_, from, rows, spare), to,
                       rows, input_constants(from));
}

void ForwardIo::write(const Ring& from, const Origin& to, const Rows& rows, Index group,
                      const Ring& /*spare*/) const {
  const Place y = place(output, to, from);
  kernels.finish(from, y, rows, output_constants(to), moment_sums(group, to.strip));
  if (!y.in_tensor) output_kernels_.store(from, rows, strip(output, to));
}

float* ForwardIo::plain_target() const {
  return call_.moments || call_.epilogue ? nullptr : values_of(output, kernels.width);
}

void ForwardIo::will_use_input(Lookahead& ahead, const Origin& at, const Rows& rows,
                               Index strips) const {
  for (const Tensor& each : {input, residual_, activated})
    will_touch(ahead, each, at, rows, strips);
}

void ForwardIo::will_use_output(Lookahead& ahead, const Origin& at, const Rows& rows,
                                Index strips) const {
  will_touch(ahead, output, at, rows, strips);
}

double* ForwardIo::moment_sums(Index group, Index strip) const {
  return call_.moments ? output_sums.of(group, strip) : nullptr;
}

void ForwardIo::set_constants(Worker worker) {
  if (call_.moments) output_sums.clear(worker);
  if (!call_.bias && !call_.epilogue) return;
  output_constants_.fill(worker, [&](Index /*segment*/, Index c, auto set) {
    set(kBias, call_.bias ? read_as<float>(call_.bias, c) : 0);
    set(kLeak, call_.epilogue.value_or(0));
  });
}

void ForwardIo::store_totals(Worker worker) const {
  if (!call_.moments) return;
  const Index channels = stage_.output.channels, segments = call_.output_segments;
  const double count =
      static_cast<double>(positions(stage_.output)) / static_cast<double>(segments);
  if (worker.index == 0) call_.moments[0] = count;
  output_sums.for_each_total(worker, segments, [&](Index segment, Index c, const double* totals) {
    const double mean = totals[0] / count;
    const double variance = totals[kernels.width] / count - mean * mean;
    double* to = call_.moments + 1 + segment * 2 * channels;
    to[c] = mean;
    const bool cancels = mean * mean > kMaxCancellation * (variance + kUsualEps);
    to[channels + c] = cancels ? exact_variance(segment, c, mean) : std::max(variance, 0.0);
  });
}

// A second pass over one channel, one value at a time.
double ForwardIo::exact_variance(Index segment, Index channel, double mean) const {
  const Image& image = stage_.output;
  const Index plane = image.height * image.width, samples = image.batch / call_.output_segments;
  double squares = 0;
  for (Index sample = segment * samples; sample < (segment + 1) * samples; ++sample) {
    const Box box = box_of(image, sample, {channel, channel + 1}, {0, 1}, {0, 1});
    for (Index i = 0; i < plane; ++i) {
      const Index place = box.offset + i * box.stride[2];
      const double distance = mkldnn_bn::read(call_.output, image.dtype, place) - mean;
      squares += distance * distance;
    }
  }
  return squares / static_cast<double>(samples * plane);
}

BackwardIo::BackwardIo(const Stage& stage, const Backward& call, Index groups)
    : Io(stage, call, call.prologue.problem ? groups : 0, call.grad_bias ? groups : 0),
      grad_input(call.grad_parts.empty() ? written(stage.input, call.grad_input, has_prologue)
                                         : in_parts(stage.input, call.grad_parts)),
      call_(call),
      grad_output_{stage.output, call.grad_output},
      output_{stage.output, call.grad_moments || call.epilogue ? call.output : nullptr},
      grad_activated_{stage.input, call.grad_activated},
      grad_residual_(written(stage.input, call.grad_residual, true)),
      gate_sums_(call.grad_gate ? groups : 0, stage.input.channels, kernels.width, 1) {}

void BackwardIo::read(const Origin& from, const Rows& rows, const Ring& to,
                      const Ring& spare) const {
  if (!output_.data) return output_kernels_.load(strip(grad_output_, from), rows, to);
  const Place y = loaded(output_, from, rows, spare);
  if (call_.grad_moments) {
    kernels.add_moments_gradient(loaded(grad_output_, from, rows, to), y, to, rows,
                                 output_constants(from));
  } else {
    output_kernels_.load(strip(grad_output_, from), rows, to);
  }
  if (call_.epilogue) kernels.through_epilogue(to, y, rows, output_constants(from));
}

void BackwardIo::write(const Ring& from, const Origin& to, const Rows& rows, Index group,
                       const Ring& spare) const {
  if (activated.data) {
    const Ring second{spare.data + rows.end * spare.pitch, spare.pitch};
    const Place other = grad_activated_.data ? loaded(grad_activated_, to, rows, spare) : Place{};
    const Place copy = place(grad_residual_, to, from);
    kernels.through_sum(from, other, loaded(activated, to, rows, second), copy, rows);
    if (grad_residual_.data && !copy.in_tensor)
      kernels.store(from, rows, strip(grad_residual_, to));
  }
  const Place dx = place(grad_input, to, from);
  if (has_prologue) {
    kernels.through_activation(loaded(input, to, rows, spare), from, dx, rows, input_constants(to),
                               input_sums.of(group, to.strip),
                               call_.grad_gate ? gate_sums_.of(group, to.strip) : nullptr);
  }
  if (grad_input.data && !(has_prologue && dx.in_tensor)) {
    kernels.store(from, rows, strip(grad_input, to));
  }
}

const Tensor* BackwardIo::plain_source() const {
  return !output_.data && is_plain(grad_output_) ? &grad_output_ : nullptr;
}

float* BackwardIo::plain_target() const {
  return has_prologue ? nullptr : values_of(grad_input, kernels.width);
}

void BackwardIo::will_use_output(Lookahead& ahead, const Origin& at, const Rows& rows,
                                 Index strips) const {
  will_touch(ahead, grad_output_, at, rows, strips);
  will_touch(ahead, output_, at, rows, strips);
}

void BackwardIo::will_use_input(Lookahead& ahead, const Origin& at, const Rows& rows,
                                Index strips) const {
  if (has_prologue || call_.grad_weight) will_touch(ahead, input, at, rows, strips);
  for (const Tensor& each : {grad_input, grad_residual_, grad_activated_}) {
    will_touch(ahead, each, at, rows, strips);
  }
  will_touch(ahead, {activated.image, activated.data}, at, rows, strips);
}

void BackwardIo::add_to_bias(const Ring& gradient, const Rows& rows, Index group,
                             Index strip) const {
  if (call_.grad_bias) kernels.sum(gradient, rows, output_sums.of(group, strip));
}

void BackwardIo::set_constants(Worker worker) {
  if (has_prologue) input_sums.clear(worker);
  if (call_.grad_bias) output_sums.clear(worker);
  if (call_.grad_gate) gate_sums_.clear(worker);
  const auto fill_input = [&](Index segment, Index c, auto set) {
    const Channel own = channel(segment, c);
    set(kCentre, own.coarse_mean());
    set(kUnit, own.unit());
    set(kGain, call_.scaled ? own.scale : 1);
  };
  if (has_prologue) input_constants_.fill(worker, fill_input);
  if (!output_.data) return;
  output_constants_.fill(worker, [&](Index segment, Index c, auto set) {
    set(kLeak, call_.epilogue.value_or(0));
    if (!call_.grad_moments) return;
    // The mean's derivative is 1 / count, and the variance's 2 * (y - mean) / count.
    const Index first = 1 + segment * 2 * stage_.output.channels + c;
    const Index second = first + stage_.output.channels;
    const double count = call_.moments[0];
    const double mean = static_cast<float>(call_.moments[first]);
    const double slope = 2 * call_.grad_moments[second] / count;
    const double unit = unit_of(1 / std::sqrt(call_.moments[second]));
    const double remainder = finite_or_zero((call_.moments[first] - mean) * slope);
    set(kOutputMean, mean);
    set(kOutputUnit, unit);
    set(kSlope, slope / unit);
    set(kOffset, call_.grad_moments[first] / count - remainder);
  });
}

void BackwardIo::store_totals(Worker worker) const {
  if (call_.grad_bias) {
    output_sums.for_each_total(worker, 1, [&](Index /*segment*/, Index c, const double* totals) {
      write_as(call_.grad_bias, c, static_cast<float>(totals[0]));
    });
  }
  const Index channels = stage_.input.channels;
  if (call_.grad_gate) {
    const auto store = [&](Index sample, Index c, const double* totals) {
      write_as(call_.grad_gate, sample * channels + c, static_cast<float>(totals[0]));
    };
    gate_sums_.for_each_total(worker, stage_.input.batch, store);
  }
  if (!call_.sums) return;
  const auto store = [&](Index segment, Index c, const double* totals) {
    const Channel own = channel(segment, c);
    const GradientSums sums = own.recentre(totals[0], totals[kernels.width] / own.unit(),
                                           static_cast<float>(own.coarse_mean()));
    double* to = call_.sums + segment * 2 * channels;
    to[c] = sums.plain;
    to[channels + c] = sums.centred;
  };
  input_sums.for_each_total(worker, call_.input_segments(), store);
}

}  // namespace mkldnn_bn::fused
