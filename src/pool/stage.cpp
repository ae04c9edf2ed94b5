#include "stage.h"

#include <stdexcept>
#include <utility>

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

enum Buffer : std::uint8_t { kActivated, kOutput, kNotes, kGradient, kSpare, kBuffers };
using Rings = fused::Rings<kBuffers>;

float* row_of(Ring ring, Index row) { return ring.data + (row & ring.mask) * ring.pitch; }

// The inputs that some windows cover, and the other way round.
Range inputs_of(const Axis& axis, Range windows) {
  if (windows.begin >= windows.end) return {};
  return {extent(axis, windows.begin).first, extent(axis, windows.end - 1).end};
}

Range windows_of(const Axis& axis, Range inputs) {
  const auto first_from = [&](Index place) {
    return std::min(ceil_div(std::max(place + axis.padding, Index{0}), axis.stride), axis.outputs);
  };
  return {first_from(inputs.begin - axis.size + 1), first_from(inputs.end)};
}

// The planes of a volume lie one below the other. Calls `visit(plane, its rows)` for some rows of
// that, at most `most` at a time.
template <class Visit>
void for_each_slice(Range rows, Index height, Index most, Visit visit) {
  for (Index row = rows.begin; row < rows.end;) {
    const Index first = row % height, count = std::min({most, height - first, rows.end - row});
    visit(row / height, Range{first, first + count});
    row += count;
  }
}

class Pool final : public fused::Stage {
 public:
  Pool(const Image& input, const Image& output, const std::array<Axis, 3>& axes, bool maximum)
      : Stage(input, output, 0),
        planes_(axes[0]),
        rows_(axes[1]),
        columns_(axes[2]),
        maximum_(maximum),
        slice_(fused::rows_per_slice(input.width, rows_.inputs)),
        copies_(std::all_of(axes.begin(), axes.end(),
                            [](const Axis& axis) { return axis.size * axis.stride == 1; })),
        overlap_(rows_.outputs > 1 ? std::max(rows_.size - rows_.stride, Index{0}) : 0) {}

  void forward(const fused::Forward& call) const override;
  void backward(const fused::Backward& call) const override;
  [[nodiscard]] Split split(int threads, bool backward, bool per_sample) const override {
    return bands(backward, per_sample).split(threads);
  }

 private:
  // One thread's way down a tile.
  struct Walk {
    const fused::Io& io;
    Kernels kernels;
    Rings rings;
    Lookahead ahead{};
    Tile tile{};
    // The ring kActivated holds the last rows before `unread` of one plane of the input.
    Index plane = -1;
    Index unread = 0;

    [[nodiscard]] Origin origin(Index which, Index height) const {
      return {tile.image, tile.strip, which * height};
    }
  };

  [[nodiscard]] fused::Bands bands(bool backward, bool per_sample) const {
    return {input, backward ? input : output, overlap_ + 1, simd::lanes(), per_sample};
  }

  // Starts on a tile, and fetches the rows of the other side that the next one needs.
  void start(Walk& walk, const Tile& tile, const Next& next, bool backward) const;
  // Pools some rows of one plane of windows into the ring kOutput.
  void reduce(Walk& walk, Index plane, Range windows, bool finds_winners) const;
  // Adds the shares of one plane of windows, from the ring kOutput, to some rows of kGradient.
  void spread(Walk& walk, Extent planes, Index plane, Range inputs) const;
  [[nodiscard]] Crossing crossing(Walk& walk, Extent planes, Index plane, Index window, Index row,
                                  Buffer inputs) const;

  Axis planes_;
  Axis rows_;
  Axis columns_;
  bool maximum_;
  Index slice_;    // of the input
  bool copies_;    // each window is one position
  Index overlap_;  // the rows that two windows share
};

