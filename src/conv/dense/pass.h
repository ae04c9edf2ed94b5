// One direction of a dense convolution, and how it is cut into patches.
//
// A pass convolves a source into a target: the input into the output, or the output's gradient
// into the input's. The target is cut into patches of tiles. Sums over positions are kept for each
// group of patches, and the weight's gradient for each chunk of groups. All three follow from the
// shape alone, so the results have the same bits on any number of threads.
#pragma once

#include "choice.h"
#include "fused/stage.h"
#include "links.h"

namespace mkldnn_bn::dense {

// The target's channels whose products are made together.
constexpr Index kPanelChannels = 64;
// A block's points should fit the second-level cache, beside the weights that stream past them.
constexpr Index kBlockBytes = Index{768} << 10;
// More would push a panel's sums out of the first-level cache between two runs of terms. Only
// a narrow source, which has few terms, takes more.
constexpr Index kMaxBlockTiles = 192;

// Some tiles of one sample of the target, and the lines of the rings that hold them.
struct Patch {
  Index image;
  std::array<Span, 3> spans;
  std::array<Line, 3> source;
  std::array<Line, 3> target;
  std::array<Index, 3> tiles;  // with those of every lattice

  [[nodiscard]] Index tile_count() const { return tiles[0] * tiles[1] * tiles[2]; }
};

// How an axis is cut among the patches.
struct Cut {
  Index parts;  // of its tiles
  Index grain;  // a part starts at a multiple of this many
  Index tiles;  // of the largest part
};

// The groups and chunks of one call.
struct Grouping {
  Index patches;
  Index groups;
  Index chunks;

  [[nodiscard]] Index group_of(Index patch) const { return ((patch + 1) * groups - 1) / patches; }
  [[nodiscard]] Range of_groups(Range some) const {
    return {patches * some.begin / groups, patches * some.end / groups};
  }
  [[nodiscard]] Range of_chunks(Range some) const {
    return of_groups({groups * some.begin / chunks, groups * some.end / chunks});
  }
};

// How the weight lies: as [outer][inner][tap], or in channels-last as [outer][tap][inner].
struct WeightLayout {
  Index outer;
  Index inner;
  Index taps;
  bool channels_last;
  Index groups;  // which divide the outer channels among them

  [[nodiscard]] Index size() const { return outer * inner * taps; }
  [[nodiscard]] Index inner_step() const { return channels_last ? 1 : taps; }
  [[nodiscard]] Index tap_step() const { return channels_last ? inner : 1; }
};

class Pass {
 public:
  // `image` is planar if the source or the target is.
  Pass(const Convolution& convolution, const Axes& axes, const fused::Image& image,
       WeightLayout weight, bool backward);

  [[nodiscard]] Patch patch(Index index) const;
  [[nodiscard]] Patch patch_of(Index image, const std::array<Span, 3>& spans) const;
  // These count the tiles patch by patch.
  [[nodiscard]] Index tiles_before(const Patch& patch) const;
  [[nodiscard]] Range tiles_in(Range some_patches) const {
    return {tiles_before(patch(some_patches.begin)), tiles_before(patch(some_patches.end))};
  }
  // With `per_sample`, no group spans two samples.
  [[nodiscard]] Grouping grouping(bool per_sample) const;
  [[nodiscard]] bool transforms() const { return !axes[1].is_direct() || !axes[2].is_direct(); }
  // Whether it is direct, and its source's channels do not fill a vector.
  [[nodiscard]] bool has_narrow_source() const {
    return !transforms() && shape.source_channels < lanes;
  }
  // After a spike, every further term rounds at the spike's size. Nine points magnify that
  // twice as much as eight, which a sum of a quarter the length makes up for.
  [[nodiscard]] Index terms_per_sum() const {
    if (!transforms()) return kTermsPerSum;
    return most_points() == kMaxPoints ? kShortestSum : kTransformedTermsPerSum;
  }
  // The terms of the weight's gradient may be a spike and then a flat background, whose roundings
  // all go one way. So its sums are shorter, most of all where the transform magnifies most.
  [[nodiscard]] Index tiles_per_sum() const {
    if (!transforms()) return kTermsPerSum;
    return most_points() > kMaxPointsOnTwoAxes ? kShortestSum : 2 * kShortestSum;
  }
  template <class Visit>
  void for_each_segment(Range channels, Visit visit) const {
    for (Index first = channels.begin; first < channels.end; first += segment) {
      visit(Range{first, std::min(first + segment, channels.end)});
    }
  }
  // The channels of one group.
  [[nodiscard]] Index source_width() const { return shape.source_channels / shape.channel_groups; }
  [[nodiscard]] Index target_width() const { return shape.target_channels / shape.channel_groups; }
  [[nodiscard]] Index source_vectors() const { return ceil_div(source_width(), lanes); }
  // The most strips that one task has on each side.
  [[nodiscard]] Index task_sources() const { return source_strips / separate_groups; }
  [[nodiscard]] Index task_targets() const { return target_strips / separate_groups; }
  // The first strip of the source that the tasks of a strip of the target may read.
  [[nodiscard]] Index first_source(Index strip) const {
    return strip / task_targets() * task_sources();
  }

  const Convolution shape;
  const WeightLayout weight;
  const bool backward;
  const Index lanes;
  const Index source_strips;
  const Index target_strips;
  const Index separate_groups;  // no task spans two. It is 1 if groups share their strips.
  const Index strips_per_line;  // of the cache, which one thread writes
  const Index target_lines;
  Axes axes;
  const Index tiles;
  const Index phases;
  const Index block_tiles;  // about how many go through the products together
  const std::array<Cut, 3> cuts;
  const Patch largest;               // in its sizes
  const std::array<Index, 3> slots;  // that a patch has room for
  const Index patches;
  const Index patches_per_block;
  // Those whose part of the weight's gradient is summed in registers.
  const Index patches_per_gradient_block;
  // The source channels whose weights pass through the cache together, on their way to or from the
  // points.
  const Index segment;
  const Links links;
  const Links direct_links;  // on the source's ring, as it is before the transform
  const bool has_empty_windows;
  const Costs costs;

 private:
  [[nodiscard]] Index most_points() const {
    return std::max(points(axes[1].algorithm()), points(axes[2].algorithm()));
  }
  [[nodiscard]] Index choose_block_tiles(bool planar) const;
  [[nodiscard]] Index choose_gradient_block() const;
  [[nodiscard]] Index most_narrow_tiles() const;
  [[nodiscard]] Index most_patch_tiles() const;
  [[nodiscard]] std::array<Cut, 3> choose_cuts(bool planar);
  [[nodiscard]] Index parts(std::size_t axis) const {
    return cuts[axis].parts * axes[axis].lattices / axes[axis].together;
  }
};

}  // namespace mkldnn_bn::dense
