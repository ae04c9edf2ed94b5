#include "choice.h"

#include <functional>
#include <limits>

namespace mkldnn_bn::dense {
namespace {

// In cycles, each for one vector.
constexpr double kMultiplyAdd = 0.55;
constexpr double kStoreSum = 1.5;     // for each point, after a product
constexpr double kMove = 5;           // between a tensor and a ring
constexpr double kTransform = 3;      // for each point of a tile
constexpr double kCheckLocality = 2;  // for each position of the source
constexpr double kPrepareWeight = 8;  // for each of its points
constexpr double kFetch = 1;          // what the products cannot hide
constexpr double kFetchTensor = 2;    // the same for a tensor, which may not fit the caches

// What one sample and one channel come to. Each is a product over the axes.
struct Counts {
  double products = 1;
  double weights = 1;  // at their points
  double source_points = 1;
  double target_points = 1;
  double positions = 1;  // of the source's rings

  void multiply_by(const Axis& axis, bool skips_padding) {
    const Index count = points(axis.algorithm());
    Index reached = 0;
    for (const Term& term : axis.terms) {
      for (Index point = 0; point < count; ++point) reached += term.reaches(point, count);
    }
    const bool skips = skips_padding && axis.skips_padding();
    products *=
        static_cast<double>(skips ? axis.visible_pairs() : axis.tiles() * axis.lattices * reached);
    weights *= static_cast<double>(reached);
    source_points *= static_cast<double>(axis.slots(axis.tiles()) * axis.lattices * count);
    target_points *= static_cast<double>(axis.tiles() * axis.lattices * axis.phases * count);
    positions *=
        static_cast<double>(axis.source_line({0, axis.tiles(), 0}).length() * axis.lattices);
  }
};

// A strip that holds several groups' channels goes through a product for each.
Index product_strips(const Convolution& c, Index lanes) {
  const Index width = c.target_channels / c.channel_groups;
  Index strips = 0;
  for (Index first = 0; first < c.target_channels; first += width) {
    strips += ceil_div(first + width, lanes) - first / lanes;
  }
  return strips;
}

double cycles(const Convolution& c, Index lanes, const Costs& each) {
  const auto sources = static_cast<double>(ceil_div(c.source_channels, lanes));
  const auto targets = static_cast<double>(ceil_div(c.target_channels, lanes));
  const auto strips = static_cast<double>(product_strips(c, lanes));
  const auto width = static_cast<double>(c.source_channels) / static_cast<double>(c.channel_groups);
  return each.source * sources + each.target * targets +
         (each.product * strips + each.weights * targets) * width;
}

std::vector<Axis> candidates(const Slide& slide, bool may_transform, bool whole_runs) {
  std::vector<Axis> found;
  for (std::size_t algorithm = 0; algorithm < (may_transform ? kAlgorithms.size() : 1);
       ++algorithm) {
    for (const bool shifted : {false, true}) {
      Axis axis(slide, {algorithm, true, shifted}, whole_runs);
      // The most points round twice as much as one fewer, which only a long filter repays.
      if (points(axis.algorithm()) == kMaxPoints && axis.pieces == 1) continue;
      if (axis.fits() && (axis.is_direct() || axis.keeps_order()) && (!shifted || axis.phases > 1))
        found.push_back(std::move(axis));
    }
  }
  return found;
}

}  // namespace

Costs costs_of(const Convolution& c, const Axes& axes) {
  Counts n;
  double outputs = 1;
  for (const Axis& axis : axes) {
    n.multiply_by(axis, skips_padding(axes));
    outputs *= static_cast<double>(axis.slide.target);
  }
  const auto batch = static_cast<double>(c.batch);
  const double transform = axes[1].is_direct() && axes[2].is_direct() ? 0 : kTransform;
  return {batch * (n.positions * (kMove + (transform > 0 ? kCheckLocality : 0)) +
                   n.source_points * transform),
          batch * n.source_points * kFetch,
          batch * (outputs * kMove + n.target_points * (kStoreSum + transform)),
          batch * n.target_points * kFetch,
          batch * n.products * kMultiplyAdd,
          n.weights * kPrepareWeight,
          n.weights * kFetch,
          batch * n.positions * kFetchTensor,
          batch * outputs * kFetchTensor};
}

Chosen choose(const Convolution& c, Index lanes, double handicap) {
  // The check of locality knows no holes, and cannot tell the lanes of a strip apart. A third
  // transformed axis would round too much.
  bool may_transform = (c.channel_groups == 1 || c.has_separate_groups()) &&
                       handicap < std::numeric_limits<double>::infinity();
  for (const Slide& slide : c.slides) may_transform &= !Axis(slide, {}, false).has_holes;
  const std::vector<Axis> all_rows = candidates(c.slides[1], may_transform, false);
  const std::vector<Axis> all_columns = candidates(c.slides[2], may_transform, true);

  Chosen best{plain_axes(c), 0};
  double least = std::numeric_limits<double>::infinity();
  for (const Axis& planes : candidates(c.slides[0], false, false)) {
    for (const Axis& rows : all_rows) {
      for (const Axis& columns : all_columns) {
        const auto [fewer, more] =
            std::minmax({points(rows.algorithm()), points(columns.algorithm())});
        if (fewer > 1 && more > kMaxPointsOnTwoAxes) continue;
        const Axes axes{planes, rows, columns};
        // The check of locality looks at a direct axis too.
        if (more > 1 && !std::all_of(axes.begin(), axes.end(), std::mem_fn(&Axis::keeps_order)))
          continue;
        const double cost = cycles(c, lanes, costs_of(c, axes));
        if (const double counted = more > 1 ? cost * handicap : cost; counted < least) {
          least = counted;
          best = {axes, cost};
        }
      }
    }
  }
  return best;
}

Axes plain_axes(const Convolution& c) {
  constexpr Method method{kDirect, false, false};
  return {Axis(c.slides[0], method, false), Axis(c.slides[1], method, false),
          Axis(c.slides[2], method, true)};
}

}  // namespace mkldnn_bn::dense
