#include "sweep.h"

namespace mkldnn_bn::dense {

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