void Pool::start(Walk& walk, const Tile& tile, const Next& next, bool backward) const {
  walk.tile = tile;
  walk.plane = -1;
  if (next.sharers == 0) return;
  const Index from = backward ? rows_.inputs : rows_.outputs;
  const Index to = backward ? rows_.outputs : rows_.inputs;
  const auto other_side = [&](Index row) {
    const auto of = backward ? windows_of : inputs_of;
    const Range planes = of(planes_, {row / from, row / from + 1});
    const Range rows = of(rows_, {row % from, row % from + 1});
    return Range{planes.begin * to + rows.begin, (planes.end - 1) * to + rows.end};
  };
  const Range rows = next.tile.rows;
  const Index crossings =
      tile.rows.size() * planes_.size * rows_.size / (backward ? planes_.stride * rows_.stride : 1);
  look_ahead(walk.ahead, walk.io, next,
             {other_side(rows.begin).begin, other_side(rows.end - 1).end},
             crossings * ceil_div(output.width, 8) * (backward && maximum_ ? 2 : 1));
}

Crossing Pool::crossing(Walk& walk, Extent planes, Index plane, Index window, Index row,
                        Buffer inputs) const {
  const Extent rows = extent(rows_, window);
  return {columns_,
          (planes.end - planes.first) * (rows.end - rows.first),
          planes.count * rows.count,
          (plane - planes.first) * (rows.end - rows.first) + row - rows.first,
          row_of(walk.rings.ring(inputs), row),
          row_of(walk.rings.ring(kOutput), window),
          row_of(walk.rings.ring(kNotes), window)};
}

void Pool::reduce(Walk& walk, Index which, Range windows, bool finds_winners) const {
  const Extent planes = extent(planes_, which);
  const Range needed = inputs_of(rows_, windows);
  for (Index plane = planes.first; plane < planes.end && windows.size() > 0; ++plane) {
    if (std::exchange(walk.plane, plane) != plane || needed.begin + overlap_ < walk.unread) {
      walk.unread = needed.begin;
    }
    for (Index window = windows.begin; window < windows.end; ++window) {
      const Extent rows = extent(rows_, window);
      for (Index row = rows.first; row < rows.end; ++row) {
        if (row >= walk.unread) {
          walk.unread = std::min(row + slice_, needed.end);
          const Rows fresh{row, walk.unread, input.width};
          const Ring activated = walk.rings.ring(kActivated);
          walk.io.read_activated(walk.origin(plane, rows_.inputs), fresh, activated);
          // Stock compares the values that it has stored, and the first of equal ones wins.
          if (maximum_ && input.dtype != DType::float32) walk.io.kernels.round(activated, fresh);
        }
        Crossing c = crossing(walk, planes, plane, window, row, kActivated);
        if (maximum_ && !finds_winners) c.notes = nullptr;
        walk.kernels.reduce(c, walk.ahead);
      }
    }
  }
}

void Pool::spread(Walk& walk, Extent planes, Index plane, Range inputs) const {
  for (Index row = inputs.begin; row < inputs.end; ++row) {
    const Range windows = windows_of(rows_, {row, row + 1});
    for (Index window = windows.begin; window < windows.end; ++window) {
      walk.kernels.spread(crossing(walk, planes, plane, window, row, kGradient), walk.ahead);
    }
  }
}

void Pool::forward(const fused::Forward& call) const {
  const fused::Bands cut = bands(false, call.per_sample());
  fused::ForwardIo io(*this, call, cut.chunks());
  const Index slice = fused::rows_per_slice(output.width, rows_.outputs);
  const fused::RingSize outputs{slice, output.width};
  const Rings rings({{{slice_ + overlap_, input.width}, outputs, outputs}}, io.kernels.width);
  io.run(rings.floats(), [&](Worker worker, float* scratch) {
    Walk walk{io, simd::select_kernels(Choice{maximum_}), rings};
    walk.rings.open(scratch);
    const Ring pooled = walk.rings.ring(kOutput);
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      start(walk, tile, next, false);
      for_each_slice(tile.rows, rows_.outputs, slice, [&](Index plane, Range windows) {
        const Origin origin = walk.origin(plane, rows_.outputs);
        const Rows rows{windows.begin, windows.end, output.width};
        copies_ ? io.read_activated(origin, rows, pooled) : reduce(walk, plane, windows, false);
        io.write(pooled, origin, rows, chunk, {});
      });
    });
  });
}

