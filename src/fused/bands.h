// How a stage that treats each channel on its own is cut into work.
//
// A band is some rows of one image, and a chunk is some bands, whose sums are kept together. Both
// follow from the shape alone, so the results have the same bits on any number of threads. Threads
// share out items: one strip of one chunk. The strips of one cache line go to the same thread.
#pragma once

#include <algorithm>

#include "base/threading.h"
#include "io.h"

namespace mkldnn_bn::fused {

// One strip of one band.
struct Tile {
  Index image;
  Range rows;
  Index strip;
};

// What to fetch during a tile and those after it: `strips` strips, from that of `tile` on. That may
// lie past the batch.
struct Next {
  Tile tile;
  Index strips;
  Index sharers;  // the tiles that do it, or 0 if this one goes on with what an earlier one began
};

class Bands {
 public:
  // `size` is the rows that the filter spans. `target` is the image that is cut, and written.
  Bands(const Image& input, const Image& target, Index size, Index lanes, bool per_sample);

  [[nodiscard]] Index chunks() const { return chunks_; }
  // Its work is in rows of one strip.
  [[nodiscard]] Split split(int threads) const;

  // A range that holds all the strips of a worker's items.
  [[nodiscard]] Range strips_of(Worker worker) const {
    const Range items = items_of(worker);
    const Index first = items.begin % strips_;
    const Index end = first + items.end - items.begin;
    return end > strips_ ? Range{0, strips_} : Range{first, end};
  }

  template <class Visit>
  void for_each_item(Worker worker, Visit visit) const {
    const Range items = items_of(worker);
    for (Index item = items.begin; item < items.end; ++item) visit(item / strips_, item % strips_);
  }

  // Calls `visit(tile, chunk, next)` for each of a worker's tiles.
  template <class Visit>
  void for_each_tile(Worker worker, Visit visit) const {
    const Range items = items_of(worker);
    for (Index chunk = items.begin / strips_; chunk * strips_ < items.end; ++chunk) {
      const Index first = std::max(items.begin - chunk * strips_, Index{0});
      const Index end = std::min(items.end - chunk * strips_, strips_);
      const Index end_band = bands_ * (chunk + 1) / chunks_;
      for (Index band = bands_ * chunk / chunks_; band < end_band; ++band) {
        // The worker's strips of the next band.
        const Index next_first = band + 1 < end_band ? first : 0;
        const Index next_end =
            band + 1 < end_band ? end : std::min(items.end - (chunk + 1) * strips_, strips_);
        const Tile following = tile(next_end > 0 ? band + 1 : bands_, next_first);
        for (Tile own = tile(band, first); own.strip < end; ++own.strip) {
          // In channels-last a strip lies scattered over its band, so the strips share the work.
          Next next{following, next_end - next_first, own.strip == first ? end - first : 0};
          if (planar_) {
            next = {own.strip + 1 < end ? Tile{own.image, own.rows, own.strip + 1} : following, 1,
                    1};
          }
          visit(own, chunk, next);
        }
      }
    }
  }

 private:
  [[nodiscard]] Range items_of(Worker worker) const {
    const Index lines = ceil_div(strips_, strips_per_line_);
    const auto item = [&](Index line) {
      return line / lines * strips_ + line % lines * strips_per_line_;
    };
    const Range own = worker.share(chunks_ * lines);
    return {item(own.begin), item(own.end)};
  }

  [[nodiscard]] Tile tile(Index band, Index strip) const {
    const Index cut = band % cuts_, rows = target_.height;
    return {band / cuts_, {rows * cut / cuts_, rows * (cut + 1) / cuts_}, strip};
  }

  Image target_;
  Index lanes_;
  bool planar_;  // the input
  Index strips_;
  Index strips_per_line_;
  Index cuts_;  // bands per image
  Index bands_;
  Index chunks_;
};

// `read` are the rows that the next tile reads, and `steps` is how often a tile's kernels fetch.
void look_ahead(Lookahead& ahead, const Io& io, const Next& next, Range read, Index steps);

}  // namespace mkldnn_bn::fused
