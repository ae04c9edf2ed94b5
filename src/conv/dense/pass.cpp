#include "pass.h"

#include <limits>

#include "base/dispatch.h"
#include "fused/io.h"

namespace mkldnn_bn::dense {
namespace {

// An item is one strip of a patch.
constexpr Index kItems = 768;       // six for each of 128 threads
constexpr Index kLeastItems = 128;  // even if a patch then has too little work
// But an item is not worth a thread with fewer multiplications of vectors, or direct tiles.
constexpr Index kItemProducts = 6000, kLeastDirectTiles = 16;
// Each weight must serve enough tiles to pay for bringing it from the third-level cache, even if
// the block then does not fit the second. That takes fewer where a tile has many points.
constexpr Index kMinBlockTiles = 96, kMinTransformedBlockTiles = 48;
// A narrow layer's weights stay in the second-level cache, so its block need only pay for starting
// each point's product. It grows beyond that as long as its points are no more than this.
constexpr Index kMinNarrowBlockTiles = 32, kSmallBlockBytes = Index{160} << 10;
// The widest layers take fewer tiles too, or many threads' blocks would need too much memory.
constexpr Index kMaxBlockBytes = Index{2400} << 10, kFewestTiles = 24;
// One plane of a ring that is transformed, which passes through the first-level cache.
constexpr Index kRingPositions = 1024;
// The multiplications of vectors that pay for working out a patch, and the positions that pay for
// starting to read or write each of its strips.
constexpr Index kAmpleProducts = 24000, kAmplePositions = 256;
// A team cuts a shared source by patches. To leave it this many, they shrink to a scant size.
constexpr Index kLeastPatches = 40, kScantPositions = 48;
// What it costs to start a run of positions, in positions. In NCHW a run is transposed in squares.
constexpr Index kRunCost = 2, kPlanarRunCost = 16;
constexpr double kPatchCost = 32;  // the same for a whole patch
// Threads share out the weight's gradient in squares of a panel's channels on each side, since with
// fewer they would mostly repeat each other's transforms. Each chunk makes more squares, but
// storing its part costs as much as the products of about 15 tiles. So the more squares there are,
// the more work a chunk must have, counted in such tiles.
struct Chunking {
  Index squares;
  double tiles;
};
constexpr Chunking kChunkings[] = {{8, 96}, {40, 192}, {128, 768}};
// A narrow layer mostly waits for its tensors. It reads them only once if each thread makes
// both gradients of its chunks, which needs several chunks for each thread. So the work around its
// products is worth further chunks.
constexpr Index kMostNarrowChunks = 384;
constexpr double kNarrowChunkTiles = 256;
// Of all the chunks' parts.
constexpr Index kChunksBytes = Index{16} << 20;

constexpr Index kSegmentTaps = 512;  // over all the channels of a segment

template <class Of>
Index product_over(const Axes& axes, Of of) {
  return of(axes[0]) * of(axes[1]) * of(axes[2]);
}

// One way to cut an axis.
struct Option {
  Cut cut;
  Index together;
  Index ring;   // positions, on the side that has more
  double cost;  // of reading and transforming the whole axis
};

// The products of an axis that skips padding, when it is cut into spans of one tile.
Index products_of(const Axis& axis) {
  Index products = 0;
  for (Span span{0, 1, 0}; span.first < axis.tiles(); ++span.first) {
    for (span.lattice = 0; span.lattice < axis.lattices; span.lattice += axis.together) {
      for (const Term& term : axis.terms) {
        products += axis.seeing(span, axis.slot(term)).size() > 0 ? axis.together : 0;
      }
    }
  }
  return products;
}

std::vector<Option> options_for(Axis axis, bool skips_padding, Index most, Index grain,
                                Index run_cost) {
  constexpr Index kProductCost = 16;  // in positions
  const bool skips = skips_padding && axis.skips_padding();
  std::vector<Option> options;
  const Index grains = ceil_div(axis.tiles(), grain);
  for (axis.together = 1; axis.together <= std::min(axis.lattices, most); ++axis.together) {
    if (axis.lattices % axis.together != 0) continue;
    const Index longest = skips ? 1 : std::clamp(most / axis.together / grain, Index{1}, grains);
    for (Index size = 1; size <= longest; ++size) {
      const Index parts = ceil_div(grains, size), tiles = std::min(size * grain, axis.tiles());
      if (ceil_div(grains, parts) != size) continue;
      const Line source = axis.source_line({0, tiles, 0}), target = axis.target_line({0, tiles, 0});
      const Index cost =
          parts * (source.length() + source.runs() * run_cost) * (axis.lattices / axis.together) +
          (skips ? kProductCost * products_of(axis) : 0);
      // Parts that are unlike leave some threads waiting.
      const double unevenness =
          static_cast<double>(parts * tiles) / static_cast<double>(axis.tiles());
      options.push_back({{parts, grain, tiles},
                         axis.together,
                         std::max(source.length(), target.length()),
                         static_cast<double>(cost) * unevenness * unevenness});
    }
  }
  return options;
}

Axes direct_axes(const Axes& axes) { return {axes[0], axes[1].direct(), axes[2].direct()}; }

}  // namespace

Pass::Pass(const Convolution& convolution, const Axes& chosen, const fused::Image& image,
           WeightLayout weight, bool backward)
    : shape(convolution),
      weight(weight),
      backward(backward),
      lanes(simd::lanes()),
      source_strips(ceil_div(shape.source_channels, lanes)),
      target_strips(ceil_div(shape.target_channels, lanes)),
      separate_groups(shape.has_separate_groups() ? shape.channel_groups : 1),
      strips_per_line(fused::strips_per_line(image, lanes)),
      target_lines(ceil_div(target_strips, strips_per_line)),
      axes(chosen),
      tiles(shape.batch * product_over(axes, [](const Axis& a) { return a.tiles() * a.lattices; })),
      phases(product_over(axes, [](const Axis& a) { return a.phases; })),
      block_tiles(choose_block_tiles(image.planar)),
      cuts(choose_cuts(image.planar)),
      largest(patch_of(0, {{{0, cuts[0].tiles, 0}, {0, cuts[1].tiles, 0}, {0, cuts[2].tiles, 0}}})),
      slots{axes[0].slots(cuts[0].tiles), axes[1].slots(cuts[1].tiles),
            axes[2].slots(cuts[2].tiles)},
      patches(shape.batch * parts(0) * parts(1) * parts(2)),
      patches_per_block(std::min(transforms()
                                     ? ceil_div(block_tiles, largest.tile_count())
                                     : std::max(block_tiles / largest.tile_count(), Index{1}),
                                 patches)),
      patches_per_gradient_block(std::min(choose_gradient_block(), patches)),
      segment(
          std::min(round_up(std::max(kSegmentTaps / weight.taps, kPanelChannels), kPanelChannels),
                   round_up(source_width(), lanes))),
      links(axes, {slots[1] * slots[2], slots[2], 1}),
      direct_links(direct_axes(axes), {largest.source[1].length() * largest.source[2].length(),
                                       largest.source[2].length(), 1}),
      has_empty_windows(transforms() &&
                        std::any_of(axes.begin(), axes.end(),
                                    [](const Axis& a) { return a.has_empty_windows(); })),
      costs(costs_of(shape, axes)) {}

// A wide source fits no cache anyway, so it is shared or cut into parts, and whole sums cost less.
// A narrow layer's chunks are short, so a large block would mostly meet cold scratch memory. But a
// tile along one axis has so few points that a long block stays small.
Index Pass::choose_gradient_block() const {
  constexpr Index kWide = 256;
  // Under a large filter, a patch holds many more tiles of the source than of the target.
  const Index held = slots[0] * slots[1] * slots[2];
  if (!transforms()) {
    if (!has_narrow_source()) return patches_per_block;
    return std::clamp(kMaxBlockBytes / (4 * held * lanes), Index{1}, patches_per_block);
  }
  if (source_width() >= kWide)
    return std::max(tiles_per_sum() / largest.tile_count(), patches_per_block);
  const Index usual = std::max(source_width(), target_width()) > kPanelChannels
                          ? patches_per_block
                          : std::max(kMinNarrowBlockTiles / largest.tile_count(), Index{1});
  if (!axes[1].is_direct() && !axes[2].is_direct()) return usual;
  return std::max(kTransformedTermsPerSum / held, usual);
}

Index Pass::choose_block_tiles(bool planar) const {
  const Index count = product_over(axes, [](const Axis& a) { return points(a.algorithm()); });
  const Index views = product_over(axes, [](const Axis& a) { return a.views; });
  const Index channels =
      views * task_sources() * lanes + phases * std::min(task_targets() * lanes, kPanelChannels);
  const Index tile_bytes = 4 * count * channels;
  if (transforms()) {
    const Index wanted =
        channels <= kPanelChannels ? kMinNarrowBlockTiles : kMinTransformedBlockTiles;
    const Index least = std::clamp(kMaxBlockBytes / tile_bytes, kFewestTiles, wanted);
    return std::clamp(kSmallBlockBytes / tile_bytes, least, kMaxBlockTiles);
  }
  // In NCHW, a long patch reads each channel in long runs. With few channels, a short one would not
  // repay working it out.
  if ((planar || channels <= kPanelChannels) && views == 1) return kMaxBlockTiles;
  return std::max(std::min(kBlockBytes / tile_bytes, kMinBlockTiles),
                  kMinBlockTiles / std::min(views, Index{4}));
}

// A narrow source has so few products that one patch may be longer than a usual block. Packed, it
// should stay small, and even in whole vectors it must fit the cache.
Index Pass::most_narrow_tiles() const {
  const Index views = product_over(axes, [](const Axis& a) { return a.views; });
  const Index targets = phases * std::min(target_strips * lanes, kPanelChannels);
  return std::min(kSmallBlockBytes / (4 * (views * shape.source_channels + targets)),
                  kBlockBytes / (4 * (views * lanes + targets)));
}

// Large patches spread the cost of starting each, but many threads need many.
Index Pass::most_patch_tiles() const {
  const Index terms = product_over(axes, [](const Axis& a) {
    return static_cast<Index>(a.terms.size()) * points(a.algorithm());
  });
  const Index products = terms * source_width();  // of one tile and one strip
  const Index positions = axes[1].algorithm().tile * axes[2].algorithm().tile;
  const Index ample =
      std::max(kAmpleProducts / (products * task_targets()), kAmplePositions / positions);
  const Index wanted =
      std::max(std::min(ample, tiles / kLeastPatches), kScantPositions / positions);
  const Index least = transforms() ? ceil_div(kItemProducts, products) : kLeastDirectTiles;
  return std::min(std::max({tiles * target_strips / kItems,
                            std::min(wanted, tiles * target_lines / kLeastItems), least}),
                  std::max(block_tiles, has_narrow_source() ? most_narrow_tiles() : 0));
}

// The patches that read the least.
std::array<Cut, 3> Pass::choose_cuts(bool planar) {
  const Index most = most_patch_tiles();
  const bool skips = skips_padding(axes);
  const bool in_squares = planar && axes[2].is_direct() && axes[2].lattices == 1;
  const std::vector<Option> all_rows = options_for(axes[1], skips, most, 1, 0);
  const std::vector<Option> all_columns =
      options_for(axes[2], skips, most, in_squares ? lanes : 1, planar ? kPlanarRunCost : kRunCost);
  std::array<Option, 3> best{};
  double least = std::numeric_limits<double>::infinity();
  for (const Option& planes : options_for(axes[0], skips, most, 1, 0)) {
    for (const Option& rows : all_rows) {
      for (const Option& columns : all_columns) {
        const Index size = planes.cut.tiles * planes.together * rows.cut.tiles * rows.together *
                           columns.cut.tiles * columns.together;
        const bool fits =
            size <= most && (!transforms() || rows.ring * columns.ring <= kRingPositions);
        const auto ring = static_cast<double>(planes.ring * rows.ring * columns.ring);
        const double cost = planes.cost * rows.cost * columns.cost * (1 + kPatchCost / ring);
        // The first is the smallest, and serves if none fits.
        if (best[0].together == 0 || (fits && cost < least)) {
          least = cost;
          best = {planes, rows, columns};
        }
      }
    }
  }
  for (std::size_t i = 0; i < axes.size(); ++i) axes[i].together = best[i].together;
  return {best[0].cut, best[1].cut, best[2].cut};
}

Patch Pass::patch_of(Index image, const std::array<Span, 3>& spans) const {
  Patch patch{image, spans, {}, {}, {}};
  for (std::size_t i = 0; i < axes.size(); ++i) {
    patch.source[i] = axes[i].source_line(spans[i]);
    patch.target[i] = axes[i].target_line(spans[i]);
    patch.tiles[i] = spans[i].tiles * axes[i].together;
  }
  return patch;
}

Patch Pass::patch(Index index) const {
  std::array<Span, 3> spans{};
  for (std::size_t i = axes.size(); i-- > 0;) {
    const Axis& axis = axes[i];
    const Cut& cut = cuts[i];
    spans[i] = {0, cut.tiles, 0};
    if (parts(i) == 1) continue;
    const Index sets = axis.lattices / axis.together, tiles = axis.tiles();
    const Index part = index / sets % cut.parts;
    const auto edge = [&](Index at) {
      return std::min(ceil_div(tiles, cut.grain) * at / cut.parts * cut.grain, tiles);
    };
    spans[i] = {edge(part), edge(part + 1) - edge(part), index % sets * axis.together};
    index /= sets * cut.parts;
  }
  return patch_of(index, spans);
}

Index Pass::tiles_before(const Patch& patch) const {
  Index before = patch.image, own = 1;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Span& span = patch.spans[i];
    before = (before * axes[i].tiles() + own * span.first) * axes[i].lattices +
             own * span.lattice * span.tiles;
    own *= patch.tiles[i];
  }
  return before;
}

