#include "source.h"

#include <cstring>

namespace mkldnn_bn::dense {
namespace {

// The places of the source's ring that no later patch holds.
Index own_length(const Axis& axis, const Span& span, const Line& line) {
  const bool last = span.first + span.tiles == axis.tiles();
  return last ? line.length() : span.tiles * axis.algorithm().tile * line.inner;
}

const fused::Tensor* packed_source(const Call& call) {
  if (!call.pass.has_narrow_source()) return nullptr;
  if (!call.pass.backward) return call.io.plain_input();
  return call.bias_sums ? nullptr : call.io.plain_source();  // those sums take whole vectors
}

// A packed strip has the channels that lie side by side in the tensor.
Index lanes_of(const Pass& pass, const fused::Tensor* packed) {
  if (!packed) return pass.lanes;
  return packed->image.planar ? 1 : packed->image.channels;
}

}  // namespace

Source::Source(const Call& call, const Kernels& kernels, const Tensors& tensors, Room room,
               Scratch& store, Scratch& scratch)
    : packed(packed_source(call)),
      tiles(call.pass, kernels, {room.strips, room.patches, lanes_of(call.pass, packed)}, store,
            scratch),
      call_(call),
      tensors_(tensors) {
  if (room.for_target && call.pass.transforms()) {
    locality.emplace(call.pass, kernels, tensors, room.patches, store, scratch);
  }
}

void Source::read(const Patch& patch, Index index, Index group, Range strips, bool owns) const {
  if (packed) return copy_packed(patch, index);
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

void Source::copy_packed(const Patch& patch, Index index) const {
  const Index lanes = tiles.lanes;
  for (Index plane = 0; plane < patch.source[0].length(); ++plane) {
    const Plane from = tensors_.source(patch, plane);
    for (Index strip = 0; strip * lanes < packed->image.channels; ++strip) {
      const Ring ring = tiles.ring(index, plane, strip);
      clear_padding(from, ring, patch.source[1].length(), lanes);
      for (const Rectangle* r = from.begin; r != from.end; ++r) {
        const fused::Strip rows = call_.io.strip(*packed, r->origin);
        const char* values = rows.data + strip * rows.step;
        float* to = ring.data + r->row * ring.pitch + r->column * lanes;
        for (Index row = 0; row < r->rows.end; ++row)
          std::memcpy(to + row * ring.pitch, values + row * rows.pitch,
                      r->rows.width * lanes * sizeof(float));
      }
    }
  }
}

}  // namespace mkldnn_bn::dense
