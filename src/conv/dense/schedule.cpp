#include "schedule.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace mkldnn_bn::dense {
namespace {

// Of the shared source in a round: for each thread, and at least.
constexpr Index kRoundBytesPerThread = Index{1} << 20, kLeastRoundBytes = Index{12} << 20;
// What stays in the second-level cache beside a block, and what a thread can count on in the third.
constexpr Index kNearBytes = Index{640} << 10, kFarBytes = Index{5} << 20;
// Scratch memory counts against a schedule beyond this, or beyond the tensors' own size.
constexpr Index kModestBytes = Index{24} << 20;
constexpr double kBarrierCycles = 10000;
// Transient weights are neither stored to the third-level cache nor fetched from it.
constexpr double kTransientShare = 0.7;
// A product with one strip loads a value for each multiplication.
constexpr double kOneStripFactor = 1.3;
// Where the team shares its products, none of them hides the wait for the target's tensor.
constexpr double kSharedProductsFactor = 1.05;

double ratio(Index a, Index b) { return static_cast<double>(a) / static_cast<double>(b); }

Index tensor_bytes(const Pass& pass) {
  Index source = pass.shape.source_channels, target = pass.shape.target_channels;
  for (const Slide& slide : pass.shape.slides) {
    source *= slide.source;
    target *= slide.target;
  }
  return 4 * (pass.shape.batch * (source + target) + pass.weight.size());
}

// Beside a norm, backward touches the values as well as their gradients.
double tensors_per_side(const Pass& pass) { return pass.backward ? 2 : 1; }

// Of one strip of one patch, at its points.
Index source_bytes(const Pass& pass) {
  return 4 * pass.links.points * pass.slots[0] * pass.slots[1] * pass.slots[2] * pass.lanes;
}

Index target_bytes(const Pass& pass) {
  return 4 * pass.links.points * pass.phases * pass.largest.tile_count() * pass.lanes;
}

// Of the weights and their gradient, as one thread holds them.
Index slice_bytes(const Sweep& sweep) {
  const bool holds_weights = sweep.makes.target && sweep.weighing != Weighing::shared;
  return 4 * sweep.slice * sweep.strip() * (holds_weights + sweep.makes.gradient);
}

// Of one patch at its points: the source's strips unless they are shared, and a panel's.
Index patch_bytes(const Schedule& schedule, const Sweep& sweep) {
  const Pass& pass = *sweep.pass;
  return (schedule.shares_source ? 0 : source_bytes(pass) * sweep.sources()) +
         target_bytes(pass) * sweep.panel();
}

// The larger parts of what a team needs for a sweep.
Index scratch_bytes(const Schedule& schedule, const Sweep& sweep, int threads) {
  const Pass& pass = *sweep.pass;
  const Index shared =
      sweep.weighing == Weighing::shared ? 4 * pass.target_strips * sweep.strip() : 0;
  if (sweep.shares_products)
    return shared + schedule.most_patches() * target_bytes(pass) * pass.target_strips;
  return shared + threads * (slice_bytes(sweep) + sweep.block * patch_bytes(schedule, sweep));
}

// 1, 2, 3, 4, 6, 8, 12 and so on.
Index next_count(Index count) { return count + (count % 3 == 0 ? count / 3 : (count + 1) / 2); }

// Estimated cycles, for each thread of a team.
using Loads = std::vector<double>;

double most_of(const Loads& loads) { return *std::max_element(loads.begin(), loads.end()); }
double mean_of(const Loads& loads) {
  return std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(loads.size());
}

// The slowest thread's cycles. The others' count too, since threads share caches and cores.
double rating_of(const Loads& loads) {
  constexpr double kPriceOfWork = 0.5;
  return most_of(loads) + kPriceOfWork * mean_of(loads);
}

// Cuts work that would take each thread `mean` cycles, so that threads with a head start get more.
Shares shares_after(const Loads& before, double mean) {
  Loads sorted = before;
  std::sort(sorted.begin(), sorted.end());
  double total = mean * static_cast<double>(sorted.size()), end = 0;
  for (std::size_t i = 0; i < sorted.size() && (i == 0 || sorted[i] < end); ++i) {
    total += sorted[i];
    end = total / static_cast<double>(i + 1);
  }
  std::vector<double> edges{0};
  for (const double load : before) edges.push_back(edges.back() + std::max(end - load, 0.0));
  const double whole = edges.back();
  for (double& edge : edges) edge /= whole;
  return {edges};
}

struct Rated {
  Sweep sweep;
  double cycles = std::numeric_limits<double>::infinity();
};

class Planner {
 public:
  Planner(const Schedule& schedule, int threads)
      : schedule_(schedule), pass_(*schedule.pass), threads_(threads) {}

