#include "pass.h"

#include <cmath>

#include "base/dispatch.h"
#include "fused/io.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Index kItems = 768;  // six for each of 128 threads
// Of one thread's transformed weights: a panel of a layer with 512 channels.
constexpr Index kSliceBytes = Index{5} << 20;
// Of the chunks' parts of the weight's gradient.
constexpr Index kChunksBytes = Index{16} << 20;

}  // namespace

Pass::Pass(const fused::Image& image, Volume source, Volume target, const Filter& filter,
           bool backward, bool per_sample)
    : source(source),
      target(target),
      filter(filter),
      backward(backward),
      tiling(filter.size == 3 ? kWinograd : kPointwise),
      lanes(simd::lanes()),
      source_strips(ceil_div(source.channels, lanes)),
      target_strips(ceil_div(target.channels, lanes)),
      strips_per_line(fused::strips_per_line(image, lanes)),
      target_lines(ceil_div(target_strips, strips_per_line)),
      weights(source.channels * target.channels * filter.depth * filter.size * filter.size),
      grain_(filter.size == 1 && image.planar ? lanes : 1) {
  const bool winograd = filter.size == 3;
  const Grid plane{ceil_div(target.height, tiling.side), ceil_div(target.width, tiling.side)};
  tiles = image.batch * target.planes * plane.rows * plane.columns;

  // A block is long enough to pay for streaming the weights past it. A patch is small enough for
  // the first-level cache, and smaller where there would be too few for many threads.
  // In NCHW, a long patch also reads each channel in long runs.
  const Index block = winograd ? 32 : image.planar ? 192 : 96;
  const Index size =
      std::clamp<Index>(tiles * target_strips / kItems, winograd ? 2 : 16, winograd ? 16 : block);
  const Index widest = winograd && !image.planar ? std::min<Index>(size, 8) : size;
  grains_ = {plane.rows, ceil_div(plane.columns, grain_)};
  cuts_.columns = ceil_div(grains_.columns, std::max(widest / grain_, Index{1}));
  largest.columns = std::min(ceil_div(grains_.columns, cuts_.columns) * grain_, plane.columns);
  cuts_.rows = ceil_div(plane.rows, std::max(size / largest.columns, Index{1}));
  largest.rows = ceil_div(plane.rows, cuts_.rows);
  patches = image.batch * target.planes * cuts_.rows * cuts_.columns;
  patches_per_block = std::clamp(block / (largest.rows * largest.columns), Index{1}, patches);

  // A chunk should have enough tiles to pay for storing a gradient. It gets fewer where the strips
  // alone would give many threads too little to share.
  const Index wanted = std::min(patches, ceil_div(kItems, target_lines));
  const Index scale = winograd ? 1 : 4;
  const Index needed =
      std::min(ceil_div(kItems, target_strips * source_strips), tiles / (8 * scale));
  chunks = std::clamp(std::max(tiles / (256 * scale), needed), Index{1},
                      std::min(wanted, 1 + kChunksBytes / (4 * weights)));
  // Groups of one or two patches would be too unlike.
  groups = patches < 3 * wanted ? patches : wanted / chunks * chunks;
  if (per_sample) groups = fused::groups_per_sample(groups, image.batch, patches / image.batch);
}

Patch Pass::patch(Index index) const {
  const Index column = index % cuts_.columns, row = index / cuts_.columns % cuts_.rows;
  const Index plane = index / (cuts_.columns * cuts_.rows);
  const auto edge = [&](Index cut, Index cuts, Index grains, Index grain, Index length) {
    return std::min(grains * cut / cuts * grain * tiling.side, length);
  };
  const Index top = edge(row, cuts_.rows, grains_.rows, 1, target.height);
  const Index height = edge(row + 1, cuts_.rows, grains_.rows, 1, target.height) - top;
  const Index left = edge(column, cuts_.columns, grains_.columns, grain_, target.width);
  const Index width = edge(column + 1, cuts_.columns, grains_.columns, grain_, target.width) - left;
  return {plane / target.planes,
          plane % target.planes,
          top,
          left,
          height,
          width,
          {ceil_div(height, tiling.side), ceil_div(width, tiling.side)},
          ((index + 1) * groups - 1) / patches};
}

Sweep::Sweep(const Pass& pass, int threads, bool multiplies, bool correlates, Index parts)
    : multiplies(multiplies),
      correlates(correlates),
      parts(parts),
      units(correlates ? pass.chunks : pass.groups),
      strips(pass.target_strips),
      strips_per_line(pass.strips_per_line),
      source_strips(pass.source_strips) {
  // More slices mean fewer weights for each thread to transform, but each slice reads the source
  // again. The square root balances the two.
  const double balance = std::sqrt(static_cast<double>(pass.target.channels * threads) /
                                   static_cast<double>(pass.tiles));
  const Index slices = std::clamp<Index>(std::lround(balance), 1, threads);
  const Index strip_bytes =
      4 * pass.lanes * pass.tiling.points * pass.filter.depth * pass.source.channels / parts;
  const Index room = std::min(kSliceBytes, fused::kMaxScratchBytes / 4 / threads);
  const Index lines = std::clamp(room / (strip_bytes * strips_per_line), Index{1},
                                 ceil_div(pass.target_lines, slices));
  slice = std::min(lines * strips_per_line, strips);
  const Index panel = kPanelChannels / pass.lanes;
  if (slice < strips && slice > panel) slice -= slice % panel;
}

std::vector<Sweep> plan_sweeps(const Pass& pass, int threads, bool multiplies, bool correlates) {
  const Index items = pass.chunks * pass.target_lines;
  const bool even = 8 * round_up(items, threads) <= 9 * items;
  if (!correlates || even) return {Sweep(pass, threads, multiplies, correlates)};
  const Index part = std::max(pass.source_strips / ceil_div(Index{6} * threads, items), Index{1});
  const Index parts = ceil_div(pass.source_strips, part);
  std::vector<Sweep> sweeps{Sweep(pass, threads, false, true, parts)};
  if (multiplies) sweeps.emplace_back(pass, threads, true, false);
  return sweeps;
}

}  // namespace mkldnn_bn::dense
