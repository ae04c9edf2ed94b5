#include "tiling.h"

#include <numeric>

namespace mkldnn_bn::simd {
namespace {

// Six items a thread keep 128 threads within a sixth of an equal share. The count does not grow
// with the tensor, so neither does the work of adding up the chunks.
constexpr Index kItems = 768;
constexpr Index kMinItemElements = 512;
// A small tensor keeps few threads busy, and adding up its chunks would cost as much as a pass.
constexpr Index kSmallElements = Index{1} << 19;
constexpr Index kSmallItemElements = 2048;
constexpr Index kRowsPerChunk = 64;
constexpr Index kRowChunks = 8;
constexpr Index kWideLanes = 64;         // narrower rows are joined until they fill whole vectors
constexpr Index kMaxJoinedLanes = 1024;  // so that their constants stay in the first-level cache
constexpr Index kMinJoinedRows = 32;     // per item

}  // namespace

Tiling::Tiling(const Shape& shape, Index width) : shape_(shape), width_(width) {
  const bool one_run = shape.channel_blocks == 1;
  const Index line = kCacheLine / size_of(shape.dtype);
  // Rows that end inside a cache line are joined too, if there are enough to share out uncut.
  const bool joinable = shape.lanes % line != 0 && std::lcm(shape.lanes, line) <= kMaxJoinedLanes &&
                        values_per_channel(shape) >= kItems * kMinJoinedRows;
  const bool wide = shape.lanes >= kWideLanes && !joinable;
  outer_ = one_run ? 1 : shape.batch;
  inner_ = one_run ? values_per_channel(shape) : shape.spatial;
  period_ = wide ? shape.lanes : std::lcm(shape.lanes, width);
  const Index whole_lines = std::lcm(period_, line);
  if (!wide && period_ > width && whole_lines <= kMaxJoinedLanes) period_ = whole_lines;
  granule_ = wide ? 1 : whole_lines / shape.lanes;
  columns_ = shape.lanes % line == 0 ? std::max(kMaxWidth, line) : kMaxWidth;
  strips_ = wide ? ceil_div(shape.lanes, columns_) : 1;

  const Index least = elements(shape) <= kSmallElements ? kSmallItemElements : kMinItemElements;
  const Index items = std::clamp(elements(shape) / least, Index{1}, kItems);
  // Threads take whole rows where they can: parts of rows defeat the prefetchers.
  const Index by_rows = one_run ? std::min(inner_ / kRowsPerChunk, kRowChunks) : 0;
  const Index wanted =
      std::max(ceil_div(items, shape.channel_blocks * strips_), by_rows & ~Index{1});
  cuts_ = std::min(ceil_div(wanted, outer_), ceil_div(inner_, granule_));
  const Index runs_per_chunk = std::max(outer_ / wanted, Index{1});
  chunks_ = cuts_ > 1 ? outer_ * cuts_ : ceil_div(outer_, runs_per_chunk);
}

Index Tiling::words_per_run() const {
  return ceil_div(run_length(), period_) * ceil_div(period_, width_);
}

Index Tiling::relu_bits_bytes() const {
  const Index groups = shape_.masked ? 1 : shape_.channel_blocks;
  return outer_ * groups * words_per_run() * ceil_div(width_, 8);
}

void Tiling::write_mask(const std::uint8_t* counts, void* words, Worker worker) const {
  const Index lanes = shape_.lanes, word_bytes = ceil_div(width_, 8);
  const Index row_bytes = ceil_div(period_, width_) * word_bytes, per_row = period_ / lanes;
  const Index rows_per_run = ceil_div(inner_, per_row);
  const Range rows = worker.share(outer_ * rows_per_run);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const Index first = row % rows_per_run * per_row;
    const std::uint8_t* from = counts + row / rows_per_run * inner_ + first;
    auto* to = static_cast<std::uint8_t*>(words) + row * row_bytes;
    std::fill_n(to, row_bytes, per_row == 1 && !*from ? 0xff : 0);
    const Index step = std::min<Index>(width_, 8);  // the bits of a byte that are used
    const int shift = __builtin_ctzll(step);
    for (Index i = 0; per_row > 1 && i < std::min(per_row, inner_ - first); ++i) {
      for (Index bit = i * lanes, end = from[i] ? bit : bit + lanes; bit < end;) {
        const Index low = bit & (step - 1), count = std::min(step - low, end - bit);
        to[bit >> shift] |= ((1U << count) - 1) << low;
        bit += count;
      }
    }
  }
}

bool Tiling::by_group(int team) const {
  const Index units = shape_.channel_blocks / unit();
  return round_up(units, team) * 8 <= units * 9;
}

Range Tiling::groups_of(Worker worker) const {
  const Range units = worker.share(shape_.channel_blocks / unit());
  return {units.begin * unit(), units.end * unit()};
}

Range Tiling::items_of(Worker worker) const {
  if (!by_group(worker.team)) return worker.share(shape_.channel_blocks * chunks_ * strips_);
  return items_of_groups(groups_of(worker));
}

bool Tiling::too_small_for(int team) const {
  return elements(shape_) <= kSmallElements && shape_.channel_blocks * chunks_ * strips_ < team;
}

Tile Tiling::across_groups(Index image, Range groups) const {
  Tile tile{};
  tile.offset = (image * shape_.channel_blocks + groups.begin) * inner_;
  tile.runs = groups.end - groups.begin;
  tile.run_stride = tile.length = inner_;
  tile.period = tile.end_column = period_;
  tile.lanes = 1;
  tile.constants = groups.begin;
  tile.channel_per_run = true;
  tile.mask_stride = shape_.masked ? 0 : outer_ * words_per_run();
  tile.mask_offset = groups.begin * tile.mask_stride + image * words_per_run();
  return tile;
}

Piece Tiling::piece(Range items) const {
  const Index strip = items.begin % strips_;
  const Index chunk = items.begin / strips_ % chunks_;
  const Index group = items.begin / strips_ / chunks_;

  Range runs{};
  Range span{0, inner_};
  if (cuts_ > 1) {
    const Index cut = chunk % cuts_;
    const Index granules = ceil_div(inner_, granule_);
    runs = {chunk / cuts_, chunk / cuts_ + 1};
    span = {granules * cut / cuts_ * granule_,
            std::min(granules * (cut + 1) / cuts_ * granule_, inner_)};
  } else {
    runs = {outer_ * chunk / chunks_, outer_ * (chunk + 1) / chunks_};
  }

  const Index first_run = runs.begin * shape_.channel_blocks + group;
  const Index words = words_per_run();
  const Index end_strip = strip + items.end - items.begin;
  Tile tile{};
  tile.offset = first_run * run_length() + span.begin * shape_.lanes;
  tile.runs = runs.end - runs.begin;
  tile.run_stride = shape_.channel_blocks * run_length();
  tile.length = (span.end - span.begin) * shape_.lanes;
  tile.period = period_;
  tile.first_column = strip * columns_;
  tile.end_column = end_strip == strips_ ? period_ : end_strip * columns_;
  tile.lanes = shape_.lanes;
  tile.constants = group * constants_per_group();
  // A group's words lie together, so that the mask is read and written in order.
  tile.mask_offset = ((shape_.masked ? 0 : group) * outer_ + runs.begin) * words +
                     span.begin * shape_.lanes / period_ * ceil_div(period_, width_);
  tile.mask_stride = words;
  const Range positions{runs.begin * inner_ + span.begin, (runs.end - 1) * inner_ + span.end};
  return {group, chunk, positions, tile};
}

}  // namespace mkldnn_bn::simd
