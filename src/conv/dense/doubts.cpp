#include "doubts.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Index kMaxDoubts = 64;  // in a batch
// Vectors of filters in one segment. Fewer are usually in doubt by chance.
constexpr Index kLeastForOverlaps = 4;

}  // namespace

Doubts::Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      overlaps_(pass, kernels, tensors),
      source_(scratch.take(places_in(pass.largest.source) * pass.lanes)),
      target_(scratch.take(places_in(pass.largest.target) * pass.lanes)),
      windows_(scratch.take<Offset>(2 * places_in(pass.largest.target))),
      outputs_(scratch.take<Offset>(2 * places_in(pass.largest.target))),
      doubts_(scratch.take<Doubt>(kMaxDoubts)),
      vectors_(scratch.take(kMaxDoubts * kDoubtVectors * pass.lanes)) {}

Index Doubts::list_pairs(const Patch& patch, Index phase, Index first) const {
  Index end = first;
  for_each_window(pass_, patch, phase, [&](const Window& window) {
    windows_[end] = static_cast<Offset>(window.source * pass_.lanes);
    outputs_[end++] = static_cast<Offset>(window.output * pass_.lanes);
  });
  return end - first;
}

Index Doubts::add(const Batch& batch, const Patch& patch) const {
  const Index lanes = pass_.lanes, first = pass_.first_source(batch.strip);
  tensors_.read_target(patch, {batch.strip, batch.strip + 1}, {target_, 0});
  const Offsets windows{windows_, list_pairs(patch, batch.phase, 0)};
  Index left = 0;
  Range channels{};  // that `source_` holds
  for (Index i = 0; i < batch.count; ++i) {
    const Doubt doubt = doubts_[i];
    if (doubt.channel >= channels.end) {
      const Index strip = doubt.channel / lanes;
      tensors_.read_source(patch, {first + strip, first + strip + 1}, {source_, 0});
      channels = {strip * lanes, (strip + 1) * lanes};
    }
    const float* values = source_ + pass_.direct_links.slots_of_taps[doubt.tap] * lanes +
                          (doubt.channel - channels.begin);
    if (kernels_.correlate({values, windows, target_, outputs_}, doubt.vectors)) {
      doubts_[left++] = doubt;
    }
  }
  return left;
}

Index Doubts::sum(Batch batch, Range patches) const {
  const auto clear_sums = [&] {
    for (Index i = 0; i < batch.count; ++i) {
      std::fill_n(doubts_[i].vectors + kSum * pass_.lanes, 2 * pass_.lanes, 0.F);
    }
  };
  // A few tiles from the middle of a patch are usually enough.
  constexpr Index kFewTiles = 4;
  const Patch first = pass_.patch(patches.begin);
  std::array<Span, 3> middle = first.spans;
  for (std::size_t i = 0; i < middle.size(); ++i) {
    const Index tiles = std::min(middle[i].tiles, i == 2 ? kFewTiles : 1);
    middle[i].first += (middle[i].tiles - tiles) / 2;
    middle[i].tiles = tiles;
  }
  clear_sums();
  batch.count = add(batch, pass_.patch_of(first.image, middle));
  clear_sums();
  for (Index index = patches.begin; batch.count > 0 && index < patches.end; ++index) {
    batch.count = add(batch, pass_.patch(index));
  }
  return batch.count;
}

void Doubts::mend(const Batch& batch, Range patches, Rounding& rounding) const {
  if (batch.count == 0 || rounding.is_given_up()) return;
  const Index lanes = pass_.lanes, count = sum(batch, patches);
  for (const Doubt* doubt = doubts_; doubt != doubts_ + count; ++doubt) {
    bool has_products = false;
    for (Index lane = 0; lane < lanes; ++lane) {
      if (doubt->vectors[kOpenScale * lanes + lane] == 0) continue;
      doubt->values[lane] = doubt->vectors[kSum * lanes + lane];
      has_products |= doubt->values[lane] != 0;
    }
    // Whether a tap without products comes here depends on the threads, so it must not count.
    if (has_products) rounding.note_direct_sum(patches.size());
  }
}

template <class Visit>
void Doubts::for_each_scaled_tap(const Segment& segment, Range links, Visit visit) const {
  const Index lanes = pass_.lanes;
  const auto visit_strip = [&](const Link& link, Range channels, const float* scales) {
    if (kernels_.spread(scales, channels.size() * lanes).largest == 0) return;
    for (Index channel = channels.begin; channel < channels.end; ++channel, scales += lanes) {
      if (std::all_of(scales, scales + lanes, [](float s) { return s == 0; })) continue;
      for (const Index tap : link.taps) {
        if (tap != kAbsent) visit(tap, channel, scales);
      }
    }
  };
  const auto [begin, end] = segment.channels;
  for (Index first = begin; first < end; first += lanes) {
    for (Index link = links.begin; link < links.end; ++link) {
      visit_strip(pass_.links.all[link], {first, std::min(first + lanes, end)},
                  segment.scales.data + link * segment.scales.link + (first - begin) * lanes);
    }
  }
}

void Doubts::settle(const Segment& segment, const Weights& weights, Rounding& rounding) {
  const auto [_, in_doubt, strip, channels, patches] = segment;
  const Index lanes = pass_.lanes, spare = places_in(pass_.largest.target);
  const bool has_overlaps =
      in_doubt >= kLeastForOverlaps && overlaps_.read(patches, strip, channels, source_, target_);
  Batch batch{strip, 0, 0};
  Offsets windows{windows_ + spare, 0};

  const auto examine = [&](Index tap, Index channel, const float* scales) {
    float* values = weights.tap(tap, channel - segment.channels.begin, segment.channels.size());
    const Lanes small = kernels_.small_lanes(values, scales);
    if (small == 0) return;
    const Lanes open =
        has_overlaps ? overlaps_.of(tap, channel, small, windows, outputs_ + spare) : small;
    for (Lanes zero = small & ~open; zero != 0; zero &= zero - 1) values[__builtin_ctz(zero)] = 0;
    if (open == 0) return;
    float* vectors = vectors_ + batch.count * kDoubtVectors * lanes;
    for (Index lane = 0; lane < lanes; ++lane) {
      vectors[kOpenScale * lanes + lane] = (open >> lane & 1U) != 0 ? scales[lane] : 0;
    }
    doubts_[batch.count++] = {tap, channel, values, vectors};
    if (batch.count < kMaxDoubts) return;
    mend(batch, segment.patches, rounding);
    batch.count = 0;
  };

  const std::vector<Link>& links = pass_.links.all;
  for (auto begin = links.begin(), end = begin; begin != links.end(); begin = end) {
    batch = {strip, begin->phase, 0};
    end = std::find_if(begin, links.end(), [&](const Link& l) { return l.phase != batch.phase; });
    if (has_overlaps) windows.count = list_pairs(pass_.largest, batch.phase, spare);
    for_each_scaled_tap(segment, {begin - links.begin(), end - links.begin()}, examine);
    mend(batch, patches, rounding);
  }
}

}  // namespace mkldnn_bn::dense
