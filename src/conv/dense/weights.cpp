#include "weights.h"

#include <cmath>
#include <limits>

#include "base/dispatch.h"
#include "norm/channels.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Offset kStart = 0;

// The offsets of the lines of one link's filter, along its rows and along its columns.
struct Starts {
  Starts(const Links& links, Index lanes, Index point)
      : rows(kAlgorithms[links.row_algorithm]),
        columns(kAlgorithms[links.column_algorithm]),
        tap(kMaxFilters * lanes) {
    for (Index i = 0; i < kMaxPoints; ++i) {
      of_columns[i] = static_cast<Offset>(i * tap);
      of_rows[i] = static_cast<Offset>(i * columns.taps * tap);
      of_points[i] = static_cast<Offset>(i < points(rows) ? i * points(columns) * point : 0);
    }
  }

  Algorithm rows;
  Algorithm columns;
  Index tap;  // floats from one to the next
  Offset of_columns[kMaxPoints]{};
  Offset of_rows[kMaxPoints]{};
  Offset of_points[kMaxPoints]{};
};

}  // namespace

Weights::Weights(const Pass& pass, const Kernels& kernels, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      lanes_are_outer_(!pass.shape.slides[0].scatters),
      lanes_are_adjacent_(!lanes_are_outer_ && pass.weight.inner_step() == 1),
      rows_(simd::select_kernels(
          fused::Choice{DType::float32, !lanes_are_adjacent_, Activation::none})),
      taps_(scratch.take(pass.segment * pass.weight.taps * pass.lanes)),
      earlier_(scratch.take(pass.segment * pass.weight.taps * pass.lanes)),
      filter_(scratch.take(pass.links.points * kMaxFilters * pass.lanes)),
      half_(scratch.take(pass.links.points * kMaxFilters * pass.lanes)) {}

Lines Weights::lines_of_tap(Index tap, Index first, Index channels) const {
  const bool by_tap = lanes_are_outer_ && pass_.weight.channels_last;
  const Index channel = (by_tap ? 1 : pass_.weight.taps) * pass_.lanes;
  return {taps_ + tap * (by_tap ? channels : 1) * pass_.lanes + first * channel, &kStart, channel,
          0};
}

void Weights::move(const void* weight, Index strip, Range channels, float* taps,
                   bool stores) const {
  constexpr Index size = sizeof(float);
  const WeightLayout& w = pass_.weight;
  const Index first = strip * pass_.lanes, count = channels.size();
  const Index lanes = std::min(pass_.lanes, pass_.shape.target_channels - first);
  const Index outer = w.inner * w.taps * size;
  fused::Strip place{static_cast<char*>(const_cast<void*>(weight)), lanes, outer, outer, false};
  fused::Rows rows{0, 1, count * w.taps};
  if (lanes_are_outer_) {
    place.data += first * outer + channels.begin * w.inner_step() * size;
    if (w.channels_last) {
      place.pitch = w.inner * size;
      rows = {0, w.taps, count};
    }
  } else {
    if (first % w.inner + lanes > w.inner)
      return move_each_value(weight, strip, channels, taps, stores);
    place.data += (first / w.inner * pass_.source_width() + channels.begin) * outer +
                  first % w.inner * w.inner_step() * size;
    place.step = (lanes_are_adjacent_ ? w.tap_step() : w.taps) * size;
    rows = {0, count, w.taps};
  }
  const Ring ring{taps, rows.width * pass_.lanes};
  stores ? rows_.store(ring, rows, place) : rows_.load(place, rows, ring);
}

// For lanes of several groups, which are not evenly spaced.
void Weights::move_each_value(const void* weight, Index strip, Range channels, float* taps,
                              bool stores) const {
  const WeightLayout& w = pass_.weight;
  for (Index lane = 0; lane < pass_.lanes; ++lane) {
    const Index own = strip * pass_.lanes + lane;
    const bool exists = own < pass_.shape.target_channels;
    float* value = taps + lane;
    for (Index c = channels.begin; c < channels.end; ++c) {
      Index index = (own / w.inner * pass_.source_width() + c) * w.inner * w.taps +
                    own % w.inner * w.inner_step();
      for (Index tap = 0; tap < w.taps; ++tap, value += pass_.lanes, index += w.tap_step()) {
        if (!stores) *value = exists ? read_as<float>(weight, index) : 0;
        if (stores && exists) write_as(const_cast<void*>(weight), index, *value);
      }
    }
  }
}

void Weights::to_points(const void* weight, Index strip, Range channels, const Links& links,
                        Points result) const {
  float* to = result.data;
  const Index point = result.point;
  const Index lanes = pass_.lanes, count = channels.size();
  const Transform copy = kernels_.transforms[kDirect].filter_to_points;
  const Starts at(links, lanes, point);
  const Index row = at.columns.taps * at.tap;
  move(weight, strip, channels, taps_, false);
  for (const Link& link : links.all) {
    if (links.points == 1)
      copy(lines_of_tap(link.taps[0], 0, count), {to, &kStart, lanes, 0}, 1, count);
    for (Index first = 0; links.points > 1 && first < count; first += kMaxFilters) {
      const Index some = std::min(kMaxFilters, count - first);
      float* place = filter_;
      for (const Index tap : link.taps) {
        if (tap == kAbsent) std::fill_n(place, at.tap, 0.F);
        if (tap != kAbsent)
          copy(lines_of_tap(tap, first, count), {place, &kStart, lanes, 0}, 1, some);
        place += at.tap;
      }
      kernels_.transforms[links.row_algorithm].filter_to_points(
          {filter_, at.of_columns, lanes, row}, {half_, at.of_columns, lanes, row}, at.columns.taps,
          some);
      kernels_.transforms[links.column_algorithm].filter_to_points(
          {half_, at.of_rows, lanes, at.tap}, {to + first * lanes, at.of_points, lanes, point},
          points(at.rows), some);
    }
    to += result.link;
  }
}

Scales Weights::from_points(Points gradient, Index channels) const {
  float* from = gradient.data;
  const Index point = gradient.point;
  const Links& links = pass_.links;
  const Index lanes = pass_.lanes;
  const Transform copy = kernels_.transforms[kDirect].filter_to_points;
  const Starts at(links, lanes, point);
  const Index row = at.columns.taps * at.tap;
  Offset points_at[kMaxPoints * kMaxPoints], taps_at[kMaxPoints * kMaxPoints];
  float gains[kMaxPoints * kMaxPoints];
  // A tap that sees only padding is in no link.
  if (pass_.direct_links.count() < pass_.weight.taps)
    std::fill_n(taps_, channels * pass_.weight.taps * lanes, 0.F);
  // Threads may share out the source's strips, and the filters that are judged together must not
  // depend on that.
  const Index together = std::min(kMaxFilters, lanes);
  Scales all{0, 0};
  for (const Link& link : links.all) {
    Index reached = 0;  // the other points hold anything, and lead only to absent taps
    for (const Index each : link.points) {
      points_at[reached] = static_cast<Offset>(each * point);
      gains[reached++] = links.gains[each];
    }
    if (links.points == 1)
      copy({from, &kStart, lanes, 0}, lines_of_tap(link.taps[0], 0, channels), 1, channels);
    for (Index first = 0; links.points > 1 && first < channels; first += together) {
      const Index some = std::min(together, channels - first);
      kernels_.transforms[links.column_algorithm].points_to_filter(
          {from + first * lanes, at.of_points, lanes, point}, {half_, at.of_rows, lanes, at.tap},
          points(at.rows), some);
      kernels_.transforms[links.row_algorithm].points_to_filter(
          {half_, at.of_columns, lanes, row}, {filter_, at.of_columns, lanes, row}, at.columns.taps,
          some);
      Index place = 0, present = 0;
      for (const Index tap : link.taps) {
        if (tap != kAbsent) {
          copy({filter_ + place, &kStart, lanes, 0}, lines_of_tap(tap, first, channels), 1, some);
          taps_at[present++] = static_cast<Offset>(place);
        }
        place += at.tap;
      }
      const Scales found = kernels_.find_doubts(
          {from + first * lanes, {points_at, reached}, gains, filter_, {taps_at, present}, some});
      all = {std::max(all.largest, found.largest), all.in_doubt + found.in_doubt};
    }
    from += gradient.link;
  }
  return all;
}

float Weights::store(Index strip, Range channels, void* gradient, bool add) const {
  const Index lanes = pass_.lanes, vectors = channels.size() * pass_.weight.taps;
  if (add) {
    move(gradient, strip, channels, earlier_, false);
    kernels_.accumulate({earlier_, &kStart, lanes, 0}, {taps_, &kStart, lanes, 0}, 1, vectors);
  }
  move(gradient, strip, channels, taps_, true);
  if (pass_.weight.taps == 1) return 0;
  const Spread found = kernels_.spread(taps_, vectors * lanes);
  return std::isnan(found.sum) ? std::numeric_limits<float>::infinity() : found.largest;
}

}  // namespace mkldnn_bn::dense
