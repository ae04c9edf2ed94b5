#include "in_place.h"

#include <limits>

namespace mkldnn_bn::dense {
namespace {

bool offsets_reach(const fused::Image& image) {
  return positions(image) * image.channels <= std::numeric_limits<Offset>::max();
}

// Null unless there is a tensor, and the product can read it where it lies.
const float* readable(const fused::Tensor* plain) {
  const bool suits = plain && !plain->image.planar && offsets_reach(plain->image);
  return suits ? static_cast<const float*>(plain->data) : nullptr;
}

// Whether each tile is one position of the target, and takes part in every product.
bool has_plain_tiles(const Pass& pass) {
  const auto is_plain = [](const Axis& a) {
    return a.is_direct() && a.phases == 1 && a.lattices == 1 && a.steps == a.slide.target;
  };
  return std::all_of(pass.axes.begin(), pass.axes.end(), is_plain) && !skips_padding(pass.axes);
}

// The weight's gradient walks the source across its positions. With vectors shorter than a cache
// line it comes back to each line often, and a wide tensor's lines evict each other meanwhile.
bool gradient_needs_copy(const Pass& pass) {
  constexpr Index kWide = 512;
  return pass.lanes < kLineFloats && pass.shape.source_channels >= kWide;
}

const float* source_of(const Call& call, const Schedule& schedule, const Sweep& sweep) {
  const auto is_pointwise = [](const Slide& s) {
    return s.size == 1 && s.padding == 0 && (s.target - 1) * s.stride < s.source;
  };
  const auto& slides = call.pass.shape.slides;
  // In backward, forward's pass has the input as its source, and the Io the output's gradient.
  const bool suits = call.pass.backward == call.io.is_backward() && !schedule.makes.source_sums &&
                     !schedule.shares_source && has_plain_tiles(call.pass) &&
                     std::all_of(slides.begin(), slides.end(), is_pointwise) &&
                     !(sweep.makes.gradient && gradient_needs_copy(call.pass));
  return suits ? readable(call.io.plain_source()) : nullptr;
}

float* target_of(const Call& call, const Sweep& sweep) {
  const bool suits = sweep.makes.target && has_plain_tiles(call.pass);
  return suits && offsets_reach(call.io.target()) ? call.io.plain_target() : nullptr;
}

// Only the kernel of adjacent.h can find them. With a wide source it reads each often enough to
// repay a copy.
const float* factors_of(const Call& call, const Sweep& sweep) {
  const Pass& pass = call.pass;
  const Convolution& shape = pass.shape;
  const bool suits = sweep.makes.gradient && has_plain_tiles(pass) && pass.lanes == kLineFloats &&
                     shape.channel_groups == 1 && shape.source_channels <= kPanelChannels &&
                     shape.source_channels % pass.lanes == 0 &&
                     shape.target_channels % pass.lanes == 0;
  if (!suits || (!pass.backward && call.bias_sums)) return nullptr;  // those sums read the copy
  return readable(pass.backward ? call.io.plain_input() : call.io.plain_source());
}

// `along` has the tensor's length on each axis, and `strides` its positions for each of the target.
void list_tiles(const Patch& patch, std::array<Index, 3> along, std::array<Index, 3> strides,
                Index channels, Offset* to) {
  const auto at = [&](std::size_t axis, Index tile) {
    return (patch.spans[axis].first + tile) * strides[axis];
  };
  const auto step = static_cast<Offset>(patch.tiles[2] > 1 ? strides[2] * channels : 0);
  for (Index plane = 0; plane < patch.tiles[0]; ++plane) {
    for (Index row = 0; row < patch.tiles[1]; ++row, to += patch.tiles[2]) {
      const Index line = (patch.image * along[0] + at(0, plane)) * along[1] + at(1, row);
      const auto first = static_cast<Offset>((line * along[2] + at(2, 0)) * channels);
#pragma omp simd
      for (Offset column = 0; column < patch.tiles[2]; ++column) to[column] = first + column * step;
    }
  }
}

}  // namespace

InPlace::InPlace(const Call& call, const Schedule& schedule, const Sweep& sweep, Scratch& scratch)
    : source(source_of(call, schedule, sweep)),
      target(target_of(call, sweep)),
      factors(factors_of(call, sweep)),
      call_(call),
      in_source_(scratch.take<Offset>(sweep.block * call.pass.largest.tile_count())),
      in_target_(scratch.take<Offset>(sweep.block * call.pass.largest.tile_count())) {}

void InPlace::add(const Patch& patch, Index first) const {
  const Convolution& shape = call_.pass.shape;
  const auto& [planes, rows, columns] = shape.slides;
  if (source) {
    list_tiles(patch, {planes.source, rows.source, columns.source},
               {planes.stride, rows.stride, columns.stride}, shape.source_channels,
               in_source_ + first);
  }
  if (target || factors) {
    list_tiles(patch, {planes.target, rows.target, columns.target}, {1, 1, 1},
               shape.target_channels, in_target_ + first);
  }
}

void InPlace::redirect_gradient(Product& product, Index strip) const {
  if (factors) {
    const Index lanes = call_.pass.lanes;
    product.vectors = {const_cast<float*>(factors) + strip * lanes, lanes};
    product.vector_places = in_target_;
  }
  if (!source) return;
  product.scalars = source;
  product.terms.data = in_source_;
  product.next_scalars = 0;
}

void InPlace::redirect(Product& product, Index strip) const {
  const Index lanes = call_.pass.lanes;
  if (source) {
    product.scalars = source;
    product.rows.data = in_source_;
    product.next_scalars = 0;
  }
  if (target) {
    product.result = {target + strip * lanes, lanes};
    product.places = in_target_;
    if (!call_.io.is_backward()) {
      product.bias = call_.io.output_constants({0, strip}) + fused::kBias * lanes;
    }
  }
}

}  // namespace mkldnn_bn::dense
