#include "stage.h"

#include <array>
#include <atomic>
#include <cmath>
#include <stdexcept>

#include "base/dispatch.h"
#include "fused/bands.h"
#include "fused/io.h"
#include "fused/rings.h"
#include "norm/channels.h"

namespace mkldnn_bn::depthwise {
namespace {

using fused::Bands;
using fused::Image;
using fused::Next;
using fused::Origin;
using fused::RingSize;
using fused::rows_per_slice;
using fused::Tile;

// A thread's scratch memory: its rings, and the taps of every strip.
template <std::size_t Count>
class Workspace {
 public:
  Workspace(const std::array<RingSize, Count>& sizes, Index channels, Index taps, Index lanes)
      : channels_(channels), taps_(taps), lanes_(lanes), rings_(sizes, lanes) {}

  [[nodiscard]] Index floats() const {
    return rings_.floats() + round_up(channels_, lanes_) * taps_;
  }

  void open(float* scratch, const void* weight, Range strips) {
    rings_.open(scratch);
    all_taps_ = scratch + rings_.floats();
    // The weight lies like an NCHW image that has one row of taps.
    const auto load =
        simd::select_kernels(fused::Choice{DType::float32, true, Activation::none}).load;
    const Index filter_bytes = taps_ * Index{sizeof(float)};
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      const Index first = strip * lanes_;
      char* filters = static_cast<char*>(const_cast<void*>(weight)) + first * filter_bytes;
      load({filters, std::min(lanes_, channels_ - first), filter_bytes, filter_bytes, false},
           {0, 1, taps_}, {taps(strip), 0});
    }
  }

  [[nodiscard]] float* taps(Index strip) const { return all_taps_ + strip * taps_ * lanes_; }
  [[nodiscard]] Ring ring(std::size_t which, Index column = 0) const {
    return rings_.ring(which, column);
  }

 private:
  Index channels_;
  Index taps_;
  Index lanes_;
  fused::Rings<Count> rings_;
  float* all_taps_ = nullptr;
};

class Depthwise final : public fused::Stage {
 public:
  Depthwise(const Image& input, const Image& output, const Filter& filter)
      : Stage(input, output, input.channels * filter.rows.size * filter.columns.size),
        filter_(filter) {}

  void forward(const fused::Forward& call) const override;
  void backward(const fused::Backward& call) const override;
  [[nodiscard]] Split split(int threads, bool backward, bool per_sample) const override {
    return bands(backward, per_sample).split(threads);
  }

 private:
  // Returns whether the weight's gradient is finite.
  bool run_backward(const fused::Backward& call, bool exact) const;
  // Backward cuts the input's rows, so each activation is rebuilt once, and only dy is read twice.
  [[nodiscard]] Bands bands(bool backward, bool per_sample) const {
    return {input, backward ? input : output, span(filter_.rows), simd::lanes(), per_sample};
  }

  Filter filter_;
};

void Depthwise::forward(const fused::Forward& call) const {
  const Axis &down = filter_.rows, &along = filter_.columns;
  const Kernels kernels = simd::select_kernels(Choice{along});
  const Bands cut = bands(false, call.per_sample());
  fused::ForwardIo io(*this, call, cut.chunks());
  const auto read_by = [&](Range rows) {
    const Index last = (rows.end - 1) * down.stride - down.padding + span(down);
    return Range{std::max(rows.begin * down.stride - down.padding, Index{0}),
                 std::min(last, input.height)};
  };
  const Index slice = rows_per_slice(input.width * down.stride, output.height);
  const Index room = round_up(output.width, kBlock);
  const RingSize inputs{
      (slice - 1) * down.stride + span(down),
      std::max((room - 1) * along.stride + span(along), along.padding + input.width)};
  const Workspace<2> plan({inputs, {slice, room}}, input.channels, down.size * along.size,
                          io.kernels.width);

  io.run(plan.floats(), [&](Worker worker, float* scratch) {
    Workspace<2> own = plan;
    own.open(scratch, call.weight, cut.strips_of(worker));
    Lookahead ahead;
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      const Origin origin{tile.image, tile.strip};
      const Convolution convolution{
          own.ring(0), own.ring(1), own.taps(tile.strip), io.output_constants(origin),
          down,        along,       output.width,         input.height};
      const Place y = io.place(call.epilogue ? fused::Tensor{} : io.output, origin, own.ring(1));
      double* sums = y.in_tensor ? io.moment_sums(chunk, tile.strip) : nullptr;
      if (next.sharers > 0) {
        look_ahead(ahead, io, next, read_by(next.tile.rows),
                   (tile.rows.end - tile.rows.begin) * room / kBlock);
      }
      Index loaded = read_by(tile.rows).begin;
      for (Index row = tile.rows.begin; row < tile.rows.end; row += slice) {
        const Rows rows{row, std::min(row + slice, tile.rows.end), output.width};
        const Range read = read_by({rows.begin, rows.end});
        const Rows fresh{std::max(loaded, read.begin), read.end, input.width};
        loaded = fresh.end;
        io.read_activated(origin, fresh, own.ring(0, along.padding));
        kernels.convolve(convolution, rows, y, sums, ahead);
        if (!y.in_tensor) io.write(y.rows, origin, rows, chunk, {});
      }
    });
  });
}

void Depthwise::backward(const fused::Backward& call) const {
  if (!run_backward(call, false)) run_backward(call.only_parameters(), true);
}

