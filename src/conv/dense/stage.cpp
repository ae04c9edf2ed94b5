#include "stage.h"

#include <stdexcept>

#include "norm/channels.h"
#include "sweeper.h"

namespace mkldnn_bn::dense {
namespace {

using fused::Image;

Index scratch_floats(const Pass& pass, const std::vector<Sweep>& sweeps) {
  Index floats = 0;
  for (const Sweep& sweep : sweeps) floats = std::max(floats, Buffers(pass, sweep).end);
  return floats;
}

// Cut for as many of the threads as the scratch memory has room for.
std::vector<Sweep> sweeps_for(const Pass& pass, int threads, bool multiplies, bool correlates) {
  const Index floats = scratch_floats(pass, plan_sweeps(pass, threads, multiplies, correlates));
  return plan_sweeps(pass, fused::busy_threads(floats, threads), multiplies, correlates);
}

// Adds the other chunks' parts of the weight's gradient to the first's.
void add_chunks(const Call& call, Worker worker) {
  constexpr Index kRun = 256;
  const Index weights = call.pass.weights;
  const Range runs = worker.share(ceil_div(weights, kRun));
  for (Index first = runs.begin * kRun; first < runs.end * kRun; first += kRun) {
    const Index count = std::min(kRun, weights - first);
    double totals[kRun];
#pragma omp simd
    for (Index i = 0; i < count; ++i) totals[i] = read_as<float>(call.grad_weight, first + i);
    for (Index chunk = 1; chunk < call.pass.chunks; ++chunk) {
      const float* part = call.chunk_gradients + (chunk - 1) * weights + first;
#pragma omp simd
      for (Index i = 0; i < count; ++i) totals[i] += part[i];
    }
    auto* to = static_cast<float*>(call.grad_weight) + first;
#pragma omp simd
    for (Index i = 0; i < count; ++i) to[i] = static_cast<float>(totals[i]);
  }
}

class Dense final : public fused::Stage {
 public:
  Dense(const Image& input, const Image& output, Volume from, Volume to, const Filter& f)
      : Stage(input, output, from.channels * to.channels * f.depth * f.size * f.size),
        from_(from),
        to_(to),
        filter_(f) {}

  void forward(const fused::Forward& operands) const override {
    if (by_samples && operands.per_sample()) return by_samples->forward(operands);
    const Pass cut = pass(false, operands.per_sample());
    fused::ForwardIo io(*this, operands, cut.groups);
    run(io, {cut, io, operands.weight}, true);
  }

  void backward(const fused::Backward& operands) const override {
    if (by_samples && operands.per_sample()) return by_samples->backward(operands);
    const Pass cut = pass(true, operands.per_sample());
    fused::BackwardIo io(*this, operands, cut.groups);
    const Index others = operands.grad_weight ? cut.chunks - 1 : 0;
    const arena::Scratch parts = arena::scratch((others * weights + 1) * sizeof(float));
    const Call call{cut,
                    io,
                    operands.weight,
                    operands.grad_bias ? &io : nullptr,
                    operands.grad_weight,
                    static_cast<float*>(parts.get())};
    run(io, call, io.writes);
  }

  [[nodiscard]] Split split(int threads, bool backward) const override;

  // Where this stage takes the batch for one row, one that keeps the samples apart.
  std::unique_ptr<const Dense> by_samples;

 private:
  [[nodiscard]] Pass pass(bool backward, bool per_sample = false) const {
    Image image = input;
    image.planar |= output.planar;
    if (!backward) return {image, from_, to_, filter_, false, per_sample};
    Filter flipped = filter_;
    flipped.front = filter_.depth - 1 - filter_.front;
    flipped.top = filter_.size - 1 - filter_.top;
    flipped.left = filter_.size - 1 - filter_.left;
    return {image, to_, from_, flipped, true, per_sample};
  }

