#include "axis.h"

#include <functional>
#include <limits>
#include <map>

namespace mkldnn_bn::dense {
namespace {

// The taps that see more than padding, or else one of the others.
std::vector<Index> visible_taps(const Slide& s) {
  const Index few = s.scatters ? s.source : s.target, many = s.scatters ? s.target : s.source;
  std::vector<Index> taps;
  for (Index k = 0; k < s.size; ++k) {
    const Index offset = k * s.dilation - s.padding;
    const Index first = ceil_div(std::max(-offset, Index{0}), s.stride);
    if (first < few && first * s.stride + offset < many) taps.push_back(k);
  }
  if (taps.empty()) taps.push_back(0);
  return taps;
}

// A source of one position is scattered alike by any stride. The filter's size wastes no product.
Slide simplified(Slide s) {
  if (s.scatters && s.source == 1 && s.dilation == 1) s.stride = s.size;
  if (s.size == 1) s.dilation = 1;
  return s;
}

}  // namespace

Axis::Axis(const Slide& given, Method method, bool whole_runs)
    : slide(simplified(given)), method(method) {
  const Slide& s = slide;
  const std::vector<Index> visible = visible_taps(s);
  const Index spacing = s.stride == 1 && method.lattices && visible.size() > 1 ? s.dilation : 1;
  const Index source_stride = s.scatters ? 1 : s.stride;
  phases = s.scatters ? s.stride : 1;
  source_period_ = source_stride * spacing;
  target_period_ = phases * spacing;
  if (method.shifted) target_first_ = -(s.padding % phases);
  lattices = std::min(spacing, s.target);
  steps = ceil_div(s.target - target_first_, target_period_);
  has_holes = s.dilation > spacing && visible.size() > 1;

  // Where each tap reads for the first step. Until the end, `step` holds that position.
  for (const Index k : visible) {
    const Index offset = k * s.dilation - s.padding - target_first_;
    const Index phase = (offset % phases + phases) % phases;
    taps_.push_back({k, phase, s.scatters ? (phase - offset) / phases : offset, 0});
  }
  source_first_ = std::min(taps_.front().step, taps_.back().step);
  Index extent = std::abs(taps_.front().step - taps_.back().step) / spacing + 1;
  fills_a_piece_ = ceil_div(extent, source_stride) >= algorithm().taps;
  // The absent taps that fill up the pieces come last, unless the future lies there.
  if (s.future > 0 && !is_direct()) {
    const Index absent = round_up(extent, source_stride * algorithm().taps) - extent;
    source_first_ -= absent * spacing;
    extent += absent;
  }
  for (Tap& tap : taps_) {
    const Index place = (tap.step - source_first_) / spacing;
    tap.step = place / source_stride;
    tap.view = place % source_stride;
  }
  reach = ceil_div(extent, source_stride);
  views = source_stride <= (whole_runs ? 2 : 1) * extent ? source_stride : extent;
  make_terms();
}

void Axis::make_terms() {
  const Index length = algorithm().taps;
  pieces = ceil_div(reach, length);
  std::map<std::array<Index, 3>, std::vector<Index>> found;
  for (const Tap& tap : taps_) {
    const auto entry = found.try_emplace({tap.phase, tap.step / length, tap.view}, length, kAbsent);
    entry.first->second[tap.step % length] = tap.index;
  }
  terms.clear();
  for (auto& [key, taps] : found) terms.push_back({key[0], key[2], key[1], std::move(taps)});
}

Axis Axis::direct() const {
  Axis result = *this;
  result.method.algorithm = kDirect;
  result.make_terms();
  return result;
}

bool Axis::fits() const {
  const auto [tile, taps] = algorithm();
  return fills_a_piece_ && (pieces == 1 || taps % tile == 0);
}

Range Axis::places(Index phase, bool with_absent) const {
  Range found{std::numeric_limits<Index>::max(), 0};
  const Index length = algorithm().taps;
  for (const Term& term : terms) {
    for (Index i = 0; i < length && (phase == kAbsent || term.phase == phase); ++i) {
      if (term.taps[i] == kAbsent && !with_absent) continue;
      const Index place = (term.piece * length + i) * views + term.view;
      found = {std::min(found.begin, place), std::max(found.end, place + 1)};
    }
  }
  return {std::min(found.begin, found.end), found.end};
}

bool Axis::keeps_order() const {
  if (slide.future == 0) return true;
  const Range read = support(kAbsent);
  return is_local(algorithm()) && std::all_of(terms.begin(), terms.end(), [&](const Term& term) {
           const Range own = window(term.phase);
           return slide.future > 0 ? own.end == read.end : own.begin == read.begin;
         });
}

Line Axis::source_line(const Span& span) const {
  const auto [tile, taps] = algorithm();
  return {source_first_ + span.first * tile * source_period_ + span.lattice, source_period_,
          views * together, (span.tiles + tiles_before(pieces - 1)) * tile + taps - 1,
          slide.source};
}

Line Axis::target_line(const Span& span) const {
  const Index tile = algorithm().tile;
  return {target_first_ + span.first * tile * target_period_ + span.lattice, target_period_,
          phases * together, span.tiles * tile, slide.target};
}

bool Axis::reads_all() const {
  Line all = source_line({0, tiles(), 0});
  all.inner = views * lattices;
  return all.inside() == slide.source;
}

Range Axis::seeing(const Span& span, Index slot) const {
  const Line source = source_line(span), target = target_line(span);
  const auto sees = [&](Index tile) {
    return target.position(tile) != kAbsent && source.position(tile + slot) != kAbsent;
  };
  Range tiles{0, target.length()};
  while (tiles.size() > 0 && !sees(tiles.begin)) ++tiles.begin;
  while (tiles.size() > 0 && !sees(tiles.end - 1)) --tiles.end;
  return tiles;
}

Index Axis::visible_pairs() const {
  Index pairs = 0;
  for (const Tap& tap : taps_) {
    const Index first = source_first_ + tap.step * source_period_;
    pairs += std::min(first + slide.target, slide.source) - std::max(first, Index{0});
  }
  return pairs;
}

bool Axis::skips_padding() const {
  constexpr Index kLeastLattices = 6;  // fewer make patches too small
  const auto all = steps * lattices * static_cast<Index>(taps_.size());
  return is_direct() && lattices >= kLeastLattices && 5 * visible_pairs() < 4 * all;
}

bool skips_padding(const Axes& axes) {
  const auto is_plain = [](const Axis& axis) { return axis.is_direct() && axis.slide.stride == 1; };
  return std::all_of(axes.begin(), axes.end(), is_plain) &&
         std::any_of(axes.begin(), axes.end(), std::mem_fn(&Axis::skips_padding));
}

bool Axis::has_empty_windows() const {
  for (Index position = 0; position < slide.target; ++position) {
    const Index step = (position - target_first_) / target_period_;
    const Index place = (position - target_first_) % target_period_;
    const Index start = source_first_ + step * source_period_ + (phases > 1 ? 0 : place);
    bool has_taps = false, sees = false;
    for (auto tap = taps_.begin(); tap != taps_.end() && !sees; ++tap) {
      if (phases > 1 && tap->phase != place) continue;
      const Index read = start + tap->step * source_period_ + tap->view;
      has_taps = true;
      sees = read >= 0 && read < slide.source;
    }
    if (has_taps && !sees) return true;
  }
  return false;
}

}  // namespace mkldnn_bn::dense