bool Depthwise::run_backward(const fused::Backward& call, bool exact) const {
  enum Buffer : std::uint8_t { kOutputGradient, kOutput, kActivated, kGradient, kInput, kSlopes };
  const Axis &down = filter_.rows, &along = filter_.columns;
  const Index taps = down.size * along.size;
  const Kernels kernels = simd::select_kernels(Choice{along});
  const Bands cut = bands(true, call.per_sample());
  fused::BackwardIo io(*this, call, cut.chunks());
  const Index lanes = io.kernels.width;
  const fused::Sums tap_sums(cut.chunks(), input.channels, lanes, taps);

  // The first output row whose filter starts at an input row or later.
  const auto first_from = [&](Index row) {
    return std::min(ceil_div(std::max(row + down.padding, Index{0}), down.stride), output.height);
  };
  const auto reached_by = [&](Range rows) {
    return Range{first_from(rows.begin - span(down) + 1), first_from(rows.end)};
  };
  const Index slice = rows_per_slice(input.width, input.height);
  const Index shift = along.padding % along.stride;
  const Index room = round_up(shift + input.width, kBlock);
  const Index before = (span(along) - 1) / along.stride;
  const RingSize outputs{ceil_div(slice + span(down) - 1, down.stride),
                         before + std::max((along.padding + room) / along.stride, output.width)};
  const RingSize inputs{slice, room};
  const Workspace<6> plan({outputs, outputs, inputs, inputs, inputs, inputs}, input.channels, taps,
                          lanes);

  // The kernels go through a prologue themselves, unless it has a gate.
  const bool own_prologue = io.has_prologue && !call.gate;

  const auto work = [&](Worker worker, float* scratch) {
    Workspace<6> own = plan;
    own.open(scratch, call.weight, cut.strips_of(worker));
    cut.for_each_item(worker, [&](Index chunk, Index strip) {
      std::fill_n(tap_sums.of(chunk, strip), taps * lanes, 0.0);
    });
    const Ring dy = own.ring(kOutputGradient, before);
    const Ring activated = own.ring(kActivated, shift);
    Lookahead ahead;
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      const Origin origin{tile.image, tile.strip};
      const float* constants = io.input_constants(origin);
      const Convolution convolution{own.ring(kActivated),
                                    own.ring(kOutputGradient),
                                    own.taps(tile.strip),
                                    constants,
                                    down,
                                    along,
                                    output.width,
                                    output.height};
      const Place dx =
          io.place(call.gate ? fused::Tensor{} : io.grad_input, origin, own.ring(kGradient));
      const InputNorm prologue{io.place(io.input, origin, own.ring(kInput)), own.ring(kSlopes),
                               own_prologue ? io.input_sums.of(chunk, tile.strip) : nullptr};
      if (next.sharers > 0) {
        look_ahead(ahead, io, next, reached_by(next.tile.rows),
                   (tile.rows.end - tile.rows.begin) * room / kBlock * (call.grad_weight ? 2 : 1));
      }
      Index loaded = reached_by(tile.rows).begin;
      for (Index row = tile.rows.begin; row < tile.rows.end; row += slice) {
        const Rows rows{row, std::min(row + slice, tile.rows.end), input.width};
        const Rows shifted{rows.begin, rows.end, shift + input.width};
        const Rows fresh{loaded, first_from(rows.end), output.width};
        loaded = fresh.end;
        io.read(origin, fresh, dy, own.ring(kOutput));
        io.add_to_bias(dy, {row == 0 ? 0 : first_from(row), fresh.end, fresh.width}, chunk,
                       tile.strip);
        if (own_prologue) {
          io.kernels.rebuild(io.loaded(io.input, origin, rows, own.ring(kInput)), activated,
                             prologue.slopes, rows, constants);
        } else if (call.grad_weight) {
          io.read_activated(origin, rows, activated);
        }
        if (call.grad_weight) {
          (exact ? kernels.exact_filter_gradient : kernels.filter_gradient)(
              convolution, shifted, tap_sums.of(chunk, tile.strip), ahead);
        }
        if (call.writes()) kernels.input_gradient(convolution, shifted, dx, prologue, ahead);
        if (call.gate && call.writes()) {
          io.write(dx.rows, origin, rows, chunk, own.ring(kInput));
        } else if (call.grad_input && !dx.in_tensor) {
          io.kernels.store(dx.rows, rows, io.strip(io.grad_input, origin));
        }
      }
    });
  };
  std::atomic<bool> finite = true;
  const auto store_taps = [&](Worker worker, float* /*scratch*/) {
    if (!call.grad_weight) return;
    tap_sums.for_each_total(worker, 1, [&](Index /*segment*/, Index c, const double* totals) {
      for (Index tap = 0; tap < taps; ++tap) {
        write_as(call.grad_weight, c * taps + tap, static_cast<float>(totals[tap * lanes]));
        if (!std::isfinite(totals[tap * lanes])) finite = false;
      }
    });
  };
  io.run(plan.floats(), {{}, work, store_taps});
  return finite;
}

}  // namespace

std::unique_ptr<fused::Stage> make_stage(const Image& input, const Image& output, const Filter& f) {
  // The padding after the last position may be one more than that before the first.
  const auto fits = [](const Axis& a, Index inputs, Index outputs) {
    const Index spare = inputs + 2 * a.padding - span(a) - (outputs - 1) * a.stride;
    return std::min({inputs, outputs, a.size, a.stride, a.dilation}) > 0 && a.stride <= 2 &&
           a.padding >= 0 && a.padding < span(a) && spare >= -1 && spare < a.stride;
  };
  if (input.batch < 1 || input.channels < 1 || !fits(f.rows, input.height, output.height) ||
      !fits(f.columns, input.width, output.width) ||
      (f.columns.dilation > 1 && f.columns.stride > 1) || output.batch != input.batch ||
      output.channels != input.channels || output.dtype != input.dtype ||
      input.dtype == DType::float64) {
    throw std::invalid_argument("the depthwise kernels cannot run this convolution");
  }
  return std::make_unique<Depthwise>(input, output, f);
}

}  // namespace mkldnn_bn::depthwise
