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

// The places of the source's ring that no later patch holds.
Index own_length(const Axis& axis, const Span& span, const Line& line) {
  const bool last = span.first + span.tiles == axis.tiles();
  return last ? line.length() : span.tiles * axis.algorithm().tile * line.inner;
}

void clear(Ring ring, const std::array<Line, 3>& lines) {
  std::fill_n(ring.data, lines[1].length() * ring.pitch, 0.F);
}

}  // namespace

Sweeper::Sweeper(const Call& call, const Sweep& sweep, Scratch& scratch)
    : call_(call),
      pass_(call.pass),
      sweep_(sweep),
      kernels_(simd::select_kernels(Choice{})),
      sources_(ceil_div(pass_.source_strips, sweep.parts)),
      most_channels_(std::min(sources_ * pass_.lanes, pass_.source_width())),
      point_(padded(pass_.links.count() * most_channels_ * pass_.lanes)),
      strip_(padded(pass_.links.points * point_)),
      tensors_(pass_, call.io, scratch),
      weights_(pass_, kernels_, most_channels_, scratch),
      source_(pass_, kernels_, sources_, scratch),
      target_(pass_, kernels_, std::min(kPanelChannels / pass_.lanes, sweep.slice), scratch),
      weight_points_(scratch.take(sweep.makes.target ? sweep.slice * strip_ : 0)),
      gradient_points_(scratch.take(sweep.makes.gradient ? sweep.slice * strip_ : 0)),
      tile_offsets_(scratch.take<Offset>(pass_.patches_per_block * pass_.largest.tile_count())),
      term_offsets_(
          scratch.take<Offset>(pass_.shape.channel_groups * pass_.links.count() * most_channels_)),
      patches_(scratch.take<Patch>(pass_.patches_per_block)),
      next_patches_(scratch.take<Patch>(pass_.patches_per_block)),
      skips_padding_(skips_padding(pass_.axes)),
      seeing_(scratch.take<Offset>(2 * pass_.links.count())) {
  if (sweep.makes.target && pass_.transforms()) {
    locality_.emplace(pass_, kernels_, tensors_, sweep.slice, scratch);
  }
  if (sweep.makes.gradient && pass_.transforms())
    doubts_.emplace(pass_, kernels_, tensors_, scratch);
}

bool Sweeper::run(Worker worker, bool adds_bias) {
  source_.prepare();
  target_.prepare();
  sweep_.for_each_task(worker, [&](const Task& task) {
    // Of the tasks that read the same gradients, one adds them.
    const bool is_first =
        pass_.backward ? task.strips.begin == 0 : sweep_.parts == 1 || task.sources.begin == 0;
    adds_bias_ = adds_bias && is_first;
    keeps_source_ = call_.io.activated.data && !call_.io.is_backward() && task.strips.begin == 0;
    start(task);
    if (!sweep_.makes.gradient) return walk(call_.grouping.of_groups(task.units), 0);
    for (Index chunk = task.units.begin; chunk < task.units.end; ++chunk) {
      walk(call_.grouping.of_chunks({chunk, chunk + 1}), chunk);
    }
  });
  return finite_;
}

template <class Prepare>
void Sweeper::prepare_weights(Range& done, Prepare prepare) {
  for (Index strip = task_.strips.begin; strip < task_.strips.end; ++strip) {
    if (strip < done.begin || strip >= done.end) prepare(strip, strip - task_.slice.begin);
  }
  done = task_.strips;
}

void Sweeper::start(const Task& task) {
  task_ = task;
  const Index first = task.sources.begin * pass_.lanes, width = pass_.source_width();
  const bool whole = sweep_.parts == 1;
  channels_ =
      whole ? Range{0, width} : Range{first, std::min(task.sources.end * pass_.lanes, width)};
  const Range groups = groups_in(pass_, task.strips);
  for (Index group = groups.begin; group < groups.end; ++group) {
    const Index begin = group * width + channels_.begin - first;
    pass_.links.fill_offsets(term_offsets_ + group * pass_.links.count() * channels_.size(),
                             {begin, begin + channels_.size()}, pass_.lanes, source_.strip);
  }
  if (!sweep_.makes.target) return;
  prepare_weights(transformed_, [&](Index strip, Index place) {
    weights_.to_points(call_.weight, strip, channels_, pass_.links, weight_points_ + place * strip_,
                       point_);
  });
}

