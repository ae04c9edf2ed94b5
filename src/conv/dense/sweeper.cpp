#include "sweeper.h"

#include "base/dispatch.h"

namespace mkldnn_bn::dense {
namespace {

// The blocks whose gradients are added up at their points, which magnifies their rounding.
constexpr Index kBlocksPerSum = 32;

Range part_of(Range whole, Index part, Index parts) {
  return {whole.begin + whole.size() * part / parts,
          whole.begin + whole.size() * (part + 1) / parts};
}

// How many of a group's channels at a time lie side by side in the source.
Index adjacent_channels(const Pass& pass) {
  if (pass.source_width() % pass.lanes == 0) return pass.lanes;
  return pass.source_strips == 1 ? pass.source_width() : 1;
}

Source::Room room_for(const Schedule& schedule, const Sweep& sweep) {
  if (!schedule.shares_source) return {sweep.sources(), sweep.block, sweep.makes.target};
  return {sweep.pass->source_strips, schedule.most_patches(), schedule.makes.target};
}

}  // namespace

Sweeper::Sweeper(const Call& call, const Schedule& schedule, const Sweep& sweep, Scratch& shared,
                 Scratch& scratch)
    : call_(call),
      pass_(call.pass),
      schedule_(schedule),
      sweep_(sweep),
      kernels_(simd::select_kernels(Choice{})),
      point_(sweep.point()),
      strip_(sweep.strip()),
      tensors_(pass_, call.io, scratch),
      weights_(pass_, kernels_, scratch),
      source_(call, kernels_, tensors_, room_for(schedule, sweep),
              schedule.shares_source ? shared : scratch, scratch),
      target_(pass_, kernels_, sweep.panel(), sweep.block, scratch),
      in_place_(call, schedule, sweep, scratch),
      weight_points_(sweep.weighing == Weighing::shared
                         ? shared.take(pass_.target_strips * strip_)
                         : scratch.take(sweep.makes.target ? sweep.slice * strip_ : 0)),
      gradient_points_(scratch.take(sweep.makes.gradient ? sweep.slice * strip_ : 0)),
      tile_offsets_(scratch.take<Offset>(sweep.block * pass_.largest.tile_count())),
      term_offsets_(scratch.take<Offset>(pass_.shape.channel_groups * pass_.links.count() *
                                         sweep.channels())),
      patches_(scratch.take<Patch>(sweep.block)),
      next_patches_(scratch.take<Patch>(sweep.block)),
      skips_padding_(skips_padding(pass_.axes)),
      seeing_(scratch.take<Offset>(2 * pass_.links.count())),
      is_last_(&sweep == &schedule.sweeps.back()) {
  if (sweep.makes.target && source_.locality) {
    direct_sums_.emplace(pass_, kernels_, tensors_, *source_.locality, weights_, sweep.panel(),
                         sweep.block, scratch);
  }
  if (sweep.makes.gradient && pass_.transforms())
    doubts_.emplace(pass_, kernels_, tensors_, scratch);
}

void Sweeper::share_weights(Worker worker) const {
  const Index width = pass_.source_width(), segments = ceil_div(width, pass_.segment);
  const Range items = worker.share(pass_.target_strips * segments);
  for (Index item = items.begin; item < items.end; ++item) {
    const Index strip = item / segments, first = item % segments * pass_.segment;
    weigh(strip, {first, std::min(first + pass_.segment, width)},
          {weights_of(strip) + first * pass_.lanes, point_, width * pass_.lanes});
  }
}

void Sweeper::share_source(Worker worker, Index round) const {
  source_.tiles.prepare();
  const Range own = schedule_.source_patches(worker, round);
  const Index first = call_.grouping.of_groups(schedule_.groups(round)).begin;
  for (Index index = own.begin; index < own.end; ++index) {
    source_.read(pass_.patch(index), index - first, call_.grouping.group_of(index),
                 {0, pass_.source_strips}, true);
  }
}

void Sweeper::run(Worker worker, Index round) {
  source_.tiles.prepare();
  target_.prepare();
  round_ = call_.grouping.of_groups(schedule_.groups(round));
  sweep_.for_each_task(worker, schedule_.units(sweep_, round), [&](const Task& task) {
    start(task);
    if (!sweep_.makes.gradient) return walk(call_.grouping.of_groups(task.units), 0);
    for (Index chunk = task.units.begin; chunk < task.units.end; ++chunk) {
      walk(call_.grouping.of_chunks({chunk, chunk + 1}), chunk);
    }
  });
}

void Sweeper::weigh(Index strip, Range channels, Points to) const {
  pass_.for_each_segment(channels, [&](Range some) {
    weights_.to_points(call_.weight, strip, some, pass_.links,
                       to.from((some.begin - channels.begin) * pass_.lanes));
  });
}

void Sweeper::start(const Task& task) {
  task_ = task;
  const Index first = task.sources.begin * pass_.lanes, width = pass_.source_width();
  const bool whole = sweep_.parts == 1;
  channels_ =
      whole ? Range{0, width} : Range{first, std::min(task.sources.end * pass_.lanes, width)};
  const Range groups = groups_in(pass_, task.strips);
  for (Index group = groups.begin; group < groups.end; ++group) {
    const bool has_all = schedule_.shares_source || in_place_.source;
    const Index begin = group * width + channels_.begin - (has_all ? 0 : first);
    pass_.links.fill_offsets(term_offsets_ + group * pass_.links.count() * channels_.size(),
                             {begin, begin + channels_.size()}, pass_.lanes,
                             in_place_.source ? pass_.lanes : source_.tiles.strip);
  }
  if (!sweep_.makes.target || sweep_.weighing != Weighing::own) return;
  for (Index strip = task.strips.begin; strip < task.strips.end; ++strip) {
    if (strip >= weighed_.begin && strip < weighed_.end) continue;
    weigh(strip, channels_, {weights_of(strip), point_, width * pass_.lanes});
  }
  weighed_ = task.strips;
}

void Sweeper::walk(Range patches, Index chunk) {
  Results makes = sweep_.makes;
  const Index blocks = ceil_div(patches.size(), sweep_.block);
  for (Index i = 0; i < blocks; ++i) {
    if (makes.gradient && call_.rounding->is_given_up()) {
      if (!makes.target) return;
      makes.gradient = false;
    }
    const Range block = part_of(patches, i, blocks);
    // Looking ahead has usually worked out these patches already.
    if (!(block == next_)) list_next(block);
    std::swap(patches_, next_patches_);
    const Index tiles = makes.target || makes.gradient ? take_source(block) : 0;
    look_ahead({block.end, std::min(part_of(patches, i + 1, blocks).end, round_.end)}, tiles);
    for (Index first = task_.strips.begin; first < task_.strips.end; first += sweep_.panel()) {
      const Range strips{first, std::min(first + sweep_.panel(), task_.strips.end)};
      if (makes.gradient || !makes.target) read_target(strips, block);
      const Panel panel{
          strips, tiles, makes.gradient, i % kBlocksPerSum > 0, {0, channels_.size()}};
      sweep_.weighing == Weighing::transient ? multiply_transient(panel) : multiply(panel);
      if (makes.target && !in_place_.target) write_target(strips, block);
    }
    if (makes.gradient && ((i + 1) % kBlocksPerSum == 0 || i + 1 == blocks)) {
      const Index first = part_of(patches, i - i % kBlocksPerSum, blocks).begin;
      store_gradient(chunk, {first, block.end}, i >= kBlocksPerSum);
    }
  }
}

void Sweeper::list_next(Range patches) {
  next_ = patches;
  for (Index index = 0; index < patches.size(); ++index) {
    next_patches_[index] = pass_.patch(patches.begin + index);
  }
}

void Sweeper::look_ahead(Range patches, Index tiles) {
  reset(ahead_);
  list_next(patches);
  for (Index index = 0; index < patches.size(); ++index) {
    tensors_.look_ahead(ahead_, next_patches_[index],
                        schedule_.shares_source ? Range{} : task_.sources, task_.strips);
  }
  const Index terms = pass_.links.products * channels_.size();  // of all the runs
  const auto fetches = [&](Index terms_of_product) {
    const Index strips = std::min(sweep_.panel(), task_.strips.size());
    return tiles * terms * task_.strips.size() /
           kernels_.work_per_fetch(strips, std::max(terms_of_product, Index{1}));
  };
  const auto runs = static_cast<Index>(pass_.links.runs.size());
  pace(ahead_,
       sweep_.makes.target * fetches(terms / runs) + sweep_.makes.gradient * fetches(tiles));
}

Index Sweeper::take_source(Range patches) {
  Index tiles = 0;
  if (skips_padding_) std::fill_n(seeing_, 2 * pass_.links.count(), 0);
  for (Index index = 0; index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    if (!in_place_.source) {
      if (!schedule_.shares_source) {
        source_.read(patch, index, call_.grouping.group_of(patches.begin + index), task_.sources,
                     is_last_ && task_.strips.begin == 0);
      }
      source_.tiles.fill_offsets(tile_offsets_ + tiles, patch, place_of(patches) + index);
    }
    in_place_.add(patch, tiles);
    if (skips_padding_) note_seeing(patch, tiles);
    tiles += patch.tile_count();
  }
  return tiles;
}

void Sweeper::note_seeing(const Patch& patch, Index first) {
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

void Sweeper::read_target(Range strips, Range patches) {
  // Of the tasks that read the same gradients, one adds them.
  const bool adds_bias =
      call_.bias_sums && !pass_.backward && (sweep_.parts == 1 || task_.sources.begin == 0);
  for (Index index = patches.begin, first = 0; index < patches.end; ++index) {
    const Patch& patch = patches_[index - patches.begin];
    for (Index plane = 0; plane < patch.target[0].length(); ++plane) {
      const Plane from = tensors_.target(patch, plane);
      for (Index strip = strips.begin; strip < strips.end; ++strip) {
        const TargetTiles::Place place{patch, first, plane, strip - strips.begin};
        const Ring ring = target_.ring(place);
        if (place.strip == 0 || !target_.has_own_ring)
          clear_padding(from, ring, patch.target[1].length(), pass_.lanes);
        tensors_.read(from, strip, ring);
        if (adds_bias) {
          call_.bias_sums->add_to_bias(ring,
                                       {0, patch.target[1].length(), patch.target[2].length()},
                                       call_.grouping.group_of(index), strip);
        }
        if (sweep_.makes.gradient) target_.to_points(place);
      }
    }
    first += patch.tile_count();
  }
}

void Sweeper::multiply_transient(Panel panel) {
  for (Index first = 0; first < channels_.size(); first += pass_.terms_per_sum()) {
    panel.channels = {first, std::min(first + pass_.terms_per_sum(), channels_.size())};
    for (Index strip = panel.strips.begin; strip < panel.strips.end; ++strip) {
      weigh(strip, panel.channels, {weights_of(strip), point_, 0});
    }
    multiply(panel);
  }
}

// A point of the target gives its share of the weight's gradient, and is then overwritten.
//
// The two products are set up once, and only aimed for each run. Copying one that has just been
// written would wait for all the stores of the product before.
void Sweeper::multiply(const Panel& panel, const Part& part) {
  const Index lanes = pass_.lanes, count = panel.channels.size();
  const Offset* channels =
      term_offsets_ + part.group * pass_.links.count() * count + panel.channels.begin;
  const auto at_target = [&](const Run& run, Range tiles) {
    return target_.at(run.point, run.phase, part.strips.begin - panel.strips.begin).data +
           tiles.begin * lanes;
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
    gradient.scalars = source_.tiles.at(run.point);
    gradient.vectors.data = at_target(run, tiles);
    gradient.result.data = at_weights(run, gradient_of(part.strips.begin));
    in_place_.redirect_gradient(gradient);
    kernels_.multiply(gradient, ahead_);
  };
  const bool is_one_run = pass_.links.runs.size() == 1;
  const auto add_target = [&](const Run& run, bool add) {
    const Range tiles = tiles_of(panel, run);
    aim_offsets(run, tiles, target.rows, target.terms);
    target.scalars = source_.tiles.at(run.point);
    target.vectors.data = at_weights(run, weights_of(part.strips.begin));
    target.result.data = at_target(run, tiles);
    target.add = add || panel.channels.begin > 0;
    target.next_vectors = is_one_run ? panel.strips.size() * strip_ : target.terms.count * lanes;
    in_place_.redirect(target, part.strips.begin);
    if (panel.channels.end < channels_.size()) target.bias = nullptr;
    kernels_.multiply(target, ahead_);
  };

  const std::vector<Run>& runs = pass_.links.runs;
  for (auto first = runs.begin(), end = first; first != runs.end(); first = end) {
    end = std::find_if(first + 1, runs.end(), [](const Run& run) { return run.is_first; });
    if (panel.makes_gradient) std::for_each(first, end, add_gradient);
    if (!sweep_.makes.target) continue;
    if (skips_padding_) add_target({0, 0, {}, true}, false);  // zeros
    std::for_each(first, end,
                  [&](const Run& run) { add_target(run, skips_padding_ || !run.is_first); });
  }
}

Range Sweeper::tiles_of(const Panel& panel, const Run& run) const {
  const Offset* seeing = seeing_ + 2 * run.links.begin;
  return skips_padding_ && run.links.size() > 0 ? Range{seeing[0], seeing[1]}
                                                : Range{0, panel.tiles};
}

Product Sweeper::target_product(const Part& part) const {
  Product p{nullptr,
            {},
            {},
            {nullptr, strip_},
            target_.at(0, 0, 0),
            part.strips.size(),
            part.lanes.begin,
            part.lanes.end};
  p.terms.adjacent = adjacent_channels(pass_);
  p.terms_per_sum = pass_.terms_per_sum();
  p.next_scalars = source_.tiles.ahead();
  return p;
}

Product Sweeper::gradient_product(const Panel& panel, const Part& part) const {
  Product p{nullptr,
            {},
            {},
            target_.at(0, 0, 0),
            {nullptr, strip_},
            part.strips.size(),
            part.lanes.begin,
            part.lanes.end};
  p.rows.adjacent = adjacent_channels(pass_);
  p.add = panel.adds_gradient;
  p.next_scalars = source_.tiles.ahead();
  p.terms_per_sum = pass_.tiles_per_sum();
  return p;
}

void Sweeper::multiply(const Panel& panel) {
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
      multiply(panel, {group,
                       {strip, ceil_div(next, lanes)},
                       {lane, whole > 0 ? lanes : next - strip * lanes}});
      c = next;
    }
  }
}

