#include "weights.h"

#include "base/dispatch.h"

namespace mkldnn_bn::dense {
namespace {

// The weight is [output][input][tap], or in channels-last [output][tap][input].
bool lanes_are_adjacent(const Pass& pass) { return pass.backward && pass.filter.channels_last; }

}  // namespace

WeightStrips::WeightStrips(const Pass& pass)
    : pass_(pass),
      taps_(pass.filter.depth * pass.filter.size * pass.filter.size),
      rows_(simd::select_kernels(
          fused::Choice{DType::float32, !lanes_are_adjacent(pass), Activation::none})) {}

template <class Move>
void WeightStrips::for_each_run(const void* weight, Index strip, Range sources, float* ring,
                                Move move) const {
  constexpr Index size = sizeof(float);
  const Index first = strip * pass_.lanes, count = sources.end - sources.begin;
  const Index lanes = std::min(pass_.lanes, pass_.target.channels - first);
  const Index output = (pass_.backward ? pass_.target : pass_.source).channels * taps_ * size;
  char* data = static_cast<char*>(const_cast<void*>(weight));
  if (!pass_.backward) {
    return move({data + first * output, lanes, output, output, false}, {0, 1, count * taps_},
                {ring, 0});
  }
  const bool adjacent = lanes_are_adjacent(pass_);
  const Index step = (adjacent ? pass_.target.channels : taps_) * size;
  data += sources.begin * output + first * (adjacent ? size : step);
  move({data, lanes, step, output, false}, {0, count, taps_}, {ring, taps_ * pass_.lanes});
}

void WeightStrips::load(const void* weight, Index strip, Range sources, float* ring) const {
  for_each_run(
      weight, strip, sources, ring,
      [&](const fused::Strip& from, fused::Rows rows, Ring to) { rows_.load(from, rows, to); });
}

void WeightStrips::store(float* ring, Index strip, Range sources, void* weight) const {
  for_each_run(
      weight, strip, sources, ring,
      [&](const fused::Strip& to, fused::Rows rows, Ring from) { rows_.store(from, rows, to); });
}

Taps WeightStrips::taps(float* ring, Index plane) const {
  const Index lanes = pass_.lanes, first = plane * pass_.filter.size * pass_.filter.size;
  if (pass_.backward) return {ring + (taps_ - 1 - first) * lanes, taps_ * lanes, -lanes};
  const Index tap = pass_.filter.channels_last ? pass_.source.channels * lanes : lanes;
  return {ring + first * tap, pass_.filter.channels_last ? lanes : taps_ * lanes, tap};
}

}  // namespace mkldnn_bn::dense
