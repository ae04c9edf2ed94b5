#include "sweep.h"

#include <cmath>

namespace mkldnn_bn::dense {
namespace {

Index tensor_bytes(const Pass& pass) {
  Index source = pass.shape.source_channels, target = pass.shape.target_channels;
  for (const Slide& slide : pass.shape.slides) {
    source *= slide.source;
    target *= slide.target;
  }
  return 4 * (pass.shape.batch * (source + target) + pass.weight.size());
}

}  // namespace

Sweep::Sweep(const Pass& pass, const Grouping& grouping, int threads, Results makes, Index parts)
    : pass(&pass),
      makes(makes),
      parts(parts),
      units(makes.gradient ? grouping.chunks : grouping.groups) {
  // More slices mean fewer weights for each thread to transform, but each slice reads the source
  // again. The square root balances the two.
  const double balance = std::sqrt(static_cast<double>(pass.shape.target_channels * threads) /
                                   static_cast<double>(pass.tiles));
  const Index slices = std::clamp<Index>(std::lround(balance), 1, threads);
  const Index strip_bytes =
      4 * pass.lanes * pass.links.points * pass.links.count() * pass.source_width() / parts;
  // All threads' slices together stay in proportion to the tensors.
  const Index room = std::min(kSliceBytes, std::max(tensor_bytes(pass), 2 * kSliceBytes) / threads);
  const Index lines = std::clamp(room / (strip_bytes * pass.strips_per_line), Index{1},
                                 ceil_div(pass.target_lines, slices));
  slice = std::min(lines * pass.strips_per_line, pass.target_strips);
  const Index panel = kPanelChannels / pass.lanes;
  if (slice < pass.target_strips && slice > panel) slice -= slice % panel;
}

Range Sweep::strips_in(Range lines) const {
  return {lines.begin * pass->strips_per_line,
          std::min(lines.end * pass->strips_per_line, pass->target_strips)};
}

Range Sweep::sources_of(Range strips, Index part) const {
  if (pass->shape.channel_groups == 1) {
    return Worker{static_cast<int>(part), static_cast<int>(parts)}.share(pass->source_strips);
  }
  const Range groups = groups_in(*pass, strips);
  return {groups.begin * pass->source_width() / pass->lanes,
          ceil_div(groups.end * pass->source_width(), pass->lanes)};
}

std::vector<Sweep> plan_sweeps(const Pass& pass, const Grouping& grouping, int threads,
                               Results makes) {
  const Index items = grouping.chunks * pass.target_lines;
  const bool even = 8 * round_up(items, threads) <= 9 * items;
  if (!makes.gradient || even || pass.shape.channel_groups > 1) {
    return {Sweep(pass, grouping, threads, makes)};
  }
  const Index part = std::max(pass.source_strips / ceil_div(Index{6} * threads, items), Index{1});
  const Index parts = ceil_div(pass.source_strips, part);
  std::vector<Sweep> sweeps{Sweep(pass, grouping, threads, {false, true}, parts)};
  if (makes.target) sweeps.emplace_back(pass, grouping, threads, Results{true, false});
  return sweeps;
}

Range groups_in(const Pass& pass, Range strips) {
  const Index end = std::min(strips.end * pass.lanes, pass.shape.target_channels);
  return {strips.begin * pass.lanes / pass.target_width(), ceil_div(end, pass.target_width())};
}

}  // namespace mkldnn_bn::dense