  [[nodiscard]] Rated alone(Results makes) const { return best({pass_, makes}, rating_of); }

  // Whether some threads would get nothing, and the others much more for it.
  [[nodiscard]] bool wastes_threads(const Sweep& sweep) const {
    constexpr double kTolerated = 1.3;
    Loads own(threads_);
    for (int index = 0; index < threads_; ++index)
      own[index] = schedule_.cycles(sweep, {index, threads_}, schedule_.rounds - 1);
    return std::count(own.begin(), own.end(), 0) > 0 && most_of(own) > kTolerated * mean_of(own);
  }

  // A sweep for the weight's gradient, and then one for the target. No barrier lies between them,
  // so the second evens out the first, whose tasks may be few and large.
  [[nodiscard]] std::pair<Sweep, Rated> in_turn() const {
    const double second = mean_of(loads(alone({true, false}).sweep));
    const auto with_second = [&](Loads first) {
      const double level = mean_of(first) + second;
      for (double& load : first) load = std::max(load, level);
      return rating_of(first);
    };
    Sweep gradient{pass_, {false, true}}, target{pass_, {true, false}};
    gradient.whole_slices = true;
    gradient = best(gradient, with_second).sweep;
    const Loads first = loads(gradient);
    const auto after_first = [&](Loads both) {
      std::transform(both.begin(), both.end(), first.begin(), both.begin(), std::plus{});
      return rating_of(both);
    };
    const Rated even = best(target, after_first);
    target.shares = shares_after(first, second);
    const Rated uneven = best(target, after_first);
    return {gradient, uneven.cycles < even.cycles ? uneven : even};
  }

 private:
  // Tries the ways to cut `sweep`. `rate` gives the cycles that count, from each thread's.
  template <class Rate>
  [[nodiscard]] Rated best(Sweep sweep, Rate rate) const {
    Rated best{sweep};
    const Results makes = sweep.makes;
    const Index most_parts =
        makes.target || !makes.gradient || pass_.shape.channel_groups > 1 ? 1 : pass_.source_strips;
    for (const Weighing weighing : {Weighing::own, Weighing::shared, Weighing::transient}) {
      if (!allows(makes, weighing)) continue;
      sweep.weighing = weighing;
      // Most calls have the barrier after the shared weights anyway, for a norm or a bias.
      const double barrier = weighing == Weighing::shared ? kBarrierCycles / 4 : 0;
      for (Index lines = 1; lines < 2 * pass_.target_lines; lines *= 2) {
        sweep.slice = std::min(lines * pass_.strips_per_line, pass_.target_strips);
        if (weighing == Weighing::transient && sweep.slice > most_transient_strips()) break;
        sweep.block = block(sweep);
        for (sweep.parts = 1; sweep.parts <= most_parts; sweep.parts = next_count(sweep.parts)) {
          const double found = barrier + rate(loads(sweep));
          if (found < best.cycles) best = {sweep, found};
        }
      }
    }
    if (!can_share_products(makes)) return best;
    sweep.weighing = Weighing::shared;
    sweep.shares_products = true;
    sweep.slice = std::min(kPanelChannels / pass_.lanes, pass_.target_strips);
    sweep.parts = 1;
    sweep.block = block(sweep);
    const double found = kBarrierCycles * static_cast<double>(schedule_.rounds) +
                         kSharedProductsFactor * rate(loads(sweep));
    return found < best.cycles ? Rated{sweep, found} : best;
  }

  [[nodiscard]] bool can_share_products(Results makes) const {
    return schedule_.shares_source && makes.target && !makes.gradient && pass_.transforms() &&
           !skips_padding(pass_.axes);
  }

  [[nodiscard]] bool allows(Results makes, Weighing weighing) const {
    if (weighing == Weighing::own) return true;
    if (weighing == Weighing::shared) return makes.target && threads_ > 1;
    // A sum's terms are then a range of the channels, as they are with the other two.
    return makes.target && !makes.gradient && pass_.links.count() == 1 &&
           pass_.shape.channel_groups == 1 && pass_.source_width() > pass_.terms_per_sum();
  }

  [[nodiscard]] Index most_transient_strips() const {
    const Index strip = 4 * pass_.links.points * pass_.terms_per_sum() * pass_.lanes;
    return std::clamp<Index>(kNearBytes / 2 / strip, std::max<Index>(2, pass_.strips_per_line),
                             kPanelChannels / pass_.lanes);
  }

