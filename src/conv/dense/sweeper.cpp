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
      tensors_(pass_, call.io, scratch),
      weights_(pass_, kernels_, scratch),
      source_(call, kernels_, tensors_, room_for(schedule, sweep),
              schedule.shares_source ? shared : scratch, scratch),
      target_(pass_, kernels_, sweep.shares_products ? pass_.target_strips : sweep.panel(),
              schedule.held_patches(sweep), sweep.shares_products ? shared : scratch, scratch),
      multiplier_(call, schedule, sweep, {source_.tiles, target_}, shared, scratch),
      patches_(scratch.take<Patch>(sweep.block)),
      next_patches_(scratch.take<Patch>(sweep.block)),
      is_last_(&sweep == &schedule.sweeps.back()) {
  if (sweep.makes.target && source_.locality) {
    direct_sums_.emplace(pass_, kernels_, tensors_, *source_.locality, weights_, sweep.panel(),
                         sweep.block, scratch);
  }
  if (sweep.makes.gradient && pass_.transforms())
    doubts_.emplace(pass_, kernels_, tensors_, scratch);
}

void Sweeper::share_weights(Worker worker) const {
  const Index lanes = pass_.lanes, vectors = pass_.source_vectors();
  const Range items = schedule_.weight_items(worker);
  for (Index strip = items.begin / vectors; strip * vectors < items.end; ++strip) {
    const Index first = strip * vectors;
    const Range channels{std::max(items.begin - first, Index{0}) * lanes,
                         std::min((items.end - first) * lanes, pass_.source_width())};
    weigh(strip, channels, multiplier_.weights_of(strip).from(channels.begin * lanes));
  }
}

void Sweeper::share_source(Worker worker, Index round) {
  source_.tiles.prepare();
  open(round);
  const Range own = schedule_.source_patches(worker, round);
  for (Index index = own.begin; index < own.end; ++index) {
    const Patch patch = pass_.patch(index);
    source_.read(patch, index - round_.begin, call_.grouping.group_of(index),
                 {0, pass_.source_strips}, true);
    if (sweep_.shares_products) multiplier_.add(patch, index - round_.begin, place_of(patch));
  }
}

void Sweeper::share_products(Worker worker, Index round) {
  open(round);
  const Range all{0, pass_.target_strips};
  start({all, {}, {0, pass_.source_strips}, all});
  sweep_.for_each_point_task(worker, round_tiles_.size(), [&](const PointTask& task) {
    const Index blocks = ceil_div(task.tiles.size(), kMaxBlockTiles);
    for (Index i = 0; i < blocks; ++i) {
      const Range tiles = part_of(task.tiles, i, blocks);
      multiplier_.multiply({task.strips, tiles, task.runs, false, false, multiplier_.channels()},
                           ahead_);
    }
  });
}

void Sweeper::run(Worker worker, Index round) {
  source_.tiles.prepare();
  target_.prepare();
  open(round);
  sweep_.for_each_task(worker, schedule_.units(sweep_, round), [&](const Task& task) {
    if (sweep_.shares_products) return take_back(task.strips, call_.grouping.of_groups(task.units));
    start(task);
    if (!sweep_.makes.gradient) return walk(call_.grouping.of_groups(task.units), 0);
    for (Index chunk = task.units.begin; chunk < task.units.end; ++chunk) {
      walk(call_.grouping.of_chunks({chunk, chunk + 1}), chunk);
    }
  });
}

void Sweeper::open(Index round) {
  round_ = call_.grouping.of_groups(schedule_.groups(round));
  if (sweep_.shares_products) round_tiles_ = pass_.tiles_in(round_);
}

void Sweeper::weigh(Index strip, Range channels, Points to) const {
  pass_.for_each_segment(channels, [&](Range some) {
    weights_.to_points(call_.weight, strip, some, pass_.links,
                       to.from((some.begin - channels.begin) * pass_.lanes));
  });
}

