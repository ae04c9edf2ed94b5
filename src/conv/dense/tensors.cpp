#include "tensors.h"

namespace mkldnn_bn::dense {
namespace {

Index plane_size(const std::array<Line, 3>& lines) { return lines[1].length() * lines[2].length(); }

Index most_rectangles(const std::array<Line, 3>& lines) {
  return lines[1].runs() * lines[2].runs();
}

fused::Origin in_strip(fused::Origin origin, Index strip) {
  origin.strip = strip;
  return origin;
}

}  // namespace

void clear_padding(const Plane& plane, Ring ring, Index rows, Index lanes) {
  if (!plane.has_padding) return;
  float* first = ring.data;
  if (plane.end - plane.begin == 1) {
    const Rectangle& inside = *plane.begin;
    for (Index row = inside.row; row < inside.row + inside.rows.end; ++row) {
      float* values = ring.data + row * ring.pitch + inside.column * lanes;
      std::fill(first, values, 0.F);
      first = values + inside.rows.width * lanes;
    }
  }
  std::fill(first, ring.data + rows * ring.pitch, 0.F);
}

Tensors::Tensors(const Pass& pass, const fused::Io& io, Scratch& scratch)
    : pass_(pass),
      io_(io),
      spare_(scratch.take(
          2 * std::max(plane_size(pass.largest.source), plane_size(pass.largest.target)) *
          pass.lanes)),
      rectangles_(scratch.take<Rectangle>(
          std::max(most_rectangles(pass.largest.source), most_rectangles(pass.largest.target)))) {}

Plane Tensors::plane_of(Index image, const std::array<Line, 3>& lines, Index plane,
                        bool is_input) const {
  Rectangle* end = rectangles_;
  Index inside = 0;
  for_each_rectangle(lines, image, plane, [&](const Rectangle& rectangle) {
    *end++ = rectangle;
    inside += rectangle.rows.end * rectangle.rows.width;
  });
  return {rectangles_, end, is_input, inside < plane_size(lines)};
}

void Tensors::read(const Plane& plane, Index strip, Ring to) const {
  for (const Rectangle* r = plane.begin; r != plane.end; ++r) {
    const fused::Origin origin = in_strip(r->origin, strip);
    plane.is_input&& io_.is_backward()
        ? io_.read_activated(origin, r->rows, part(to, *r))
        : io_.read(origin, r->rows, part(to, *r), {spare_, r->rows.width * pass_.lanes});
  }
}

void Tensors::read_whole(const Plane& plane, Range strips, Matrix to,
                         std::array<Index, 3> steps) const {
  for (Index strip = strips.begin; strip < strips.end; ++strip, to.data += to.strip) {
    if (plane.has_padding) std::fill_n(to.data, steps[0] * pass_.lanes, 0.F);
    read(plane, strip, {to.data, steps[1] * pass_.lanes});
  }
}

void Tensors::read_source(const Patch& patch, Range strips, Matrix to) const {
  const auto steps = steps_of(pass_.largest.source);
  for (Index plane = 0; plane < patch.source[0].length();
       ++plane, to.data += steps[0] * pass_.lanes) {
    read_whole(source(patch, plane), strips, to, steps);
  }
}

void Tensors::read_target(const Patch& patch, Range strips, Matrix to) const {
  const auto steps = steps_of(pass_.largest.target);
  for (Index plane = 0; plane < patch.target[0].length();
       ++plane, to.data += steps[0] * pass_.lanes) {
    read_whole(target(patch, plane), strips, to, steps);
  }
}

void Tensors::write(Ring from, const Plane& plane, Index strip, Index group) const {
  for (const Rectangle* r = plane.begin; r != plane.end; ++r) {
    io_.write(part(from, *r), in_strip(r->origin, strip), r->rows, group,
              {spare_, r->rows.width * pass_.lanes});
  }
}

void Tensors::keep(Ring from, const Plane& plane, Index strip, Index rows, Index columns) const {
  for (const Rectangle* r = plane.begin; r != plane.end; ++r) {
    const fused::Rows kept{0, std::min(r->rows.end, rows - r->row),
                           std::min(r->rows.width, columns - r->column)};
    if (kept.end > 0 && kept.width > 0) {
      io_.keep_activated(part(from, *r), in_strip(r->origin, strip), kept);
    }
  }
}

void Tensors::look_ahead(Lookahead& ahead, const Patch& patch, Range sources, Range targets) const {
  const auto fetch = [&](const std::array<Line, 3>& lines, Range strips, bool is_input) {
    for (Index plane = 0; strips.size() > 0 && plane < lines[0].length(); ++plane) {
      for_each_rectangle(lines, patch.image, plane, [&](const Rectangle& r) {
        const fused::Origin origin = in_strip(r.origin, strips.begin);
        is_input ? io_.will_use_input(ahead, origin, r.rows, strips.size())
                 : io_.will_use_output(ahead, origin, r.rows, strips.size());
      });
    }
  };
  fetch(patch.source, sources, !pass_.backward);
  fetch(patch.target, targets, pass_.backward);
}

}  // namespace mkldnn_bn::dense
