#include "overlaps.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Index kBits = 32;

}  // namespace

bool Overlaps::read(Range patches, Index strip, Range channels, float* source_ring,
                    float* target_ring) {
  const Index lanes = pass_.lanes, words = ceil_div(patches.size(), kBits);
  if (words > words_) {
    const Index floats = words * (target_floats_ + pass_.segment / lanes * source_floats_);
    memory_.reset(arena::acquire(floats * sizeof(float)));
    words_ = memory_ ? words : 0;
    patches_ = {};
    if (!memory_) return false;
  }
  const Index first = pass_.first_source(strip) + channels.begin / lanes;
  const bool has_source = patches == patches_ && channels == channels_ && first == first_strip_;
  const Index strips = has_source ? 0 : ceil_div(channels.size(), lanes);
  patches_ = patches;
  channels_ = channels;
  first_strip_ = first;
  std::fill(target_words(), source_words(strips), 0.F);
  for (Index index = 0; index < patches.size(); ++index) {
    const Patch patch = pass_.patch(patches.begin + index);
    if (patch.tiles != pass_.largest.tiles) {  // it leaves a part of each ring as it was
      std::fill_n(source_ring, source_floats_, 0.F);
      std::fill_n(target_ring, target_floats_, 0.F);
    }
    const auto mark = [&](const float* ring, Index floats, float* to) {
      kernels_.mark_nonzero(ring, floats, 1U << (index % kBits), to + index / kBits * floats);
    };
    tensors_.read_target(patch, {strip, strip + 1}, {target_ring, 0});
    mark(target_ring, target_floats_, target_words());
    for (Index i = 0; i < strips; ++i) {
      tensors_.read_source(patch, {first + i, first + i + 1}, {source_ring, 0});
      mark(source_ring, source_floats_, source_words(i));
    }
  }
  return true;
}

Lanes Overlaps::of(Index tap, Index channel, Lanes wanted, Offsets windows,
                   const Offset* outputs) const {
  const Index lanes = pass_.lanes, own = channel - channels_.begin;
  Pairs pairs{
      source_words(own / lanes) + pass_.direct_links.slots_of_taps[tap] * lanes + own % lanes,
      windows, target_words(), outputs};
  Lanes found = 0;
  for (Index first = 0; first < patches_.size() && found != wanted; first += kBits) {
    found |= kernels_.overlap(pairs) & wanted;
    pairs.scalars += source_floats_;
    pairs.vectors += target_floats_;
  }
  return found;
}

}  // namespace mkldnn_bn::dense