  static void run(fused::Io& io, const Call& call, bool multiplies) {
    const bool correlates = call.grad_weight != nullptr;
    const std::vector<Sweep> sweeps = sweeps_for(call.pass, io.threads, multiplies, correlates);
    const auto work = [&](Worker worker, float* scratch) {
      for (const Sweep& sweep : sweeps) {
        Sweeper(call, sweep, scratch).run(worker, call.bias_sums && &sweep == &sweeps.back());
      }
    };
    io.run(scratch_floats(call.pass, sweeps), work, [&](Worker worker, float* /*scratch*/) {
      if (correlates && call.pass.chunks > 1) add_chunks(call, worker);
    });
  }

  Volume from_;
  Volume to_;
  Filter filter_;
};

// Its work is in products of one tile, one strip of the source and one of the target.
Split Dense::split(int threads, bool backward) const {
  const Pass cut = pass(backward);
  const std::vector<Sweep> sweeps = sweeps_for(cut, threads, true, backward);
  const int team = fused::busy_threads(scratch_floats(cut, sweeps), threads);
  Split shares(threads);
  for (const Sweep& sweep : sweeps) {
    const auto first_patch = [&](Index unit) {
      return cut.first_patch(sweep.correlates ? cut.first_group(unit) : unit);
    };
    for (int index = 0; index < team; ++index) {
      sweep.for_each_task({index, team}, [&](const Task& task) {
        for (Index i = first_patch(task.units.begin); i < first_patch(task.units.end); ++i) {
          const Patch p = cut.patch(i);
          shares[index].work +=
              p.grid.rows * p.grid.columns * (task.strips.end - task.strips.begin) *
              (task.sources.end - task.sources.begin) * (sweep.multiplies + sweep.correlates);
          if (!sweep.multiplies) continue;
          const Index row = p.plane * cut.target.height + p.row;
          shares[index].writes.push_back(
              box_of(backward ? input : output, p.image,
                     {task.strips.begin * cut.lanes, task.strips.end * cut.lanes},
                     {row, row + p.height}, {p.column, p.column + p.width}));
        }
      });
    }
  }
  return shares;
}

std::unique_ptr<Dense> make_dense(const Image& input, bool planar_output, Index planes,
                                  const Filter& f) {
  const Volume from{input.channels, planes, input.height / planes, input.width};
  const Volume to{f.channels, planes + 2 * f.front - f.depth + 1,
                  from.height + 2 * f.top - f.size + 1, from.width + 2 * f.left - f.size + 1};
  const Image output{input.batch, to.channels,   to.planes * to.height,
                     to.width,    planar_output, input.dtype};
  return std::make_unique<Dense>(input, output, from, to, f);
}

}  // namespace

std::unique_ptr<fused::Stage> make_stage(const Image& image, bool planar_output, Index planes,
                                         const Filter& f) {
  const auto fits = [](Index length, Index size, Index padding) {
    return length > 0 && padding >= 0 && 2 * padding < size && length + 2 * padding >= size;
  };
  if (image.batch < 1 || image.channels < 1 || f.channels < 1 || image.dtype != DType::float32 ||
      (f.size != 1 && f.size != 3) || (f.depth != 1 && f.depth != f.size) ||
      !fits(planes, f.depth, f.front) || image.height % planes != 0 ||
      !fits(image.height / planes, f.size, f.top) || !fits(image.width, f.size, f.left)) {
    throw std::invalid_argument("the dense kernels cannot run this convolution");
  }
  if (f.size == 3) return make_dense(image, planar_output, planes, f);
  // Positions have no neighbours, so all that follow one another in memory make one row.
  Filter filter = f;
  filter.channels_last = true;
  const auto in_rows = [&](Index rows) {
    const Image input{rows, image.channels, 1, positions(image) / rows, image.planar, image.dtype};
    return make_dense(input, planar_output, 1, filter);
  };
  if (image.planar || planar_output) return in_rows(image.batch);
  std::unique_ptr<Dense> stage = in_rows(1);
  stage->by_samples = in_rows(image.batch);
  return stage;
}

}  // namespace mkldnn_bn::dense
