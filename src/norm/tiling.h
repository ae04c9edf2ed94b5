// How a tensor is cut into work, as pure functions of its shape and the size of the team.
//
// Each channel group is cut into chunks, from the shape alone, and a channel's sum is its chunks'
// sums added in order. Wide rows are also cut between columns, which changes no sum. So the
// results have the same bits on any number of threads.
#pragma once

#include <algorithm>

#include "base/threading.h"
#include "kernels.h"

namespace mkldnn_bn::simd {

// Columns [first_column, end_column) of one chunk.
struct Piece {
  Index group;
  Index chunk;
  Range positions;  // batch index * spatial + spatial index
  Tile tile;
};

class Tiling {
 public:
  Tiling(const Shape& shape, Index width);

  [[nodiscard]] Index chunks() const { return chunks_; }  // per group
  [[nodiscard]] Index period() const { return period_; }
  [[nodiscard]] bool has_whole_vectors() const { return period_ % width_ == 0; }
  [[nodiscard]] Index run_length() const { return inner_ * shape_.lanes; }
  [[nodiscard]] Index constants_per_group() const { return shape_.lanes == 1 ? 1 : period_; }
  // For a masked shape, the bytes of the mask's words, which all groups share.
  [[nodiscard]] Index relu_bits_bytes() const;
  // Makes a worker's share of those words from a byte for each position.
  void write_mask(const std::uint8_t* counts, void* words, Worker worker) const;

  // Whether each thread can take whole groups, and so finish one while it is in cache and never
  // wait for another thread.
  [[nodiscard]] bool by_group(int team) const;
  [[nodiscard]] Range groups_of(Worker worker) const;
  // The groups that one thread must take together, because they share statistics.
  [[nodiscard]] Index unit() const { return shape_.lanes == 1 ? shape_.pooled : 1; }

  // Work is counted in items: a chunk, or some columns of a wide one.
  [[nodiscard]] Range items_of_groups(Range groups) const {
    return {groups.begin * chunks_ * strips_, groups.end * chunks_ * strips_};
  }
  [[nodiscard]] Range items_of(Worker worker) const;
  // Whether the tensor is small, and has no item for some of a team's threads.
  [[nodiscard]] bool too_small_for(int team) const;

  // One image's runs of some one-lane groups, which lie side by side.
  [[nodiscard]] Tile across_groups(Index image, Range groups) const;

  template <class Visit>
  void for_each_piece(Range items, bool reverse, Visit visit) const {
    const Index most = kMaxColumns / columns_;
    while (items.begin < items.end) {
      Range next = items;
      if (reverse) {
        next.begin = std::max({items.begin, items.end - most, (items.end - 1) / strips_ * strips_});
        items.end = next.begin;
      } else {
        next.end = std::min({items.end, items.begin + most, (items.begin / strips_ + 1) * strips_});
        items.begin = next.end;
      }
      visit(piece(next));
    }
  }

  // Of items that lie in one chunk.
  [[nodiscard]] Piece piece(Range items) const;

 private:
  [[nodiscard]] Index words_per_run() const;

  Shape shape_;
  Index width_;
  Index outer_;    // runs per group
  Index inner_;    // positions per run
  Index period_;   // elements per row
  Index granule_;  // a run is cut only at multiples of this many positions
  Index columns_;  // per item of a wide chunk: whole vectors, and cache lines if rows are
  Index strips_;   // items per chunk
  Index cuts_;     // chunks per run, when runs are long
  Index chunks_;
};

}  // namespace mkldnn_bn::simd
