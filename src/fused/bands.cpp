#include "bands.h"

namespace mkldnn_bn::fused {
namespace {

constexpr Index kItems = 768;  // six for each of 128 threads
// Of input. One band is read while the next is fetched, and both should fit a core's own cache.
constexpr Index kBandBytes = Index{192} << 10;

}  // namespace

Bands::Bands(const fused::Image& input, Index size, Index lanes, Index rows)
    : planar_(input.planar), rows_(rows), strips_(ceil_div(input.channels, lanes)) {
  const Index row_bytes = input.width * (planar_ ? lanes : input.channels) * size_of(input.dtype);
  // Neighbouring bands both read the rows that the filter spans, so bands are no thinner than that.
  const Index input_rows = std::max(kBandBytes / row_bytes, 2 * size);
  const Index for_the_cache = ceil_div(input.height, input_rows);
  // From a whole height, so that thin bands are all alike.
  const Index height = std::max(rows * input.batch * strips_ / kItems, Index{1});
  cuts_ = std::min(std::max(for_the_cache, ceil_div(rows, height)), rows);
  bands_ = input.batch * cuts_;
  // Chunks differ by a band at most, which matters only when they have few.
  const Index bands_per_chunk = std::max(bands_ * strips_ / kItems, Index{1});
  chunks_ = ceil_div(bands_, bands_per_chunk);
}

}  // namespace mkldnn_bn::fused