void Sweeper::walk(Range patches, Index chunk) {
  const Results makes = sweep_.makes;
  const Index blocks = ceil_div(patches.size(), pass_.patches_per_block);
  const Index panel = kPanelChannels / pass_.lanes;
  for (Index i = 0; i < blocks; ++i) {
    const Range block = part_of(patches, i, blocks);
    // Looking ahead has usually worked out these patches already.
    if (block.begin != next_.begin || block.end != next_.end) list_next(block);
    std::swap(patches_, next_patches_);
    const Index tiles = makes.target || makes.gradient ? read_source(block) : 0;
    look_ahead({block.end, std::min(part_of(patches, i + 1, blocks).end, pass_.patches)}, tiles);
    for (Index first = task_.strips.begin; first < task_.strips.end; first += panel) {
      const Range strips{first, std::min(first + panel, task_.strips.end)};
      if (makes.gradient || !makes.target) read_target(strips, block);
      multiply({strips, tiles, i % kBlocksPerSum > 0});
      if (makes.target) write_target(strips, block);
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
    tensors_.look_ahead(ahead_, next_patches_[index], task_.sources, task_.strips);
  }
  const Index work = tiles * pass_.links.products * channels_.size() * task_.strips.size() *
                     (sweep_.makes.target + sweep_.makes.gradient);
  pace(ahead_, work / kernels_.work_per_fetch);
}

Index Sweeper::read_source(Range patches) {
  Index tiles = 0;
  if (skips_padding_) std::fill_n(seeing_, 2 * pass_.links.count(), 0);
  for (Index index = 0; index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    read_source(patch, index, call_.grouping.group_of(patches.begin + index));
    if (locality_) keep_local(*locality_, patch, index);
    source_.fill_offsets(tile_offsets_ + tiles, patch, index);
    if (skips_padding_) note_seeing(patch, tiles);
    tiles += patch.tile_count();
  }
  return tiles;
}

void Sweeper::keep_local(Locality& locality, const Patch& patch, Index index) {
  locality.examine(patch, index);
  if (locality.needs_weights(index)) {
    prepare_weights(direct_, [&](Index strip, Index place) {
      weights_.to_points(call_.weight, strip, channels_, pass_.direct_links,
                         locality.weights(place), 0);
    });
  }
  locality.sum(index, task_.strips.begin - task_.slice.begin, task_.strips.size(), ahead_);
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

void Sweeper::read_source(const Patch& patch, Index index, Index group) {
  const auto own = [&](std::size_t axis) {
    return own_length(pass_.axes[axis], patch.spans[axis], patch.source[axis]);
  };
  for (Index plane = 0; plane < patch.source[0].length(); ++plane) {
    const Plane from = tensors_.source(patch, plane);
    for (Index strip = task_.sources.begin; strip < task_.sources.end; ++strip) {
      const Index place = strip - task_.sources.begin;
      const Ring ring = source_.ring(index, plane, place);
      if (from.has_padding && (place == 0 || !pass_.transforms())) clear(ring, patch.source);
      tensors_.read(from, strip, ring);
      if (adds_bias_ && pass_.backward && plane < own(0)) {
        call_.bias_sums->add_to_bias(ring, {0, own(1), own(2)}, group, strip);
      }
      if (keeps_source_ && plane < own(0)) tensors_.keep(ring, from, strip, own(1), own(2));
      if (locality_) locality_->measure(patch, plane, ring, place == 0);
      if (pass_.transforms()) source_.transform(patch, index, plane, place);
    }
  }
}

void Sweeper::read_target(Range strips, Range patches) {
  for (Index index = patches.begin, first = 0; index < patches.end; ++index) {
    const Patch& patch = patches_[index - patches.begin];
    for (Index plane = 0; plane < patch.target[0].length(); ++plane) {
      const Plane from = tensors_.target(patch, plane);
      for (Index strip = strips.begin; strip < strips.end; ++strip) {
        const TargetTiles::Place place{patch, first, plane, strip - strips.begin};
        const Ring ring = target_.ring(place);
        if (from.has_padding && (place.strip == 0 || !target_.has_own_ring))
          clear(ring, patch.target);
        tensors_.read(from, strip, ring);
        if (adds_bias_ && !pass_.backward) {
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

// A point of the target gives its share of the weight's gradient, and is then overwritten.
void Sweeper::multiply(const Panel& panel, const Part& part) {
  const std::vector<Run>& runs = pass_.links.runs;
  for (auto first = runs.begin(), end = first; first != runs.end(); first = end) {
    end = std::find_if(first + 1, runs.end(), [](const Run& run) { return run.is_first; });
    for (auto run = first; sweep_.makes.gradient && run != end; ++run) {
      Product p = product(panel, part, *run, gradient_points_);
      std::swap(p.rows, p.terms);
      std::swap(p.vectors, p.result);
      p.add = panel.adds_gradient;
      p.next_scalars = p.next_vectors = 0;
      kernels_.multiply(p, ahead_);
    }
    if (sweep_.makes.target && skips_padding_) {
      kernels_.multiply(product(panel, part, {0, 0, {}, true}, weight_points_), ahead_);  // zeros
    }
    for (auto run = first; sweep_.makes.target && run != end; ++run) {
      Product p = product(panel, part, *run, weight_points_);
      p.add |= skips_padding_;
      kernels_.multiply(p, ahead_);
    }
  }
}

Product Sweeper::product(const Panel& panel, const Part& part, const Run& run,
                         float* weights) const {
  const Index lanes = pass_.lanes, count = channels_.size();
  const Offset* seeing = seeing_ + 2 * run.links.begin;
  const Range tiles =
      skips_padding_ && run.links.size() > 0 ? Range{seeing[0], seeing[1]} : Range{0, panel.tiles};
  Matrix target = target_.at(run.point, run.phase, part.strips.begin - panel.strips.begin);
  target.data += tiles.begin * lanes;
  weights += (part.strips.begin - task_.slice.begin) * strip_ + run.point * point_;
  const Index terms = pass_.links.count() * count;
  const Product whole{source_.at(run.point),
                      {tile_offsets_ + tiles.begin, tiles.size()},
                      {term_offsets_ + part.group * terms, terms},
                      {weights, strip_},
                      target,
                      part.strips.size(),
                      part.lanes.begin,
                      part.lanes.end,
                      false,
                      pass_.transforms() ? kTransformedTermsPerSum : kTermsPerSum,
                      source_.is_large ? source_.at(1) - source_.at(0) : 0,
                      pass_.links.runs.size() > 1 ? run.links.size() * count * lanes
                                                  : panel.strips.size() * strip_};
  return pass_.links.part_of(whole, run, lanes);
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
  for (Index index = 0, first = 0; index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    const Index group = call_.grouping.group_of(patches.begin + index);
    for (Index plane = 0; plane < patch.target[0].length(); ++plane) {
      const Plane to = tensors_.target(patch, plane);
      for (Index strip = strips.begin; to.begin != to.end && strip < strips.end; ++strip) {
        const TargetTiles::Place place{patch, first, plane, strip - strips.begin};
        target_.to_ring(place);
        if (locality_)
          locality_->replace(patch, index, plane, strip - task_.strips.begin, target_.ring(place));
        tensors_.write(target_.ring(place), to, strip, group);
      }
    }
    first += patch.tile_count();
  }
}

void Sweeper::store_gradient(Index chunk, Range patches, bool add) {
  void* to =
      chunk == 0 ? call_.grad_weight : call_.chunk_gradients + (chunk - 1) * pass_.weight.size();
  for (Index strip = task_.strips.begin; strip < task_.strips.end; ++strip) {
    float* sums = gradient_points_ + (strip - task_.slice.begin) * strip_;
    if (weights_.from_points(sums, point_, channels_.size()) && doubts_) {
      doubts_->settle(sums, strip, channels_, patches, weights_);
    }
    finite_ &= weights_.store(strip, channels_, to, add);
  }
}

}  // namespace mkldnn_bn::dense
