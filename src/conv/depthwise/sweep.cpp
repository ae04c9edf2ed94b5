#include "sweep.h"

#include <atomic>

#include "base/dispatch.h"
#include "norm/channels.h"
#include "norm/pipeline.h"

namespace mkldnn_bn::depthwise {
namespace {

Kernels kernels_for(const Problem& problem, const Operands& call) {
  const Activation activation =
      call.before.problem ? call.before.problem->activation : Activation::none;
  return simd::select_kernels(
      Choice{problem.dtype, problem.planar, activation, problem.size, problem.stride});
}

Index input_bytes(const Problem& p) {
  return p.batch * p.channels * p.rows.length * p.columns.length * size_of(p.dtype);
}

Index power_of_two_from(Index count) {
  Index power = 1;
  while (power < count) power *= 2;
  return power;
}

}  // namespace

Sweep::Sweep(const Problem& problem, const Operands& call, Index rows, Index sums)
    : kernels(kernels_for(problem, call)),
      problem_(problem),
      bands_(problem, kernels.width, rows),
      threads_(threads_for(input_bytes(problem), call.threads)),
      constants_per_strip_((kTaps + problem.size * problem.size) * kernels.width),
      sums_per_strip_(sums * kernels.width),
      constants_(bands_.strips() * constants_per_strip_),
      sums_(arena::scratch(bands_.chunks() * bands_.strips() * sums_per_strip_ * sizeof(double))) {
  const Index taps = problem.size * problem.size;
  for (Index c = 0; c < problem.channels; ++c) {
    float* lane = &constants_[c / kernels.width * constants_per_strip_ + c % kernels.width];
    for (Index tap = 0; tap < taps; ++tap) {
      const double value = simd::plain_nan(read_as<float>(call.filter, c * taps + tap));
      lane[(kTaps + tap) * kernels.width] = static_cast<float>(value);
    }
    if (!call.before.problem) continue;
    const Channel channel(*call.before.problem, call.before.operands, c);
    set(kMean, c, channel.mean);
    set(kScale, c, channel.scale);
    set(kShift, c, channel.shift);
    set(kParameter, c, call.before.problem->parameter);
  }
}

void Sweep::set(Constant constant, Index channel, double value) {
  const Index strip = channel / kernels.width * constants_per_strip_;
  constants_[strip + constant * kernels.width + channel % kernels.width] =
      static_cast<float>(simd::plain_nan(value));
}

void Sweep::run(const std::vector<RingSize>& sizes, const Visit& visit) {
  // Everything is allocated here, because a thread must not throw.
  std::vector<Ring> rings;
  std::vector<Index> starts;
  Index floats = 0;  // per thread
  for (const RingSize& size : sizes) {
    const Index rows = power_of_two_from(size.rows);
    rings.push_back({nullptr, size.width * kernels.width, rows - 1});
    starts.push_back(floats);
    floats += round_up(rows * rings.back().pitch, kLine);
  }
  const arena::Scratch memory = arena::scratch(threads_ * floats * sizeof(float));
  std::vector<std::vector<Ring>> own(threads_, rings);
  auto* sums = static_cast<double*>(sums_.get());

  parallel(threads_, [&](Worker worker) {
    float* base = static_cast<float*>(memory.get()) + worker.index * floats;
    std::fill_n(base, floats, 0.F);
    for (std::size_t i = 0; i < rings.size(); ++i) own[worker.index][i].data = base + starts[i];
    const Range items = worker.share(bands_.chunks() * bands_.strips());
    std::fill(sums + items.begin * sums_per_strip_, sums + items.end * sums_per_strip_, 0.0);
    bands_.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Tile& next) {
      visit(tile, own[worker.index].data(), &constants_[tile.strip * constants_per_strip_],
            sums + (chunk * bands_.strips() + tile.strip) * sums_per_strip_, next);
    });
    std::atomic_thread_fence(std::memory_order_seq_cst);  // streaming stores are weakly ordered
    worker.barrier();
    add_chunks(worker.share(bands_.strips() * sums_per_strip_));
  });
}

void Sweep::add_chunks(Range items) {
  auto* totals = static_cast<double*>(sums_.get());
  for (Index chunk = 1; chunk < bands_.chunks(); ++chunk) {
    const double* part = totals + chunk * bands_.strips() * sums_per_strip_;
#pragma omp simd
    for (Index i = items.begin; i < items.end; ++i) totals[i] += part[i];
  }
}

double Sweep::sum(Index which, Index channel) const {
  const Index strip = channel / kernels.width * sums_per_strip_;
  return static_cast<const double*>(
      sums_.get())[strip + which * kernels.width + channel % kernels.width];
}

Strip Sweep::strip(const Image& image, const Tile& tile) const {
  const Index size = size_of(problem_.dtype);
  const Index plane = image.height * image.width * size;
  const Index channel = tile.strip * kernels.width;
  char* data = static_cast<char*>(const_cast<void*>(image.data)) +
               tile.image * problem_.channels * plane + channel * (problem_.planar ? plane : size);
  const Index step = problem_.planar ? plane : problem_.channels * size;
  const bool whole_lines = !problem_.planar && kernels.width * size == kLine && step % kLine == 0 &&
                           reinterpret_cast<std::uintptr_t>(data) % kLine == 0;
  const bool large =
      problem_.batch * problem_.channels * plane > simd::kStreamBytesPerThread * threads_;
  return {data, std::min(kernels.width, problem_.channels - channel), step, whole_lines && large};
}

Region Sweep::region(const Image& image, const Tile& next, Range rows) const {
  rows = {std::max(rows.begin, Index{0}), std::min(rows.end, image.height)};
  if (!image.data || next.image >= problem_.batch || rows.begin >= rows.end) return {};
  const Strip place = strip(image, problem_.planar ? next : Tile{next.image, rows, 0});
  const Index row_bytes = image.width * (problem_.planar ? size_of(problem_.dtype) : place.step);
  const std::uintptr_t first =
      reinterpret_cast<std::uintptr_t>(place.data) + rows.begin * row_bytes;
  const Index bytes = (rows.end - rows.begin) * row_bytes;
  if (!problem_.planar) {
    // A strip lies scattered over the band, so the strips share the fetching of the whole.
    const Index share = round_up(ceil_div(bytes, bands_.strips()), kLine);
    return {first + next.strip * share, 0, share, 0, 1};
  }
  if (bytes == place.step) return {first, 0, bytes * place.lanes, 0, 1};
  return {first, 0, bytes, place.step, place.lanes};
}

Place Sweep::place(const Strip& strip, Index width, Ring ring) const {
  if (problem_.planar || problem_.dtype != DType::float32 || strip.lanes < kernels.width) {
    return {ring, kernels.width, false};
  }
  const Ring rows{reinterpret_cast<float*>(strip.data), width * problem_.channels, -1};
  return {rows, problem_.channels, strip.stream};
}

Ring Sweep::from_column(Ring ring, Index column) const {
  ring.data += column * kernels.width;
  return ring;
}

void pace(Lookahead& ahead, Index blocks) {
  for (int i = 0; i < 3; ++i) {
    const Region& region = ahead.regions[i];
    ahead.lines[i] = ceil_div(ceil_div(region.run_bytes, kLine) * region.runs, blocks);
  }
}

}  // namespace mkldnn_bn::depthwise
