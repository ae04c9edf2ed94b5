// The build compiles this file once per instruction set, and names each copy's entry point
// MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "product.h"
#include "winograd.h"

namespace mkldnn_bn::dense {
namespace {

constexpr Index kSide = kWinograd.side;
constexpr Index kSpan = Bt::kTo;
constexpr Index kTile = kWinograd.step * kLanes;  // floats

template <class M>
__attribute__((flatten)) void transform_weights(Taps from, Index channels, float* to, Index point) {
  for (Index c = 0; c < channels; ++c, from.data += from.channel, to += kLanes) {
    on_both_axes<M>(
        [&](Index i, Index k) { return load<V>(from.data + (i * M::kFrom + k) * from.tap); },
        [&](Index i, Index k, V value) { store(to + (i * M::kTo + k) * point, value); });
  }
}

template <class M>
__attribute__((flatten)) void restore_gradient(const float* from, Index point, Index channels,
                                               Taps to, bool add) {
  for (Index c = 0; c < channels; ++c, from += kLanes, to.data += to.channel) {
    on_both_axes<M>([&](Index i, Index k) { return load<V>(from + (i * M::kFrom + k) * point); },
                    [&](Index i, Index k, V value) {
                      float* tap = to.data + (i * M::kTo + k) * to.tap;
                      store(tap, add ? value + load<V>(tap) : value);
                    });
  }
}

template <class M>
__attribute__((flatten)) void transform_tiles(Ring from, Grid grid, float* to) {
  for (Index row = 0; row < grid.rows; ++row) {
    const float* corner = from.data + row * kSide * from.pitch;
    for (Index column = 0; column < grid.columns; ++column, corner += kSide * kLanes, to += kTile) {
      on_both_axes<M>(
          [&](Index i, Index k) { return at(corner + i * from.pitch, k); },
          [&](Index i, Index k, V value) { store(to + (i * kSpan + k) * kLanes, value); });
    }
  }
}

__attribute__((flatten)) void restore_tiles(const float* from, Grid grid, Ring to) {
  for (Index row = 0; row < grid.rows; ++row) {
    float* corner = to.data + row * kSide * to.pitch;
    for (Index column = 0; column < grid.columns;
         ++column, corner += kSide * kLanes, from += kTile) {
      on_both_axes<At>(
          [&](Index i, Index k) { return at(from, i * kSpan + k); },
          [&](Index i, Index k, V value) { store(corner + i * to.pitch + k * kLanes, value); });
    }
  }
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  using Form = OverChannels<kLanes>;
  constexpr Index work = Form::kRows * Form::kStrips * Form::kRun;
  if (choice.winograd) {
    return {multiply<kTile>,     correlate<kTile>,   transform_weights<G>, restore_gradient<Gt>,
            transform_tiles<Bt>, transform_tiles<A>, restore_tiles,        work};
  }
  return {multiply<kLanes>,
          correlate<kLanes>,
          transform_weights<Unchanged>,
          restore_gradient<Unchanged>,
          nullptr,
          nullptr,
          nullptr,
          work};
}

}  // namespace mkldnn_bn::dense
