#include "doubts.h"

namespace mkldnn_bn::dense {
namespace {

// A tap whose own products come to this part of the scale is small because they cancel.
constexpr float kHarmless = 0x1p-8F;

bool is_open(float scale, float squares) { return scale > 0 && squares < kHarmless * kHarmless; }

}  // namespace

Doubts::Doubts(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      sums_floats_(pass.lanes * static_cast<Index>(pass.links.all[0].taps.size()) * 2 * pass.lanes),
      source_(scratch.take(places_in(pass.largest.source) * pass.lanes)),
      target_(scratch.take(places_in(pass.largest.target) * pass.lanes)),
      windows_(scratch.take<Offset>(places_in(pass.largest.target))),
      outputs_(scratch.take<Offset>(places_in(pass.largest.target))),
      sums_(scratch.take(sums_floats_)) {}

template <class Visit>
bool Doubts::for_each_open(const Square& square, Visit visit) const {
  const Index lanes = pass_.lanes;
  bool any = false;
  for (Index channel = 0; channel < square.channels.size(); ++channel) {
    const float* scales = square.scales + channel * lanes;
    if (std::all_of(scales, scales + lanes, [](float scale) { return scale == 0; })) continue;
    float* sums = sums_ + channel * sums_floats_ / lanes;
    for (const Index tap : square.link.taps) {
      bool open = false;
      for (Index lane = 0; lane < lanes; ++lane) open |= is_open(scales[lane], sums[lanes + lane]);
      if (open && tap != kAbsent) {
        visit(tap, channel, scales, sums);
        any = true;
      }
      sums += 2 * lanes;
    }
  }
  return any;
}

Index Doubts::list_pairs(const Patch& patch, Index phase) const {
  Index count = 0;
  for_each_window(pass_, patch, phase, [&](const Window& window) {
    windows_[count] = static_cast<Offset>(window.source * pass_.lanes);
    outputs_[count++] = static_cast<Offset>(window.output * pass_.lanes);
  });
  return count;
}

bool Doubts::add(const Square& square, const Patch& patch) const {
  const Index source_strip = square.channels.begin / pass_.lanes;
  tensors_.read_source(patch, {source_strip, source_strip + 1}, {source_, 0});
  tensors_.read_target(patch, {square.strip, square.strip + 1}, {target_, 0});
  const Offsets windows{windows_, list_pairs(patch, square.link.phase)};
  for_each_open(square, [&](Index tap, Index channel, const float* scales, float* sums) {
    const float* values = source_ + pass_.direct_links.slots_of_taps[tap] * pass_.lanes + channel;
    kernels_.correlate({values, windows, target_, outputs_}, scales, sums);
  });
  return for_each_open(square, [](auto... /*tap*/) {});
}

bool Doubts::sum(const Square& square, Range patches) const {
  // A few tiles from the middle of a patch are usually enough.
  constexpr Index kFewTiles = 4;
  const Patch first = pass_.patch(patches.begin);
  std::array<Span, 3> middle = first.spans;
  for (std::size_t i = 0; i < middle.size(); ++i) {
    const Index tiles = std::min(middle[i].tiles, i == 2 ? kFewTiles : 1);
    middle[i].first += (middle[i].tiles - tiles) / 2;
    middle[i].tiles = tiles;
  }
  std::fill_n(sums_, sums_floats_, 0.F);
  if (!add(square, pass_.patch_of(first.image, middle))) return false;
  std::fill_n(sums_, sums_floats_, 0.F);
  for (Index index = patches.begin; index < patches.end; ++index) {
    if (!add(square, pass_.patch(index))) return false;
  }
  return true;
}

void Doubts::settle(Points scales, Index strip, Range channels, Range patches,
                    const Weights& weights) const {
  const Index lanes = pass_.lanes;
  for (const Link& link : pass_.links.all) {
    for (Index first = 0; first < channels.size(); first += lanes) {
      const Range some{channels.begin + first,
                       std::min(channels.begin + first + lanes, channels.end)};
      const Square square{link, scales.data + first * lanes, some, strip};
      if (kernels_.spread(square.scales, some.size() * lanes).largest == 0 || !sum(square, patches))
        continue;
      for_each_open(square, [&](Index tap, Index channel, const float* scale, const float* sums) {
        float* values = weights.tap(tap, first + channel, channels.size());
        for (Index lane = 0; lane < lanes; ++lane) {
          if (is_open(scale[lane], sums[lanes + lane])) values[lane] = sums[lane];
        }
      });
    }
    scales.data += scales.link;
  }
}

}  // namespace mkldnn_bn::dense
