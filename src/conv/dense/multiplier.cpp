#include "multiplier.h"

#include "base/dispatch.h"

namespace mkldnn_bn::dense {
namespace {

// How many of a group's channels at a time lie side by side in the source.
Index adjacent_channels(const Pass& pass, Index lanes) {
  if (pass.source_width() % lanes == 0) return lanes;
  return pass.shape.source_channels <= lanes ? pass.source_width() : 1;
}

}  // namespace

Multiplier::Multiplier(const Call& call, const Schedule& schedule, const Sweep& sweep,
                       Operands operands, Scratch& shared, Scratch& scratch)
    : in_place(call, schedule, sweep, scratch),
      pass_(call.pass),
      schedule_(schedule),
      sweep_(sweep),
      kernels_(simd::select_kernels(Choice{})),
      source_(operands.source),
      target_(operands.target),
      point_(sweep.point()),
      strip_(sweep.strip()),
      weights_(sweep.weighing == Weighing::shared
                   ? shared.take(pass_.target_strips * strip_)
                   : scratch.take(sweep.makes.target ? sweep.slice * strip_ : 0)),
      gradient_(scratch.take(sweep.makes.gradient ? sweep.slice * strip_ : 0)),
      tile_offsets_((sweep.shares_products ? shared : scratch)
                        .take<Offset>(schedule.held_patches(sweep) * pass_.largest.tile_count())),
      term_offsets_(scratch.take<Offset>(pass_.shape.channel_groups * pass_.links.count() *
                                         sweep.channels())),
      skips_padding_(skips_padding(pass_.axes)),
      seeing_(scratch.take<Offset>(2 * pass_.links.count())) {}

void Multiplier::start(const Task& task) {
  slice_ = task.slice;
  const Index first = task.sources.begin * pass_.lanes, width = pass_.source_width();
  const bool whole = sweep_.parts == 1;
  channels_ =
      whole ? Range{0, width} : Range{first, std::min(task.sources.end * pass_.lanes, width)};
  const Range groups = groups_in(pass_, task.strips);
  for (Index group = groups.begin; group < groups.end; ++group) {
    const bool has_all = schedule_.shares_source || in_place.source;
    const Index begin = group * width + channels_.begin - (has_all ? 0 : first);
    pass_.links.fill_offsets(term_offsets_ + group * pass_.links.count() * channels_.size(),
                             {begin, begin + channels_.size()},
                             in_place.source ? pass_.lanes : source_.lanes,
                             in_place.source ? pass_.lanes : source_.strip);
  }
}

void Multiplier::add(const Patch& patch, Index place, Index first) const {
  if (!in_place.source) source_.fill_offsets(tile_offsets_ + first, patch, place);
  in_place.add(patch, first);
  if (!skips_padding_) return;
  if (first == 0) std::fill_n(seeing_, 2 * pass_.links.count(), 0);
  note_seeing(patch, first);
}

void Multiplier::note_seeing(const Patch& patch, Index first) const {
  Offset* tiles = seeing_;
  for (const Link& link : pass_.links.all) {
    Index begin = 0, last = 0;
    bool any = true;
    for (std::size_t i = 0; i < link.slots.size(); ++i) {
      const Range along = pass_.axes[i].seeing(patch.spans[i], link.slots[i]);
      any = any && along.size() > 0;
      begin = begin * patch.tiles[i] + along.begin;
      last = last * patch.tiles[i] + along.end - 1;
    }
    if (any && tiles[1] == 0) tiles[0] = first + begin;
    if (any) tiles[1] = first + last + 1;
    tiles += 2;
  }
}

// A point of the target gives its share of the weight's gradient, and is then overwritten.
//
// The two products are set up once, and only aimed for each run. Copying one that has just been
// written would wait for all the stores of the product before.
void Multiplier::multiply(const Panel& panel, const Part& part, Lookahead& ahead) const {
  const Index lanes = pass_.lanes, count = panel.channels.size();
  const Offset* channels =
      term_offsets_ + part.group * pass_.links.count() * count + panel.channels.begin;
  const Index place = sweep_.place_of(panel.strips) + part.strips.begin - panel.strips.begin;
  const auto at_target = [&](const Run& run, Range tiles) {
    return target_.at(run.point, run.phase, place).data + tiles.begin * lanes;
  };
  const auto at_weights = [&](const Run& run, float* first) {
    return first + run.point * point_ + run.links.begin * count * lanes;
  };
  const auto aim_offsets = [&](const Run& run, Range tiles, Offsets& of_tiles, Offsets& of_links) {
    of_tiles.data = tile_offsets_ + tiles.begin;
    of_tiles.count = tiles.size();
    of_links.data = channels + run.links.begin * count;
    of_links.count = run.links.size() * count;
  };

  Product target = target_product(part), gradient = gradient_product(panel, part);
  const auto add_gradient = [&](const Run& run) {
    const Range tiles = tiles_of(panel, run);
    aim_offsets(run, tiles, gradient.terms, gradient.rows);
    gradient.scalars = source_.at(run.point);
    gradient.vectors.data = at_target(run, tiles);
    gradient.result.data = at_weights(run, gradient_of(part.strips.begin).data);
    in_place.redirect_gradient(gradient, part.strips.begin);
    kernels_.multiply(gradient, ahead);
  };
  const bool is_one_run = panel.runs.size() == 1;
  const auto add_target = [&](const Run& run, bool add) {
    const Range tiles = tiles_of(panel, run);
    aim_offsets(run, tiles, target.rows, target.terms);
    target.scalars = source_.at(run.point);
    target.vectors.data = at_weights(run, weights_of(part.strips.begin).data);
    target.result.data = at_target(run, tiles);
    target.add = add || panel.channels.begin > 0;
    target.next_vectors = is_one_run ? panel.strips.size() * strip_ : target.terms.count * lanes;
    in_place.redirect(target, part.strips.begin);
    if (panel.channels.end < channels_.size()) target.bias = nullptr;
    kernels_.multiply(target, ahead);
  };

  const auto runs = pass_.links.runs.begin();
  for (Range some{0, panel.runs.begin}; some.end < panel.runs.end;) {
    some = pass_.links.runs_from(some.end);
    const auto first = runs + some.begin, end = runs + some.end;
    if (panel.makes_gradient) std::for_each(first, end, add_gradient);
    if (!sweep_.makes.target) continue;
    if (skips_padding_) add_target({0, 0, {}, true}, false);  // zeros
    std::for_each(first, end,
                  [&](const Run& run) { add_target(run, skips_padding_ || !run.is_first); });
  }
}

Range Multiplier::tiles_of(const Panel& panel, const Run& run) const {
  const Offset* seeing = seeing_ + 2 * run.links.begin;
  return skips_padding_ && run.links.size() > 0 ? Range{seeing[0], seeing[1]} : panel.tiles;
}

Product Multiplier::target_product(const Part& part) const {
  Product p{nullptr,
            {},
            {},
            {nullptr, strip_},
            target_.at(0, 0, 0),
            part.strips.size(),
            part.lanes.begin,
            part.lanes.end};
  p.terms.adjacent = adjacent_channels(pass_, source_.lanes);
  p.terms_per_sum = pass_.terms_per_sum();
  p.next_scalars = source_.ahead();
  return p;
}

Product Multiplier::gradient_product(const Panel& panel, const Part& part) const {
  Product p{nullptr,
            {},
            {},
            target_.at(0, 0, 0),
            {nullptr, strip_},
            part.strips.size(),
            part.lanes.begin,
            part.lanes.end};
  p.rows.adjacent = adjacent_channels(pass_, source_.lanes);
  p.add = panel.adds_gradient;
  p.next_scalars = source_.ahead();
  p.terms_per_sum = pass_.tiles_per_sum();
  return p;
}

void Multiplier::multiply(const Panel& panel, Lookahead& ahead) const {
  const Index lanes = pass_.lanes;
  const Range strips = panel.strips;
  // A strip that holds the channels of several groups goes through a product for each.
  const Range groups = groups_in(pass_, strips);
  for (Index group = groups.begin; group < groups.end; ++group) {
    const bool last = group + 1 == pass_.shape.channel_groups;
    const Index end =
        std::min((last ? pass_.target_strips * lanes : (group + 1) * pass_.target_width()),
                 strips.end * lanes);
    for (Index c = std::max(group * pass_.target_width(), strips.begin * lanes); c < end;) {
      const Index strip = c / lanes, lane = c % lanes;
      const Index whole = lane == 0 ? (end - c) / lanes : 0;
      const Index next = whole > 0 ? c + whole * lanes : std::min(end, (strip + 1) * lanes);
      multiply(
          panel,
          {group, {strip, ceil_div(next, lanes)}, {lane, whole > 0 ? lanes : next - strip * lanes}},
          ahead);
      c = next;
    }
  }
}

}  // namespace mkldnn_bn::dense
