// How a depthwise call is cut into work.
//
// A band is some rows of one image, and a chunk is some bands, whose sums are kept together. Both
// follow from the shape alone, so the results have the same bits on any number of threads. Threads
// share out items: one strip of one chunk.
#pragma once

#include <algorithm>

#include "base/threading.h"
#include "kernels.h"
#include "problem.h"

namespace mkldnn_bn::depthwise {

// One strip of one band.
struct Tile {
  Index image;
  Range rows;
  Index strip;
};

class Bands {
 public:
  // `rows` is the height of the image that is cut: the output's in forward, the input's in
  // backward.
  Bands(const Problem& problem, Index width, Index rows);

  [[nodiscard]] Index strips() const { return strips_; }
  [[nodiscard]] Index chunks() const { return chunks_; }

  // Calls `visit(tile, chunk, next)` for each of a worker's tiles. `next` is the same strip of the
  // next band in channels-last, and the tile that follows in NCHW; it may lie past the batch.
  template <class Visit>
  void for_each_tile(Worker worker, Visit visit) const {
    const Range items = worker.share(chunks_ * strips_);
    for (Index chunk = items.begin / strips_; chunk * strips_ < items.end; ++chunk) {
      const Index first = std::max(items.begin - chunk * strips_, Index{0});
      const Index end = std::min(items.end - chunk * strips_, strips_);
      for (Index band = bands_ * chunk / chunks_; band < bands_ * (chunk + 1) / chunks_; ++band) {
        for (Index strip = first; strip < end; ++strip) {
          const bool same_band = planar_ && strip + 1 < end;
          const Tile next =
              same_band ? tile(band, strip + 1) : tile(band + 1, planar_ ? first : strip);
          visit(tile(band, strip), chunk, next);
        }
      }
    }
  }

 private:
  [[nodiscard]] Tile tile(Index band, Index strip) const {
    const Index cut = band % cuts_;
    return {band / cuts_, {rows_ * cut / cuts_, rows_ * (cut + 1) / cuts_}, strip};
  }

  bool planar_;
  Index rows_;
  Index strips_;
  Index cuts_;  // bands per image
  Index bands_;
  Index chunks_;
};

}  // namespace mkldnn_bn::depthwise
