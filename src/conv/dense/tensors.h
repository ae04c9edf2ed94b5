// Moves one plane of one strip of a patch between a call's tensors and a ring.
#pragma once

#include "fused/io.h"
#include "pass.h"
#include "scratch.h"

namespace mkldnn_bn::dense {

// A part of one plane of a ring that lies inside the tensor.
struct Rectangle {
  fused::Origin origin;
  fused::Rows rows;
  Index row;  // in the ring
  Index column;
};

// One plane of a patch's source or target. It is the same for every strip.
struct Plane {
  const Rectangle* begin;
  const Rectangle* end;
  bool is_input;     // and not the output or its gradient
  bool has_padding;  // places that lie outside the tensor
};

// The places from one plane, row and column of a ring to the next.
inline std::array<Index, 3> steps_of(const std::array<Line, 3>& lines) {
  return {lines[1].length() * lines[2].length(), lines[2].length(), 1};
}
inline Index places_in(const std::array<Line, 3>& lines) {
  return lines[0].length() * steps_of(lines)[0];
}

// Writes the zeros of a plane's padding, and maybe others.
void clear_padding(const Plane& plane, Ring ring, Index rows, Index lanes);

// One output of a patch. Its places are those of rings that lie as in the largest patch.
struct Window {
  std::array<Index, 3> at;  // along each axis, among the outputs of its phase
  Index output;             // its place in the target's ring
  Index source;             // where its taps count from
};

template <class Visit>
void for_each_window(const Pass& pass, const Patch& patch, Index phase, Visit visit) {
  const Axes& axes = pass.axes;
  const auto first = phase_along_axes(axes, phase);
  const auto sources = steps_of(pass.largest.source), targets = steps_of(pass.largest.target);
  std::array<Index, 3> count{};
  for (std::size_t i = 0; i < 3; ++i) count[i] = patch.target[i].length() / axes[i].phases;
  for (Index plane = 0; plane < count[0]; ++plane) {
    for (Index row = 0; row < count[1]; ++row) {
      const Index output = (plane * axes[0].phases + first[0]) * targets[0] +
                           (row * axes[1].phases + first[1]) * targets[1] + first[2];
      const Index source = plane * axes[0].views * sources[0] + row * axes[1].views * sources[1];
      for (Index x = 0; x < count[2]; ++x) {
        visit(Window{{plane, row, x}, output + x * axes[2].phases, source + x * axes[2].views});
      }
    }
  }
}

// A pass in either direction can make the weight's gradient. Its source and its target are then
// the input and the output's gradient, in one order or the other.
class Tensors {
 public:
  Tensors(const Pass& pass, const fused::Io& io, Scratch& scratch);

  // Each is valid until the next call of either.
  [[nodiscard]] Plane source(const Patch& patch, Index plane) const {
    return plane_of(patch.image, patch.source, plane, !pass_.backward);
  }
  [[nodiscard]] Plane target(const Patch& patch, Index plane) const {
    return plane_of(patch.image, patch.target, plane, pass_.backward);
  }

  // It leaves the ring's padding as it is.
  void read(const Plane& plane, Index strip, Ring to) const;
  // All the planes of some strips, with their padding. Each strip lies as in the largest patch.
  void read_source(const Patch& patch, Range strips, Matrix to) const;
  void read_target(const Patch& patch, Range strips, Matrix to) const;
  void write(Ring from, const Plane& plane, Index strip, Index group) const;
  // Gives the Io the first rows and columns of a plane of the activated input, to store.
  void keep(Ring from, const Plane& plane, Index strip, Index rows, Index columns) const;
  void look_ahead(Lookahead& ahead, const Patch& patch, Range sources, Range targets) const;

 private:
  [[nodiscard]] Plane plane_of(Index image, const std::array<Line, 3>& lines, Index plane,
                               bool is_input) const;
  void read_whole(const Plane& plane, Range strips, Matrix to, std::array<Index, 3> steps) const;
  [[nodiscard]] Ring part(Ring ring, const Rectangle& rectangle) const {
    return {ring.data + rectangle.row * ring.pitch + rectangle.column * pass_.lanes, ring.pitch};
  }

  const Pass& pass_;
  const fused::Io& io_;
  float* spare_;
  Rectangle* rectangles_;
};

// Calls `visit` with each rectangle of one plane, in the first strip.
template <class Visit>
void for_each_rectangle(const std::array<Line, 3>& lines, Index image, Index plane, Visit visit) {
  const Index depth = lines[0].position(plane);
  if (depth == kAbsent) return;
  lines[1].for_each_run([&](Index ring_row, Index row, Index height) {
    lines[2].for_each_run([&](Index ring_column, Index column, Index width) {
      visit(Rectangle{{image, 0, depth * lines[1].limit + row, column},
                      {0, height, width},
                      ring_row,
                      ring_column});
    });
  });
}

}  // namespace mkldnn_bn::dense
