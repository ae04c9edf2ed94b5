#include "engine.h"

#include <stdexcept>

#include "base/dispatch.h"
#include "norm/channels.h"
#include "sweep.h"

namespace mkldnn_bn::depthwise {
namespace {

// The positions that go through the stages together: enough to spread the cost of a call and to
// fill the squares of a transposition, and few enough for the first-level cache.
constexpr Index kSlicePositions = 112;

Index rows_per_slice(Index width, Index height) {
  return std::clamp(kSlicePositions / width, Index{1}, height);
}

bool is_ring(const Place& place) { return place.rows.mask >= 0; }

}  // namespace

void check(const Problem& p) {
  const auto fits = [&](const Axis& axis) {
    const Index padded = axis.length + 2 * axis.padding;
    return axis.length > 0 && axis.padding >= 0 && axis.padding < p.size && padded >= p.size &&
           axis.output == (padded - p.size) / p.stride + 1;
  };
  if (p.batch < 1 || p.channels < 1 || (p.size != 3 && p.size != 5 && p.size != 7) ||
      (p.stride != 1 && p.stride != 2) || !fits(p.rows) || !fits(p.columns) ||
      (p.dtype != DType::float32 && p.dtype != DType::bfloat16)) {
    throw std::invalid_argument("the depthwise kernels cannot run this convolution");
  }
}

void forward(const Problem& p, const Forward& call) {
  Sweep sweep(p, call, p.rows.output, 2);
  const Kernels& kernels = sweep.kernels;
  for (Index c = 0; call.bias && c < p.channels; ++c)
    sweep.set(kBias, c, read_as<float>(call.bias, c));

  const Image input{call.input, p.rows.length, p.columns.length};
  const Image output{call.output, p.rows.output, p.columns.output};
  const auto read_by = [&](Range rows) {
    const Index last = (rows.end - 1) * p.stride - p.rows.padding + p.size;
    return Range{std::max(rows.begin * p.stride - p.rows.padding, Index{0}),
                 std::min(last, input.height)};
  };
  const Index slice = rows_per_slice(input.width * p.stride, output.height);
  const Index room = round_up(output.width, kBlock);
  const RingSize inputs{(slice - 1) * p.stride + p.size,
                        std::max((room - 1) * p.stride + p.size, p.columns.padding + input.width)};

  const auto visit = [&](const Tile& tile, const Ring* rings, const float* constants, double* sums,
                         const Tile& next) {
    const Convolution convolution{rings[0],       rings[1],          constants,
                                  p.rows.padding, p.columns.padding, input.height};
    const Ring inside = sweep.from_column(rings[0], p.columns.padding);
    const Strip from = sweep.strip(input, tile);
    const Strip to = sweep.strip(output, tile);
    const Place x = sweep.place(call.before.problem ? from : Strip{}, input.width, inside);
    const Place y = sweep.place(to, output.width, rings[1]);
    Lookahead ahead{{sweep.region(input, next, read_by(next.rows)),
                     to.stream ? Region{} : sweep.region(output, next, next.rows)},
                    {}};
    pace(ahead, (tile.rows.end - tile.rows.begin) * room / kBlock);
    Index loaded = read_by(tile.rows).begin;
    for (Index row = tile.rows.begin; row < tile.rows.end; row += slice) {
      const Rows rows{row, std::min(row + slice, tile.rows.end), output.width};
      const Rows fresh{loaded, read_by({rows.begin, rows.end}).end, input.width};
      loaded = fresh.end;
      if (is_ring(x)) kernels.load(from, fresh, inside);
      if (call.before.problem) kernels.activate(x, inside, fresh, constants);
      kernels.convolve(convolution, rows, y, call.statistics && !is_ring(y) ? sums : nullptr,
                       ahead);
      if (!is_ring(y)) continue;
      if (call.statistics) kernels.moments(rings[1], rows, sums);
      kernels.store(rings[1], rows, to);
    }
  };
  sweep.run({inputs, {slice, room}}, visit);

  if (!call.statistics) return;
  const double count = call.statistics[0] =
      static_cast<double>(p.batch * output.height * output.width);
  for (Index c = 0; c < p.channels; ++c) {
    const double mean = sweep.sum(0, c) / count;
    const double variance = sweep.sum(1, c) / count - mean * mean;
    call.statistics[1 + c] = mean;
    call.statistics[1 + p.channels + c] = variance < 0 ? 0 : variance;
  }
}

namespace {

// Backward's sums. The bias's is followed by a sum of squares, which nothing reads.
enum Sum : std::uint8_t { kPlain, kCentred, kOfBias, kOfTaps = 4 };
enum Buffer : std::uint8_t { kOutputGradient, kActivated, kGradient, kInput, kSlopes };

void prepare_layer(Sweep& sweep, const Problem& p, const PreparedNorm& layer) {
  for (Index c = 0; c < p.channels; ++c) {
    const Channel channel(*layer.problem, layer.operands, c);
    sweep.set(kCentre, c, channel.coarse_mean());
    sweep.set(kUnit, c, channel.unit());
    sweep.set(kGain, c, layer.problem->source == Source::running ? channel.scale : 1);
  }
}

void store_gradients(const Sweep& sweep, const Problem& p, const Backward& call) {
  const Index taps = p.size * p.size;
  for (Index c = 0; c < p.channels; ++c) {
    for (Index tap = 0; call.grad_filter && tap < taps; ++tap) {
      write(call.grad_filter, DType::float32, c * taps + tap, sweep.sum(kOfTaps + tap, c));
    }
    if (call.grad_bias) write(call.grad_bias, DType::float32, c, sweep.sum(kOfBias, c));
    if (!call.before.problem) continue;
    const Channel channel(*call.before.problem, call.before.operands, c);
    const GradientSums sums =
        channel.recentre(sweep.sum(kPlain, c), sweep.sum(kCentred, c) / channel.unit(),
                         static_cast<float>(channel.coarse_mean()));
    store_sums(*call.before.problem, call.layer, c, channel.invstd, sums);
  }
}

}  // namespace

// Bands are of input rows here, so each activation is rebuilt once, and only dy is read twice.
void backward(const Problem& p, const Backward& call) {
  Sweep sweep(p, call, p.rows.length, kOfTaps + p.size * p.size);
  const Kernels& kernels = sweep.kernels;
  const bool layer = call.before.problem != nullptr;
  if (layer) prepare_layer(sweep, p, call.before);

  const Image input{layer || call.grad_filter ? call.input : nullptr, p.rows.length,
                    p.columns.length};
  const Image grad_input{call.grad_input, input.height, input.width};
  const Image grad_output{call.grad_output, p.rows.output, p.columns.output};
  // The first output row whose filter starts at an input row or later.
  const auto first_from = [&](Index row) {
    return std::min(ceil_div(std::max(row + p.rows.padding, Index{0}), p.stride),
                    grad_output.height);
  };
  const auto reached_by = [&](Range rows) {
    return Range{first_from(rows.begin - p.size + 1), first_from(rows.end)};
  };
  const Index slice = rows_per_slice(input.width, input.height);
  const Index shift = p.columns.padding % p.stride;
  const Index room = round_up(shift + input.width, kBlock);
  const Index before = (p.size - 1) / p.stride;
  const RingSize gradients{
      ceil_div(slice + p.size - 1, p.stride),
      before + std::max((p.columns.padding + room) / p.stride, grad_output.width)};

  const auto visit = [&](const Tile& tile, const Ring* rings, const float* constants, double* sums,
                         const Tile& next) {
    const Convolution convolution{rings[kActivated], rings[kOutputGradient], constants,
                                  p.rows.padding,    p.columns.padding,      grad_output.height};
    const auto inside = [&](Buffer buffer) {
      return sweep.from_column(rings[buffer], buffer == kOutputGradient ? before : shift);
    };
    const Strip x = input.data ? sweep.strip(input, tile) : Strip{};
    const Strip dx = call.grad_input ? sweep.strip(grad_input, tile) : Strip{};
    const Strip dy = sweep.strip(grad_output, tile);
    const Place from =
        sweep.place(layer ? x : Strip{}, input.width, inside(layer ? kInput : kActivated));
    const Place to = sweep.place(dx, input.width, rings[kGradient]);
    const Layer through{from, inside(kSlopes), layer ? sums : nullptr};
    Lookahead ahead{{sweep.region(grad_output, next, reached_by(next.rows)),
                     sweep.region(input, next, next.rows),
                     dx.stream ? Region{} : sweep.region(grad_input, next, next.rows)},
                    {}};
    pace(ahead, (tile.rows.end - tile.rows.begin) * room / kBlock * (call.grad_filter ? 2 : 1));
    Index loaded = reached_by(tile.rows).begin;
    for (Index row = tile.rows.begin; row < tile.rows.end; row += slice) {
      const Rows rows{row, std::min(row + slice, tile.rows.end), input.width};
      const Rows shifted{rows.begin, rows.end, shift + input.width};
      const Rows fresh{loaded, first_from(rows.end), grad_output.width};
      loaded = fresh.end;
      kernels.load(dy, fresh, inside(kOutputGradient));
      if (call.grad_bias) {
        const Rows own{row == 0 ? 0 : first_from(row), fresh.end, fresh.width};
        kernels.moments(inside(kOutputGradient), own, sums + kOfBias * kernels.width);
      }
      if (input.data && is_ring(from)) kernels.load(x, rows, from.rows);
      if (layer) kernels.rebuild(from, inside(kActivated), inside(kSlopes), rows, constants);
      if (call.grad_filter) {
        kernels.filter_gradient(convolution, shifted, sums + kOfTaps * kernels.width, ahead);
      }
      if (layer || call.grad_input)
        kernels.input_gradient(convolution, shifted, to, through, ahead);
      if (call.grad_input && is_ring(to)) kernels.store(to.rows, rows, dx);
    }
  };
  const RingSize own{slice, room};
  sweep.run({gradients, own, own, own, own}, visit);
  store_gradients(sweep, p, call);
}

std::vector<Index> work_shares(const Problem& p, Index rows, int threads) {
  const Choice choice{p.dtype, p.planar, Activation::none, p.size, p.stride};
  const Bands bands(p, simd::select_kernels(choice).width, rows);
  std::vector<Index> shares(threads);
  for (int index = 0; index < threads; ++index) {
    bands.for_each_tile({index, threads},
                        [&](const Tile& tile, Index /*chunk*/, const Tile& /*next*/) {
                          shares[index] += tile.rows.end - tile.rows.begin;
                        });
  }
  return shares;
}

}  // namespace mkldnn_bn::depthwise