void Sweeper::start(const Task& task) {
  task_ = task;
  multiplier_.start(task);
  if (!sweep_.makes.target || sweep_.weighing != Weighing::own) return;
  for (Index strip = task.strips.begin; strip < task.strips.end; ++strip) {
    if (strip >= weighed_.begin && strip < weighed_.end) continue;
    weigh(strip, multiplier_.channels(), multiplier_.weights_of(strip));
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
      if ((makes.gradient || !makes.target) && !multiplier_.in_place.factors)
        read_target(strips, block);
      const Panel panel{strips,
                        {0, tiles},
                        pass_.links.all_runs(),
                        makes.gradient,
                        i % kBlocksPerSum > 0,
                        {0, multiplier_.channels().size()}};
      sweep_.weighing == Weighing::transient ? multiply_transient(panel)
                                             : multiplier_.multiply(panel, ahead_);
      if (makes.target && !multiplier_.in_place.target) write_target(strips, block);
    }
    if (makes.gradient && ((i + 1) % kBlocksPerSum == 0 || i + 1 == blocks)) {
      const Index first = part_of(patches, i - i % kBlocksPerSum, blocks).begin;
      store_gradient(chunk, {first, block.end}, i >= kBlocksPerSum);
    }
  }
}

void Sweeper::take_back(Range strips, Range patches) {
  const Index blocks = ceil_div(patches.size(), sweep_.block);
  for (Index i = 0; i < blocks; ++i) {
    list_next(part_of(patches, i, blocks));
    std::swap(patches_, next_patches_);
    write_target(strips, next_);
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
  const Index terms = pass_.links.products * multiplier_.channels().size();  // of all the runs
  const auto fetches = [&](Index terms_of_product) {
    const Index strips = std::min(sweep_.panel(), task_.strips.size());
    return tiles * terms * task_.strips.size() /
           kernels_.work_per_fetch(strips, std::max(terms_of_product, Index{1}));
  };
  const Index runs = pass_.links.all_runs().size();
  pace(ahead_,
       sweep_.makes.target * fetches(terms / runs) + sweep_.makes.gradient * fetches(tiles));
}

Index Sweeper::take_source(Range patches) {
  Index tiles = 0;
  for (Index index = 0; index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    if (!multiplier_.in_place.source && !schedule_.shares_source) {
      source_.read(patch, index, call_.grouping.group_of(patches.begin + index), task_.sources,
                   is_last_ && task_.strips.begin == 0);
    }
    multiplier_.add(patch, place_of(patches) + index, tiles);
    tiles += patch.tile_count();
  }
  return tiles;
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
  for (Index first = 0; first < multiplier_.channels().size(); first += pass_.terms_per_sum()) {
    panel.channels = {first,
                      std::min(first + pass_.terms_per_sum(), multiplier_.channels().size())};
    for (Index strip = panel.strips.begin; strip < panel.strips.end; ++strip) {
      weigh(strip, panel.channels, multiplier_.weights_of(strip));
    }
    multiplier_.multiply(panel, ahead_);
  }
}

void Sweeper::write_target(Range strips, Range patches) {
  const Block block{patches_, patches.size(), place_of(patches)};
  if (direct_sums_) direct_sums_->make(call_.weight, block, strips, ahead_);
  for (Index index = 0, first = place_of(patches_[0]); index < patches.size(); ++index) {
    const Patch& patch = patches_[index];
    const Index group = call_.grouping.group_of(patches.begin + index);
    for (Index plane = 0; plane < patch.target[0].length(); ++plane) {
      const Plane to = tensors_.target(patch, plane);
      for (Index strip = strips.begin; to.begin != to.end && strip < strips.end; ++strip) {
        const Index own = strip - strips.begin;
        const TargetTiles::Place place{patch, first, plane, sweep_.place_of(strips) + own};
        target_.to_ring(place);
        if (direct_sums_) direct_sums_->replace(block, index, plane, own, target_.ring(place));
        tensors_.write(target_.ring(place), to, strip, group);
      }
    }
    first += patch.tile_count();
  }
}

void Sweeper::store_gradient(Index chunk, Range patches, bool add) {
  void* to =
      chunk == 0 ? call_.grad_weight : call_.chunk_gradients + (chunk - 1) * pass_.weight.size();
  pass_.for_each_segment(multiplier_.channels(), [&](Range some) {
    for (Index strip = task_.strips.begin; strip < task_.strips.end; ++strip) {
      const Points sums = multiplier_.gradient_of(strip).from(
          (some.begin - multiplier_.channels().begin) * pass_.lanes);
      const Scales scales = weights_.from_points(sums, some.size());
      if (scales.in_doubt > 0 && doubts_) {
        doubts_->settle({sums, scales.in_doubt, strip, some, patches}, weights_, *call_.rounding);
      }
      call_.rounding->note_chunk(chunk, scales.largest, weights_.store(strip, some, to, add));
    }
  });
}

}  // namespace mkldnn_bn::dense