  [[nodiscard]] Index block(const Sweep& sweep) const {
    if (sweep.makes.gradient) return pass_.patches_per_gradient_block;
    double share = ratio(1, threads_);
    const std::vector<double>& edges = sweep.shares.edges;
    for (std::size_t i = 1; i < edges.size(); ++i) share = std::max(share, edges[i] - edges[i - 1]);
    // No thread needs room for more patches than it gets.
    const Index all = pass_.patches * ceil_div(pass_.target_strips, sweep.slice);
    const Index own = std::lround(std::ceil(share * static_cast<double>(all))) +
                      ceil_div(pass_.patches, schedule_.grouping.groups);
    Index wanted = pass_.patches_per_block;
    if (sweep.weighing == Weighing::transient) {
      wanted = std::max(wanted, kMaxBlockTiles / pass_.largest.tile_count());
    } else if (!sweep.shares_products) {
      wanted = std::min(wanted, cheapest_block(sweep, own));
    }
    return std::min({wanted, own, pass_.patches});
  }

  // A thread's first block finds its scratch memory outside the cache, and every block starts each
  // product and reads its weights. The two costs are least where they are equal, so a thread that
  // has few patches takes them in small blocks.
  [[nodiscard]] Index cheapest_block(const Sweep& sweep, Index own_patches) const {
    constexpr Index kStartCycles = 80, kWeightCycles = 2, kColdLineCycles = 12;
    const Index weights = pass_.links.products * sweep.slice * pass_.source_width();
    const Index of_block = kStartCycles * pass_.links.all_runs().size() + kWeightCycles * weights;
    const Index of_patch = kColdLineCycles * ceil_div(patch_bytes(schedule_, sweep), fused::kLine);
    return std::max<Index>(std::lround(std::sqrt(ratio(own_patches * of_block, of_patch))), 1);
  }

  [[nodiscard]] Loads loads(const Sweep& sweep) const {
    const double shared =
        sweep.weighing == Weighing::shared ? schedule_.weights_cycles({0, 1}) / threads_ : 0;
    const double excess = ratio(scratch_bytes(schedule_, sweep, threads_),
                                std::max(tensor_bytes(pass_), kModestBytes));
    constexpr double kPriceOfMemory = 0.1;
    const Index last = schedule_.rounds - 1;  // which is the largest
    Loads found(threads_);
    for (int index = 0; index < threads_; ++index) {
      const double own = schedule_.cycles(sweep, {index, threads_}, last);
      found[index] = (shared + static_cast<double>(schedule_.rounds) * own) *
                     (1 + kPriceOfMemory * std::max(excess - 1, 0.0));
    }
    return found;
  }

  const Schedule& schedule_;
  const Pass& pass_;
  int threads_;
};

// Gives a schedule its sweeps, and returns its estimated cycles.
double complete(Schedule& schedule, int threads) {
  const Planner planner(schedule, threads);
  const Rated one = planner.alone(schedule.makes);
  double cycles = one.cycles;
  schedule.sweeps = {one.sweep};
  if (schedule.makes.target && schedule.makes.gradient) {
    const auto [gradient, target] = planner.in_turn();
    if (target.cycles < cycles || planner.wastes_threads(one.sweep)) {
      cycles = target.cycles;
      schedule.sweeps = {gradient, target.sweep};
    }
  }
  if (!schedule.shares_source) return cycles;
  const auto reading = [&](Index round) {
    Loads found(threads);
    for (int index = 0; index < threads; ++index)
      found[index] = schedule.source_cycles({index, threads}, round);
    return found;
  };
  schedule.of_weights = shares_after(reading(0), schedule.weights_cycles({0, 1}) / threads);
  const auto rounds = static_cast<double>(schedule.rounds);
  return cycles + rounds * rating_of(reading(schedule.rounds - 1)) +
         (2 * rounds - 1) * kBarrierCycles;
}

}  // namespace

Range Schedule::groups(Index round) const {
  const Index units = makes.gradient ? grouping.chunks : grouping.groups;
  const Range own = Worker{static_cast<int>(round), static_cast<int>(rounds)}.share(units);
  return {grouping.groups * own.begin / units, grouping.groups * own.end / units};
}

Range Schedule::units(const Sweep& sweep, Index round) const {
  if (!sweep.makes.gradient) return groups(round);
  return Worker{static_cast<int>(round), static_cast<int>(rounds)}.share(grouping.chunks);
}

Index Schedule::most_patches() const {
  Index most = 0;
  for (Index round = 0; round < rounds; ++round)
    most = std::max(most, grouping.of_groups(groups(round)).size());
  return most;
}

Range Schedule::weight_items(Worker worker) const {
  return of_weights.of(worker, pass->target_strips * pass->source_vectors());
}

double Schedule::weights_cycles(Worker worker) const {
  return pass->costs.weights *
         ratio(weight_items(worker).size() * pass->source_width(), pass->source_vectors());
}

Range Schedule::source_patches(Worker worker, Index round) const {
  // One thread must add all of a group's terms to its sums.
  if (makes.source_sums) return grouping.of_groups(worker.share(groups(round)));
  return worker.share(grouping.of_groups(groups(round)));
}

