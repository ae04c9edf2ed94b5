#include "sweep.h"

#include <cmath>

namespace mkldnn_bn::dense {

Range Shares::of(Worker worker, Index items) const {
  if (edges.size() != static_cast<std::size_t>(worker.team) + 1) return worker.share(items);
  const auto edge = [&](int i) { return std::lround(edges[i] * static_cast<double>(items)); };
  return {edge(worker.index), edge(worker.index + 1)};
}

Range Sweep::items_of(Worker worker, Index units) const {
  const Index lines = pass->target_lines, per_line = units * parts;
  const Index grain = whole_slices ? ceil_div(slice, pass->strips_per_line) : 1;
  const Index grains = ceil_div(lines, grain) * per_line;
  const Range own = shares_products ? worker.share(grains) : shares.of(worker, grains);
  const auto item = [&](Index at) {
    if (at == grains) return lines * per_line;
    const Index first = at / per_line * grain;  // the last slice may be narrower
    return first * per_line + at % per_line * std::min(grain, lines - first);
  };
  return {item(own.begin), item(own.end)};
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

Range groups_in(const Pass& pass, Range strips) {
  const Index end = std::min(strips.end * pass.lanes, pass.shape.target_channels);
  return {strips.begin * pass.lanes / pass.target_width(), ceil_div(end, pass.target_width())};
}

}  // namespace mkldnn_bn::dense
