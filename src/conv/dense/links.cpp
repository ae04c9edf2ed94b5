#include "links.h"

#include <cmath>

namespace mkldnn_bn::dense {
namespace {

using Terms = std::array<const Term*, 3>;

std::vector<Terms> terms_of(const Axes& axes, Index phase) {
  const auto along = phase_along_axes(axes, phase);
  std::vector<Terms> found;
  for (const Term& plane : axes[0].terms) {
    if (plane.phase != along[0]) continue;
    for (const Term& row : axes[1].terms) {
      if (row.phase != along[1]) continue;
      for (const Term& column : axes[2].terms) {
        if (column.phase == along[2]) found.push_back({&plane, &row, &column});
      }
    }
  }
  return found;
}

Link link_of(const Axes& axes, Index phase, const Terms& terms, std::array<Index, 3> pitches) {
  Link link{phase, {}, 0, {}, {}};
  const Index rows = points(axes[1].algorithm()), columns = points(axes[2].algorithm());
  for (Index point = 0; point < rows * columns; ++point) {
    if (terms[1]->reaches(point / columns, rows) && terms[2]->reaches(point % columns, columns)) {
      link.points.push_back(point);
    }
  }
  for (std::size_t i = 0; i < axes.size(); ++i) {
    link.slots[i] = axes[i].slot(*terms[i]);
    link.slot += link.slots[i] * pitches[i];
  }
  for (const Index row : terms[1]->taps) {
    for (const Index column : terms[2]->taps) {
      const Index tap =
          (terms[0]->taps[0] * axes[1].slide.size + row) * axes[2].slide.size + column;
      link.taps.push_back(row == kAbsent || column == kAbsent ? kAbsent : tap);
    }
  }
  return link;
}

double gain(Algorithm algorithm, Index point) {
  const Index count = points(algorithm);
  if (point + 1 == count) return 1;
  return std::max(std::abs(tap_factor(count, point, 0)),
                  std::abs(tap_factor(count, point, algorithm.taps - 1)));
}

}  // namespace

Links::Links(const Axes& axes, std::array<Index, 3> pitches)
    : row_algorithm(axes[1].method.algorithm), column_algorithm(axes[2].method.algorithm) {
  const Index rows = dense::points(axes[1].algorithm());
  const Index columns = dense::points(axes[2].algorithm());
  points = rows * columns;
  for (Index point = 0; point < points; ++point) {
    gains.push_back(static_cast<float>(gain(axes[1].algorithm(), point / columns) *
                                       gain(axes[2].algorithm(), point % columns)));
  }
  const bool apart = skips_padding(axes);
  for (Index phase = 0; phase < axes[0].phases * axes[1].phases * axes[2].phases; ++phase) {
    const Index first = count();
    for (const Terms& terms : terms_of(axes, phase))
      all.push_back(link_of(axes, phase, terms, pitches));
    for (Index point = 0; point < points; ++point) {
      runs.push_back({point, phase, {first, first}, true});
      for (Index link = first; link < count(); ++link) {
        if (!std::binary_search(all[link].points.begin(), all[link].points.end(), point)) continue;
        Range& last = runs.back().links;
        if (last.begin == last.end) last = {link, link};
        if (last.end != link || (apart && last.size() > 0))
          runs.push_back({point, phase, {link, link}, false});
        ++runs.back().links.end;
        ++products;
      }
    }
  }
  slots_of_taps.resize(axes[0].slide.size * axes[1].slide.size * axes[2].slide.size);
  for (const Link& link : all) {
    for (const Index tap : link.taps) {
      if (tap != kAbsent) slots_of_taps[tap] = link.slot;
    }
  }
}

Range Links::runs_from(Index first) const {
  Index end = std::min(first + 1, all_runs().end);
  while (end < all_runs().end && !runs[end].is_first) ++end;
  return {first, end};
}

Index Links::count_in(Range some_runs) const {
  Index found = 0;
  for (Index run = some_runs.begin; run < some_runs.end; ++run) found += runs[run].links.size();
  return found;
}

void Links::fill_offsets(Offset* to, Range channels, Index lanes, Index strip) const {
  Offset* first = to;
  for (Index which = channels.begin / lanes; which * lanes < channels.end; ++which) {
    const Index begin = std::max(which * lanes, channels.begin);
    const Index count = std::min((which + 1) * lanes, channels.end) - begin;
    const auto start = static_cast<Offset>(which * (strip - lanes) + begin + all[0].slot * lanes);
#pragma omp simd
    for (Offset i = 0; i < count; ++i) to[i] = start + i;
    to += count;
  }
  for (Index link = 1; link < count(); ++link) {
    const auto distance = static_cast<Offset>((all[link].slot - all[0].slot) * lanes);
#pragma omp simd
    for (Index c = 0; c < channels.size(); ++c) to[c] = first[c] + distance;
    to += channels.size();
  }
}

}  // namespace mkldnn_bn::dense