double Schedule::reading_cycles() const {
  return pass->costs.source + from_afar * tensors_per_side(*pass) * pass->costs.fetch_source;
}

double Schedule::target_cycles(double results) const {
  const Costs& each = pass->costs;
  return results * each.target + from_afar * tensors_per_side(*pass) * each.fetch_target;
}

double Schedule::source_cycles(Worker worker, Index round) const {
  const Index own = source_patches(worker, round).size();
  return (reading_cycles() + from_afar * pass->costs.reread) *
         ratio(own * pass->source_strips, pass->patches);
}

double Schedule::cycles_by_point(const Sweep& sweep, Worker worker, Index round) const {
  const Costs& each = pass->costs;
  const Index tiles = pass->tiles_in(grouping.of_groups(groups(round))).size();
  double total = 0;
  sweep.for_each_point_task(worker, tiles, [&](const PointTask& task) {
    const auto pairs = static_cast<double>(task.strips.size() * pass->source_width());
    // A point's panels follow one another, and only the first finds its source far away.
    const double reads = 1 + 2 * from_afar * ratio(task.strips.size(), pass->target_strips);
    const double of_tiles =
        each.product * pairs + each.reread * reads * static_cast<double>(pass->source_strips);
    total += ratio(pass->links.count_in(task.runs), pass->links.products) *
             (ratio(task.tiles.size(), pass->tiles) * of_tiles + from_afar * each.fetch * pairs);
  });
  sweep.for_each_task(worker, groups(round), [&](const Task& task) {
    total += ratio(patches(sweep, task.units).size() * task.strips.size(), pass->patches) *
             (target_cycles(1) + 2 * from_afar * each.rewrite);
  });
  return total;
}

double Schedule::cycles(const Sweep& sweep, Worker worker, Index round) const {
  if (sweep.shares_products) return cycles_by_point(sweep, worker, round);
  const Costs& each = pass->costs;
  const double results = sweep.makes.target + sweep.makes.gradient;
  // How often each block fetches its weights from afar. With their gradient they evict each other.
  const Index held = 4 * sweep.slice * sweep.strip() * (sweep.makes.target + sweep.makes.gradient);
  const double fetches = held > kFarBytes ? 2 + 2 * results : held > kNearBytes ? 1 : 0;
  double total = 0;
  Range weighed{};
  sweep.for_each_task(worker, units(sweep, round), [&](const Task& task) {
    const Index own = patches(sweep, task.units).size(), strips = task.strips.size();
    const Index channels = std::min(task.sources.size() * pass->lanes, pass->source_width());
    const auto pairs = static_cast<double>(strips * channels);
    const auto blocks = static_cast<double>(ceil_div(own, sweep.block));
    const double panels = ratio(strips + sweep.panel() - 1, sweep.panel());
    const double source = shares_source ? each.reread * (2 * from_afar + panels) : reading_cycles();
    total += ratio(own, pass->patches) *
             (source * static_cast<double>(task.sources.size()) +
              target_cycles(results) * static_cast<double>(strips) +
              results * each.product * pairs * (strips == 1 ? kOneStripFactor : 1));
    if (sweep.makes.gradient)
      total += each.weights * pairs * static_cast<double>(task.units.size());
    if (sweep.weighing == Weighing::transient) {
      total += kTransientShare * each.weights * pairs * blocks;
      return;
    }
    total += each.fetch * pairs * blocks * results * fetches;
    if (sweep.weighing == Weighing::shared) total += from_afar * each.fetch * pairs;
    if (sweep.makes.target && sweep.weighing == Weighing::own) {
      const Index kept =
          std::min(weighed.end, task.strips.end) - std::max(weighed.begin, task.strips.begin);
      total += each.weights * static_cast<double>((strips - std::max(kept, Index{0})) * channels);
      weighed = task.strips;
    }
  });
  return total;
}

Schedule best_schedule(const Pass& pass, const Grouping& grouping, Results makes, int threads) {
  Schedule own{&pass, grouping, makes, false, 1, {}, {}}, shared = own;
  const double cycles = complete(own, threads);
  const Index units = makes.gradient ? grouping.chunks : grouping.groups;
  const Index bytes = source_bytes(pass) * pass.source_strips * pass.patches;
  const Index room = std::max(threads * kRoundBytesPerThread, kLeastRoundBytes);
  // The threads of a grouped convolution need different parts of the source anyway.
  if (pass.shape.channel_groups > 1 || !(makes.target || makes.gradient) ||
      bytes / units > 2 * room)
    return own;
  shared.shares_source = true;
  shared.rounds = std::min(ceil_div(bytes, room), units);
  return complete(shared, threads) < cycles ? shared : own;
}

}  // namespace mkldnn_bn::dense
