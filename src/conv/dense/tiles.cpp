#include "tiles.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Offset kStart = 0;

// Where the line of a slot starts in a ring that has `inner` lines side by side.
Index line_start(const Axis& axis, Index slot, Index inner) {
  return inner == 1 ? slot * axis.algorithm().tile
                    : slot / inner * axis.algorithm().tile * inner + slot % inner;
}

// The floats of a source's strip of whole vectors.
Index vector_strip(const Pass& pass, Index patches) {
  return padded(patches * pass.slots[0] * pass.slots[1] * pass.slots[2] * pass.lanes);
}

}  // namespace

SourceTiles::SourceTiles(const Pass& pass, const Kernels& kernels, Sizes sizes, Scratch& store,
                         Scratch& scratch)
    : lanes(sizes.lanes),
      strip(vector_strip(pass, sizes.patches) / pass.lanes * lanes),
      pass_(pass),
      kernels_(kernels),
      point_(padded(sizes.strips * vector_strip(pass, sizes.patches))),
      pitch_(pass.largest.source[2].length() * lanes),
      points_(store.take(pass.links.points * point_)),
      // The sums of magnitudes read a few vectors too many.
      ring_(scratch.take(
          pass.transforms() ? pass.largest.source[1].length() * pitch_ + lanes * lanes : 0)),
      band_(scratch.take(pass.transforms() ? points(pass.axes[1].algorithm()) * pitch_ : 0)),
      in_band_(scratch.take<Offset>(pass.slots[2])),
      in_points_(scratch.take<Offset>(pass.slots[2])) {}

void SourceTiles::prepare() const {
  for (Index slot = 0; pass_.transforms() && slot < pass_.slots[2]; ++slot) {
    in_band_[slot] = line_start(pass_.axes[2], slot, pass_.largest.source[2].inner) * pass_.lanes;
    in_points_[slot] = slot * pass_.lanes;
  }
}

Ring SourceTiles::ring(Index index, Index plane, Index which) const {
  return {pass_.transforms() ? ring_ : points_ + which * strip + start(index, plane), pitch_};
}

void SourceTiles::transform(const Patch& patch, Index index, Index plane, Index which) const {
  const Axis &rows = pass_.axes[1], &columns = pass_.axes[2];
  const Index inner = patch.source[1].inner;
  float* to = points_ + which * strip + start(index, plane);
  for (Index slot = 0; slot < rows.slots(patch.spans[1].tiles); ++slot) {
    float* band = ring_ + line_start(rows, slot, inner) * pitch_;
    if (!rows.is_direct()) {
      kernels_.transforms[rows.method.algorithm].source_to_points(
          {band, &kStart, lanes, inner * pitch_}, {band_, &kStart, lanes, pitch_}, 1,
          patch.source[2].length());
      band = band_;
    }
    kernels_.transforms[columns.method.algorithm].source_to_points(
        {band, in_band_, pitch_, patch.source[2].inner * lanes},
        {to + slot * pass_.slots[2] * pass_.lanes, in_points_, points(columns.algorithm()) * point_,
         point_},
        columns.slots(patch.spans[2].tiles), points(rows.algorithm()));
  }
}

void SourceTiles::fill_offsets(Offset* to, const Patch& patch, Index index) const {
  const Axes& axes = pass_.axes;
  const auto step = static_cast<Offset>(axes[2].views * lanes);
  for (Index plane = 0; plane < patch.tiles[0]; ++plane) {
    for (Index row = 0; row < patch.tiles[1]; ++row, to += patch.tiles[2]) {
      const Offset first =
          start(index, plane * axes[0].views) + row * axes[1].views * pass_.slots[2] * lanes;
#pragma omp simd
      for (Offset column = 0; column < patch.tiles[2]; ++column) to[column] = first + column * step;
    }
  }
}

TargetTiles::TargetTiles(const Pass& pass, const Kernels& kernels, Index strips, Index patches,
                         Scratch& store, Scratch& scratch)
    : has_own_ring(pass.transforms() || pass.axes[1].phases * pass.axes[2].phases > 1),
      pass_(pass),
      kernels_(kernels),
      strip_(padded(patches * pass.largest.tile_count() * pass.lanes)),
      phase_(padded(strips * strip_)),
      point_(padded(pass.phases * phase_)),
      pitch_(pass.largest.target[2].length() * pass.lanes),
      points_(store.take(pass.links.points * point_)),
      ring_(scratch.take(pass.largest.target[1].length() * pitch_)),
      band_(scratch.take(points(pass.axes[1].algorithm()) * pitch_)),
      in_band_(scratch.take<Offset>(pass.largest.tiles[2] * pass.axes[2].phases)),
      in_points_(scratch.take<Offset>(pass.largest.tiles[2] * pass.axes[2].phases)) {}

void TargetTiles::prepare() const {
  const Axis& columns = pass_.axes[2];
  for (Index slot = 0; has_own_ring && slot < pass_.largest.tiles[2] * columns.phases; ++slot) {
    in_band_[slot] = line_start(columns, slot, pass_.largest.target[2].inner) * pass_.lanes;
    in_points_[slot] = slot % columns.phases * phase_ + slot / columns.phases * pass_.lanes;
  }
}

float* TargetTiles::start(const Place& place) const {
  const Axes& axes = pass_.axes;
  const Index phase = place.plane % axes[0].phases * axes[1].phases * axes[2].phases;
  const Index tile = place.plane / axes[0].phases * place.patch.tiles[1] * place.patch.tiles[2];
  return at(0, phase, place.strip).data + (place.first + tile) * pass_.lanes;
}

Ring TargetTiles::ring(const Place& place) const {
  return has_own_ring ? Ring{ring_, pitch_}
                      : Ring{start(place), place.patch.tiles[2] * pass_.lanes};
}

void TargetTiles::transform(const Place& place, bool to_points) const {
  if (!has_own_ring) return;
  const Axis &rows = pass_.axes[1], &columns = pass_.axes[2];
  const Transforms& down = kernels_.transforms[rows.method.algorithm];
  const Transforms& along = kernels_.transforms[columns.method.algorithm];
  const Patch& patch = place.patch;
  const Index lanes = pass_.lanes, inner = patch.target[1].inner, width = patch.target[2].length();
  const Index starts = patch.tiles[2] * columns.phases, items = points(rows.algorithm());
  float* tiles = start(place);
  for (Index row = 0, slot = 0; row < patch.tiles[1]; ++row, tiles += patch.tiles[2] * lanes) {
    for (Index phase = 0; phase < rows.phases; ++phase, ++slot) {
      const Lines ring{ring_ + line_start(rows, slot, inner) * pitch_, &kStart, lanes,
                       inner * pitch_};
      const Lines band{band_, &kStart, lanes, pitch_};
      const Lines lines{rows.is_direct() ? ring.data : band_, in_band_, pitch_,
                        patch.target[2].inner * lanes};
      const Lines at_points{tiles + phase * columns.phases * phase_, in_points_,
                            points(columns.algorithm()) * point_, point_};
      if (to_points) {
        if (!rows.is_direct()) down.target_to_points(ring, band, 1, width);
        along.target_to_points(lines, at_points, starts, items);
      } else {
        along.points_to_target(at_points, lines, starts, items);
        if (!rows.is_direct()) down.points_to_target(band, ring, 1, width);
      }
    }
  }
}

}  // namespace mkldnn_bn::dense