void Sweeper::write_target(Range strips, Range patches) {
  const Block block{patches_, patches.size(), place_of(patches)};
  if (direct_sums_) direct_sums_->make(call_.weight, block, strips, ahead_);
  for (Index index = 0, first = 0; index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    const Index group = call_.grouping.group_of(patches.begin + index);
    for (Index plane = 0; plane < patch.target[0].length(); ++plane) {
      const Plane to = tensors_.target(patch, plane);
      for (Index strip = strips.begin; to.begin != to.end && strip < strips.end; ++strip) {
        const TargetTiles::Place place{patch, first, plane, strip - strips.begin};
        target_.to_ring(place);
        if (direct_sums_)
          direct_sums_->replace(block, index, plane, place.strip, target_.ring(place));
        tensors_.write(target_.ring(place), to, strip, group);
      }
    }
    first += patch.tile_count();
  }
}

void Sweeper::store_gradient(Index chunk, Range patches, bool add) {
  void* to =
      chunk == 0 ? call_.grad_weight : call_.chunk_gradients + (chunk - 1) * pass_.weight.size();
  pass_.for_each_segment(channels_, [&](Range some) {
    for (Index strip = task_.strips.begin; strip < task_.strips.end; ++strip) {
      const Points all{gradient_of(strip), point_, channels_.size() * pass_.lanes};
      const Points sums = all.from((some.begin - channels_.begin) * pass_.lanes);
      const Scales scales = weights_.from_points(sums, some.size());
      if (scales.in_doubt > 0 && doubts_) {
        doubts_->settle({sums, scales.in_doubt, strip, some, patches}, weights_, *call_.rounding);
      }
      call_.rounding->note_chunk(chunk, scales.largest, weights_.store(strip, some, to, add));
    }
  });
}

}  // namespace mkldnn_bn::dense