// Nothing was saved but the input, so the maxima are found again.
void Pool::backward(const fused::Backward& call) const {
  if (!call.writes()) return;
  const fused::Bands cut = bands(true, call.per_sample());
  fused::BackwardIo io(*this, call, cut.chunks());
  const fused::RingSize outputs{
      std::min(ceil_div(slice_ + rows_.size - 1, rows_.stride), rows_.outputs), output.width};
  const fused::RingSize inputs{slice_, input.width};
  const fused::RingSize either{std::max(outputs.rows, slice_), std::max(input.width, output.width)};
  const Rings rings({{{slice_ + overlap_, input.width}, outputs, outputs, inputs, either}},
                    io.kernels.width);
  io.run(rings.floats(), [&](Worker worker, float* scratch) {
    Walk walk{io, simd::select_kernels(Choice{maximum_}), rings};
    walk.rings.open(scratch);
    const Ring spare = walk.rings.ring(kSpare), gradient = walk.rings.ring(kGradient);
    cut.for_each_tile(worker, [&](const Tile& tile, Index chunk, const Next& next) {
      start(walk, tile, next, true);
      // The ring kOutput holds the last rows before `unread` of one plane of the output's gradient.
      Index held = -1, unread = 0;
      for_each_slice(tile.rows, rows_.inputs, slice_, [&](Index plane, Range rows) {
        for (Index row = rows.begin; !copies_ && row < rows.end; ++row) {
          std::fill_n(row_of(gradient, row), gradient.pitch, 0.F);
        }
        const Range planes = windows_of(planes_, {plane, plane + 1});
        for (Index which = planes.begin; which < planes.end; ++which) {
          Range fresh = windows_of(rows_, rows);
          if (std::exchange(held, which) == which && rows.begin > 0) {
            fresh.begin = std::max(fresh.begin, unread);
          }
          unread = fresh.end;
          if (maximum_ && !copies_) reduce(walk, which, fresh, true);
          io.read(walk.origin(which, rows_.outputs), {fresh.begin, fresh.end, output.width},
                  walk.rings.ring(kOutput), spare);
          if (!copies_) spread(walk, extent(planes_, which), plane, rows);
        }
        io.write(copies_ ? walk.rings.ring(kOutput) : gradient, walk.origin(plane, rows_.inputs),
                 {rows.begin, rows.end, input.width}, chunk, spare);
      });
    });
  });
}

}  // namespace

std::unique_ptr<fused::Stage> make_stage(const Image& input, bool planar_output,
                                         const std::array<Axis, 3>& given, bool maximum) {
  const auto fits = [](const Axis& axis) {
    return axis.inputs > 0 && axis.outputs > 0 && axis.stride > 0 && axis.padding >= 0 &&
           axis.padding < axis.size && extent(axis, axis.outputs - 1).first < axis.inputs;
  };
  std::array<Axis, 3> axes = given;
  auto& [planes, rows, columns] = axes;
  if (input.batch < 1 || input.channels < 1 || input.dtype == DType::float64 ||
      !std::all_of(axes.begin(), axes.end(), fits) || planes.inputs * rows.inputs != input.height ||
      columns.inputs != input.width) {
    throw std::invalid_argument("the pooling kernels cannot run these windows");
  }
  // Windows of one position see no border between two planes.
  if (planes.size * planes.stride * rows.size * rows.stride == 1) {
    rows.inputs = rows.outputs = input.height;
    planes.inputs = planes.outputs = 1;
  }
  Image output = input;
  output.planar = planar_output;
  output.height = planes.outputs * rows.outputs;
  output.width = columns.outputs;
  return std::make_unique<Pool>(input, output, axes, maximum);
}

}  // namespace mkldnn_bn::pool
