#include "stage.h"

#include <stdexcept>

#include "base/dispatch.h"
#include "fused/bands.h"
#include "fused/rings.h"

namespace mkldnn_bn::pool {
namespace {

using fused::Image;
using fused::Next;
using fused::Origin;
using fused::Ring;
using fused::Rows;
using fused::Tile;

enum Buffer : std::uint8_t { kActivated, kOutput, kWinners, kGradient, kSpare, kBuffers };
using Rings = fused::Rings<kBuffers>;

float* row_of(Ring ring, Index row) { return ring.data + (row & ring.mask) * ring.pitch; }

class Pool final : public fused::Stage {
 public:
  Pool(const Image& input, const Image& output, const Axis& rows, const Axis& columns, bool maximum)
      : Stage(input, output, 0),
        rows_(rows),
        columns_(columns),
        maximum_(maximum),
        slice_(fused::rows_per_slice(input.width, input.height)),
        copies_(rows.size * rows.stride * columns.size * columns.stride == 1),
        overlap_(output.height > 1 ? std::max(rows.size - rows.stride, Index{0}) : 0) {}

  void forward(const fused::Forward& call) const override;
  void backward(const fused::Backward& call) const override;
  [[nodiscard]] Split split(int threads, bool backward) const override {
    return bands(backward).split(threads);
  }

 private:
  // One thread's way down a tile.
  struct Walk {
    const fused::Io& io;
    Kernels kernels;
    Rings rings;
    Lookahead ahead{};
    Origin origin{};
    Range unread{};  // rows of the input
  };

  [[nodiscard]] fused::Bands bands(bool backward, bool per_sample = false) const {
    return {input, backward ? input : output, overlap_ + 1, simd::lanes(), per_sample};
  }

  // The input's rows that some rows of windows cover, and the other way round.
  [[nodiscard]] Range inputs_of(Range windows) const {
    if (windows.begin >= windows.end) return {};
    return {extent(rows_, windows.begin).first, extent(rows_, windows.end - 1).end};
  }
  [[nodiscard]] Range windows_of(Range inputs) const {
    const auto first_from = [&](Index row) {
      return std::min(ceil_div(std::max(row + rows_.padding, Index{0}), rows_.stride),
                      output.height);
    };
    return {first_from(inputs.begin - rows_.size + 1), first_from(inputs.end)};
  }

  // About how often a kernel fetches on its way through these rows of the input.
  [[nodiscard]] Index fetches(Range inputs) const {
    return (inputs.end - inputs.begin) * rows_.size / rows_.stride * ceil_div(output.width, 8);
  }

  // Pools some rows of windows into the ring kOutput.
  void reduce(Walk& walk, Range windows, bool finds_winners) const;
  // Takes the ring kOutput to these rows of kGradient.
  void spread(Walk& walk, Range inputs) const;

  Axis rows_;
  Axis columns_;
  bool maximum_;
  Index slice_;    // of the input
  bool copies_;    // each window is one position
  Index overlap_;  // the rows that two windows share
};

void Pool::reduce(Walk& walk, Range windows, bool finds_winners) const {
  const Ring activated = walk.rings.ring(kActivated);
  for (Index window = windows.begin; window < windows.end; ++window) {
    Crossing c{columns_,
               extent(rows_, window),
               0,
               nullptr,
               row_of(walk.rings.ring(kOutput), window),
               finds_winners ? row_of(walk.rings.ring(kWinners), window) : nullptr};
    for (c.row = c.rows.first; c.row < c.rows.end; ++c.row) {
      if (c.row >= walk.unread.begin) {
        walk.unread.begin = std::min(c.row + slice_, walk.unread.end);
        walk.io.read_activated(walk.origin, {c.row, walk.unread.begin, input.width}, activated);
      }
      c.inputs = row_of(activated, c.row);
      walk.kernels.reduce(c, walk.ahead);
    }
  }
}

void Pool::spread(Walk& walk, Range inputs) const {
  const Ring gradient = walk.rings.ring(kGradient);
  for (Index row = inputs.begin; row < inputs.end; ++row) {
    std::fill_n(row_of(gradient, row), gradient.pitch, 0.F);
    const Range windows = windows_of({row, row + 1});
    for (Index window = windows.begin; window < windows.end; ++window) {
      walk.kernels.spread(
          {columns_, extent(rows_, window), row, row_of(gradient, row),
           row_of(walk.rings.ring(kOutput), window), row_of(walk.rings.ring(kWinners), window)},
          walk.ahead);
    }
  }
}

void Pool::forward(const fused::Forward& call) const {
  const fused::Bands cut = bands(false, call.per_sample());
  fused::ForwardIo io(*this, call, cut.chunks());
  const Index slice = fused::rows_per_slice(output.width, output.height);
  const Rings rings({{{slice_ + overlap_, input.width}, {slice, output.width}}}, io.kernels.width);
  io.run(rings.floats(), [&](Worker worker, float* scratch) {
    Walk walk{io, simd::select_kernels(Choice{maximum_}), rings};
    walk.rings.open(scratch);
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      walk.origin = {tile.image, tile.strip};
      walk.unread = inputs_of(tile.rows);
      look_ahead(walk.ahead, io, next, inputs_of(next.tile.rows));
      pace(walk.ahead, fetches(walk.unread));
      for (Index row = tile.rows.begin; row < tile.rows.end; row += slice) {
        const Rows rows{row, std::min(row + slice, tile.rows.end), output.width};
        if (copies_) {
          io.read_activated(walk.origin, rows, walk.rings.ring(kOutput));
        } else {
          reduce(walk, {rows.begin, rows.end}, false);
        }
        io.write(walk.rings.ring(kOutput), walk.origin, rows, chunk, {});
      }
    });
  });
}

