// A block's tiles at their points, and the transforms that take them from a ring and back. A
// transform goes down the columns of one row of tiles, and then along the rows.
#pragma once

#include "pass.h"
#include "scratch.h"

namespace mkldnn_bn::dense {

// The source, as [point][strip][slot].
class SourceTiles {
 public:
  struct Sizes {
    Index strips;  // of whole vectors, which it has room for
    Index patches;
    // Of a strip. Its memory must not depend on them, since calls that differ in them share a plan.
    Index lanes;
  };

  // The points lie in `store`, which a team may share.
  SourceTiles(const Pass& pass, const Kernels& kernels, Sizes sizes, Scratch& store,
              Scratch& scratch);

  void prepare() const;
  // Where to read one plane of patch number `index`. Without a transform that is its
  // final place, which differs from strip to strip.
  [[nodiscard]] Ring ring(Index index, Index plane, Index strip) const;
  void transform(const Patch& patch, Index index, Index plane, Index strip) const;
  // Writes the offset of each of a patch's tiles.
  void fill_offsets(Offset* to, const Patch& patch, Index index) const;
  [[nodiscard]] const float* at(Index point) const { return points_ + point * point_; }
  // The floats to the next point, which a product should fetch ahead. They are 0 if a block stays
  // in the second-level cache.
  [[nodiscard]] Index ahead() const {
    return 4 * pass_.links.points * point_ > kBlockBytes ? point_ : 0;
  }

  // The channels of one of its strips. Without a transform they may be fewer than a vector's, since
  // a product reads the source one value at a time.
  const Index lanes;
  const Index strip;  // floats from one to the next

 private:
  [[nodiscard]] Index start(Index index, Index plane) const {
    return (index * pass_.slots[0] + plane) * pass_.slots[1] * pass_.slots[2] * lanes;
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Index point_;
  const Index pitch_;
  float* points_;
  float* ring_;
  float* band_;  // one row of tiles, between the two halves of its transform
  Offset* in_band_;
  Offset* in_points_;
};

// Some strips of the target, as [point][phase][strip][tile].
class TargetTiles {
 public:
  // The points lie in `store`, which a team may share.
  TargetTiles(const Pass& pass, const Kernels& kernels, Index strips, Index patches, Scratch& store,
              Scratch& scratch);

  // Where one plane of one strip of a patch lies. `first` is the block's tiles before the patch.
  struct Place {
    const Patch& patch;
    Index first;
    Index plane;
    Index strip;
  };

  void prepare() const;
  [[nodiscard]] Ring ring(const Place& place) const;
  void to_points(const Place& place) const { transform(place, true); }
  void to_ring(const Place& place) const { transform(place, false); }
  [[nodiscard]] Matrix at(Index point, Index phase, Index strip) const {
    return {points_ + point * point_ + phase * phase_ + strip * strip_, strip_};
  }

  // If not, a ring is a part of the points themselves.
  const bool has_own_ring;

 private:
  void transform(const Place& place, bool to_points) const;
  [[nodiscard]] float* start(const Place& place) const;

  const Pass& pass_;
  const Kernels& kernels_;
  const Index strip_;
  const Index phase_;
  const Index point_;
  const Index pitch_;
  float* points_;
  float* ring_;
  float* band_;
  Offset* in_band_;
  Offset* in_points_;
};

}  // namespace mkldnn_bn::dense
