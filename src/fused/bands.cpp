#include "bands.h"

namespace mkldnn_bn::fused {
namespace {

constexpr Index kMostThreads = 128, kItems = 6 * kMostThreads;
// Of input. One band is read while the next is fetched, and both should fit a core's own cache.
constexpr Index kBandBytes = Index{192} << 10;

// Whether the slowest thread gets at most a quarter more than its share, and a row. It may get only
// the thickest bands, and one more of them than other threads.
bool shares_evenly(Index lines, Index rows, Index cuts) {
  const Index slowest = (lines * cuts + kMostThreads) * ceil_div(rows, cuts);
  return 4 * (slowest - kMostThreads) <= 5 * lines * rows;
}

}  // namespace

Bands::Bands(const Image& input, const Image& target, Index size, Index lanes, bool per_sample)
    : target_(target),
      lanes_(lanes),
      planar_(input.planar),
      strips_(ceil_div(input.channels, lanes)),
      strips_per_line_(strips_per_line(target, lanes)) {
  const Index rows = target.height, lines = ceil_div(strips_, strips_per_line_);
  const Index row_bytes = input.width * (planar_ ? lanes : input.channels) * size_of(input.dtype);
  // Neighbouring bands both read the rows that the filter spans, so bands are no thinner than that.
  const Index input_rows = std::max(kBandBytes / row_bytes, 2 * size);
  cuts_ = std::min(ceil_div(input.height, input_rows), rows);
  // Thin bands cost more for each row, so they are cut only as far as a large team needs.
  while (!shares_evenly(input.batch * lines, rows, cuts_)) ++cuts_;
  bands_ = input.batch * cuts_;
  // Chunks differ by a band at most, which matters only when they have few.
  const Index bands_per_chunk = std::max(bands_ * lines / kItems, Index{1});
  chunks_ = ceil_div(bands_, bands_per_chunk);
  if (per_sample) chunks_ = groups_per_sample(chunks_, input.batch, cuts_);
}

Split Bands::split(int threads) const {
  Split shares(threads);
  for (int index = 0; index < threads; ++index) {
    for_each_tile({index, threads}, [&](const Tile& tile, Index /*chunk*/, const Next&) {
      const Range channels{tile.strip * lanes_, (tile.strip + 1) * lanes_};
      shares[index].work += tile.rows.end - tile.rows.begin;
      shares[index].writes.push_back(
          box_of(target_, tile.image, channels, tile.rows, {0, target_.width}));
    });
  }
  return shares;
}

void look_ahead(Lookahead& ahead, const Io& io, const Next& next, Range read, Index steps) {
  reset(ahead);
  if (next.tile.image >= io.source().batch) return;
  const Origin origin{next.tile.image, next.tile.strip};
  const Rows reads{read.begin, read.end, io.source().width};
  const Rows writes{next.tile.rows.begin, next.tile.rows.end, io.target().width};
  io.will_use_input(ahead, origin, io.is_backward() ? writes : reads, next.strips);
  io.will_use_output(ahead, origin, io.is_backward() ? reads : writes, next.strips);
  pace(ahead, steps * next.sharers);
}

}  // namespace mkldnn_bn::fused
