#include "doubts.h"

#include <cmath>

namespace mkldnn_bn::dense {
namespace {

constexpr Index kMaxDoubts = 256;  // in a batch

}  // namespace

Doubts::Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      source_(scratch.take(places_in(pass.largest.source) * pass.lanes)),
      target_(scratch.take(places_in(pass.largest.target) * pass.lanes)),
      windows_(scratch.take<Offset>(places_in(pass.largest.target))),
      outputs_(scratch.take<Offset>(places_in(pass.largest.target))),
      doubts_(scratch.take<Doubt>(kMaxDoubts)),
      sums_(scratch.take(kMaxDoubts * 3 * pass.lanes)),
      in_doubt_(scratch.take(pass.lanes)) {}

Index Doubts::list_pairs(const Patch& patch, Index phase) const {
  Index count = 0;
  for_each_window(pass_, patch, phase, [&](const Window& window) {
    windows_[count] = static_cast<Offset>(window.source * pass_.lanes);
    outputs_[count++] = static_cast<Offset>(window.output * pass_.lanes);
  });
  return kernels_.drop_zeros(target_, in_doubt_, outputs_, windows_, count);
}

Index Doubts::add(const Batch& batch, const Patch& patch) const {
  const Index lanes = pass_.lanes;
  tensors_.read_target(patch, {batch.strip, batch.strip + 1}, {target_, 0});
  const Offsets windows{windows_, list_pairs(patch, batch.phase)};
  if (windows.count == 0) return batch.count;
  Index left = 0;
  Range channels{};  // that `source_` holds
  for (Index i = 0; i < batch.count; ++i) {
    const Doubt doubt = doubts_[i];
    if (doubt.channel >= channels.end) {
      const Index strip = doubt.channel / lanes;
      tensors_.read_source(patch, {strip, strip + 1}, {source_, 0});
      channels = {strip * lanes, (strip + 1) * lanes};
    }
    const float* values = source_ + pass_.direct_links.slots_of_taps[doubt.tap] * lanes +
                          (doubt.channel - channels.begin);
    if (kernels_.correlate({values, windows, target_, outputs_}, doubt.scales, doubt.sums)) {
      doubts_[left++] = doubt;
    }
  }
  return left;
}

Index Doubts::sum(Batch batch, Range patches) const {
  const Index lanes = pass_.lanes;
  const auto start = [&] {
    std::fill_n(in_doubt_, lanes, 0.F);
    for (Index i = 0; i < batch.count; ++i) {
      std::fill_n(doubts_[i].sums, 2 * lanes, 0.F);
      for (Index lane = 0; lane < lanes; ++lane) in_doubt_[lane] += doubts_[i].scales[lane];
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
  start();
  batch.count = add(batch, pass_.patch_of(first.image, middle));
  start();
  for (Index index = patches.begin; batch.count > 0 && index < patches.end; ++index) {
    batch.count = add(batch, pass_.patch(index));
  }
  return batch.count;
}

void Doubts::settle(Points scales, Index strip, Range channels, Range patches,
                    const Weights& weights, Rounding& rounding) const {
  const Index lanes = pass_.lanes;
  Batch batch{strip, 0, 0};
  const auto mend = [&] {
    const Index count = batch.count > 0 && !rounding.is_given_up() ? sum(batch, patches) : 0;
    if (count > 0) rounding.note_direct_sums(count * patches.size());
    for (const Doubt* doubt = doubts_; doubt != doubts_ + count; ++doubt) {
      float* values = weights.tap(doubt->tap, doubt->channel - channels.begin, channels.size());
      for (Index lane = 0; lane < lanes; ++lane) {
        if (doubt->scales[lane] > 0 && doubt->sums[lanes + lane] < kHarmless * kHarmless) {
          values[lane] = doubt->sums[lane];
        }
      }
    }
    batch.count = 0;
  };
  const auto note = [&](const Link& link, Index channel, const float* own) {
    if (std::all_of(own, own + lanes, [](float scale) { return scale == 0; })) return;
    for (const Index tap : link.taps) {
      if (tap == kAbsent) continue;
      const float* values = weights.tap(tap, channel - channels.begin, channels.size());
      float* vectors = sums_ + batch.count * 3 * lanes;
      bool any = false;
      for (Index lane = 0; lane < lanes; ++lane) {
        // A NaN is not small. It must stay, since the sums leave out its products with zeros.
        const bool is_small = std::abs(values[lane]) < kHarmless * own[lane];
        vectors[lane] = is_small ? own[lane] : 0;
        any |= is_small;
      }
      doubts_[batch.count] = {tap, channel, vectors, vectors + lanes};
      if (any && ++batch.count == kMaxDoubts) mend();
    }
  };
  const std::vector<Link>& links = pass_.links.all;
  for (auto begin = links.begin(), end = begin; begin != links.end(); begin = end) {
    batch.phase = begin->phase;
    end = std::find_if(begin, links.end(), [&](const Link& l) { return l.phase != batch.phase; });
    for (Index first = 0; first < channels.size(); first += lanes) {
      const Index count = std::min(lanes, channels.size() - first);
      for (auto link = begin; link != end; ++link) {
        const float* own = scales.data + (link - links.begin()) * scales.link + first * lanes;
        if (kernels_.spread(own, count * lanes).largest == 0) continue;
        for (Index i = 0; i < count; ++i) note(*link, channels.begin + first + i, own + i * lanes);
      }
    }
    mend();
  }
}

}  // namespace mkldnn_bn::dense