// Nothing was saved but the input, so the maxima are found again.
void Pool::backward(const fused::Backward& call) const {
  const fused::Bands cut = bands(true, call.per_sample());
  fused::BackwardIo io(*this, call, cut.chunks());
  if (!io.writes) return;
  const fused::RingSize outputs{
      std::min(ceil_div(slice_ + rows_.size - 1, rows_.stride), output.height), output.width};
  const fused::RingSize inputs{slice_, input.width};
  const fused::RingSize either{std::max(outputs.rows, slice_), std::max(input.width, output.width)};
  const Rings rings({{{slice_ + overlap_, input.width}, outputs, outputs, inputs, either}},
                    io.kernels.width);
  io.run(rings.floats(), [&](Worker worker, float* scratch) {
    Walk walk{io, simd::select_kernels(Choice{maximum_}), rings};
    walk.rings.open(scratch);
    const Ring spare = walk.rings.ring(kSpare);
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      Range fresh = windows_of(tile.rows);
      walk.origin = {tile.image, tile.strip};
      walk.unread = inputs_of(fresh);
      look_ahead(walk.ahead, io, next, windows_of(next.tile.rows));
      pace(walk.ahead, fetches(tile.rows) * (maximum_ ? 2 : 1));
      for (Index row = tile.rows.begin; row < tile.rows.end; row += slice_) {
        const Range rows{row, std::min(row + slice_, tile.rows.end)};
        fresh.end = windows_of(rows).end;
        if (maximum_ && !copies_) reduce(walk, fresh, true);
        io.read(walk.origin, {fresh.begin, fresh.end, output.width}, walk.rings.ring(kOutput),
                spare);
        fresh.begin = fresh.end;
        if (!copies_) spread(walk, rows);
        io.write(walk.rings.ring(copies_ ? kOutput : kGradient), walk.origin,
                 {rows.begin, rows.end, input.width}, chunk, spare);
      }
    });
  });
}

}  // namespace

std::unique_ptr<fused::Stage> make_stage(const Image& input, bool planar_output, const Axis& rows,
                                         const Axis& columns, bool maximum) {
  const auto fits = [](const Axis& axis, Index length) {
    return axis.inputs == length && length > 0 && axis.outputs > 0 && axis.stride > 0 &&
           axis.padding >= 0 && axis.padding < axis.size &&
           extent(axis, axis.outputs - 1).first < length;
  };
  if (input.batch < 1 || input.channels < 1 || input.dtype != DType::float32 ||
      !fits(rows, input.height) || !fits(columns, input.width)) {
    throw std::invalid_argument("the pooling kernels cannot run these windows");
  }
  Image output = input;
  output.planar = planar_output;
  output.height = rows.outputs;
  output.width = columns.outputs;
  return std::make_unique<Pool>(input, output, rows, columns, maximum);
}

}  // namespace mkldnn_bn::pool