Grouping Pass::grouping(bool per_sample) const {
  const Index wanted = std::min(patches, ceil_div(kItems, target_lines));
  const Index pieces =
      transforms() ? product_over(axes, [](const Axis& a) { return a.pieces; }) : 1;
  const Index squares = separate_groups * ceil_div(task_targets() * lanes, kPanelChannels) *
                        ceil_div(source_width() * pieces, kPanelChannels);
  // Moves and transforms count twice, since they wait for memory and the products do not.
  const auto times = [](double cost, Index count) { return cost * static_cast<double>(count); };
  const double around = times(costs.source, source_strips) + times(costs.target, target_strips);
  const double products = times(costs.product, target_strips * source_width());
  const double work_around = times(2 * around / std::max(products, 1.0), tiles);
  const double work = static_cast<double>(tiles) + work_around;
  const auto narrow = static_cast<Index>(work_around / kNarrowChunkTiles);
  Index worthwhile = std::clamp(narrow, Index{1}, kMostNarrowChunks);
  for (const Chunking& each : kChunkings) {
    const auto enough = static_cast<double>(ceil_div(each.squares, squares));
    worthwhile = std::max(worthwhile, static_cast<Index>(std::min(enough, work / each.tiles)));
  }
  const Index chunks = std::min({worthwhile, wanted, 1 + kChunksBytes / (4 * weight.size())});
  // Groups of one or two patches would be too unlike.
  const Index groups = patches < 3 * wanted ? patches : wanted / chunks * chunks;
  return {
      patches,
      per_sample ? fused::groups_per_sample(groups, shape.batch, patches / shape.batch) : groups,
      chunks};
}

}  // namespace mkldnn_bn::dense
