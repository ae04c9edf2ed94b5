#include "source.h"

namespace mkldnn_bn::dense {
namespace {

// The places of the source's ring that no later patch holds.
Index own_length(const Axis& axis, const Span& span, const Line& line) {
  const bool last = span.first + span.tiles == axis.tiles();
  return last ? line.length() : span.tiles * axis.algorithm().tile * line.inner;
}

}  // namespace

Source::Source(const Call& call, const Kernels& kernels, const Tensors& tensors, Room room,
               Scratch& store, Scratch& scratch)
    : tiles(call.pass, kernels, room.strips, room.patches, store, scratch),
      call_(call),
      tensors_(tensors) {
  if (room.for_target && call.pass.transforms()) {
    locality.emplace(call.pass, kernels, tensors, room.patches, store, scratch);
  }
}

void Source::read(const Patch& patch, Index index, Index group, Range strips, bool owns) const {
  const Pass& pass = call_.pass;
  const auto own = [&](std::size_t axis) {
    return own_length(pass.axes[axis], patch.spans[axis], patch.source[axis]);
  };
  const bool adds_bias = owns && pass.backward && call_.bias_sums;
  const bool keeps = owns && call_.io.activated.data && !call_.io.is_backward();
  for (Index plane = 0; plane < patch.source[0].length(); ++plane) {
    const Plane from = tensors_.source(patch, plane);
    for (Index strip = strips.begin; strip < strips.end; ++strip) {
      const Index place = strip - strips.begin;
      const Ring ring = tiles.ring(index, plane, place);
      if (place == 0 || !pass.transforms())
        clear_padding(from, ring, patch.source[1].length(), pass.lanes);
      tensors_.read(from, strip, ring);
      if (adds_bias && plane < own(0)) {
        call_.bias_sums->add_to_bias(ring, {0, own(1), own(2)}, group, strip);
      }
      if (keeps && plane < own(0)) tensors_.keep(ring, from, strip, own(1), own(2));
      if (locality) locality->measure(patch, plane, ring, place == 0);
      if (pass.transforms()) tiles.transform(patch, index, plane, place);
    }
  }
  if (locality) locality->examine(patch, index, strips);
}

}  // namespace mkldnn_bn::dense
