#include "sweeper.h"

#include <utility>

#include "base/dispatch.h"

namespace mkldnn_bn::dense {
namespace {

using fused::Origin;
using fused::Rows;

// The blocks whose gradients are added up in the transformed space, which magnifies their rounding.
constexpr Index kBlocksPerSum = 32;

Index length(Range range) { return range.end - range.begin; }

}  // namespace

Buffers::Buffers(const Pass& pass, const Sweep& sweep) {
  // The odd lines keep neighbouring strips and points in different cache sets.
  constexpr Index line = fused::kLine / sizeof(float);
  const auto padded = [](Index floats) { return round_up(floats, 2 * line) + line; };
  const Index halo = pass.tiling.filter - 1, side = pass.tiling.side;
  const Index sources = ceil_div(pass.source_strips, sweep.parts);
  tile = pass.tiling.step * pass.lanes;
  tiles = padded(pass.patches_per_block * pass.largest.rows * pass.largest.columns * tile);
  channels = std::min(sources * pass.lanes, pass.source.channels);
  point = padded(pass.filter.depth * channels * pass.lanes);
  strip = padded(pass.tiling.points * point);
  pitch = (pass.largest.columns * side + halo) * pass.lanes;

  Index used = 0;
  const auto take = [&](Index floats) {
    return std::exchange(used, used + round_up(floats, line));
  };
  source = take(pass.filter.depth * sources * tiles);
  target = take(std::min(kPanelChannels / pass.lanes, sweep.slice) * tiles);
  weights = take(sweep.multiplies ? sweep.slice * strip : 0);
  gradient = take(sweep.correlates ? sweep.slice * strip : 0);
  ring = take((pass.largest.rows * side + halo) * pitch);
  spare = take((pass.largest.rows * side + halo) * pitch);
  taps = take(channels * pass.filter.depth * pass.filter.size * pass.filter.size * pass.lanes);
  end = used + point;  // the products fetch this far ahead
}

Sweeper::Sweeper(const Call& call, const Sweep& sweep, float* scratch)
    : call_(call),
      pass_(call.pass),
      sweep_(sweep),
      at_(pass_, sweep),
      kernels_(simd::select_kernels(Choice{pass_.filter.size == 3})),
      weight_strips_(pass_),
      memory_(scratch) {}

void Sweeper::run(Worker worker, bool adds_bias) {
  sweep_.for_each_task(worker, [&](const Task& task) {
    adds_bias_ = adds_bias && task.strips.begin == 0;
    if (sweep_.multiplies) transform_weights(task);
    if (!sweep_.correlates) {
      return walk(task, {pass_.first_patch(task.units.begin), pass_.first_patch(task.units.end)},
                  0);
    }
    for (Index chunk = task.units.begin; chunk < task.units.end; ++chunk) {
      const Index first = pass_.first_patch(pass_.first_group(chunk));
      walk(task, {first, pass_.first_patch(pass_.first_group(chunk + 1))}, chunk);
    }
  });
}

void Sweeper::transform_weights(const Task& task) {
  float* taps = memory_ + at_.taps;
  const Index count = pass_.source.channels;
  for (Index strip = task.strips.begin; strip < task.strips.end; ++strip) {
    if (strip >= transformed_.begin && strip < transformed_.end) continue;
    weight_strips_.load(call_.weight, strip, {0, count}, taps);
    float* to = memory_ + at_.weights + (strip - task.slice.begin) * at_.strip;
    for (Index plane = 0; plane < pass_.filter.depth; ++plane, to += count * pass_.lanes) {
      kernels_.transform_weights(weight_strips_.taps(taps, plane), count, to, at_.point);
    }
  }
  transformed_ = task.strips;
}

void Sweeper::walk(const Task& task, Range patches, Index chunk) {
  const Index blocks = ceil_div(length(patches), pass_.patches_per_block);
  const auto block = [&](Index i) {
    return Range{patches.begin + length(patches) * i / blocks,
                 patches.begin + length(patches) * (i + 1) / blocks};
  };
  const Index panels = ceil_div(length(task.strips), kPanelChannels / pass_.lanes);
  for (Index i = 0; i < blocks; ++i) {
    const Index tiles = read_source(task, block(i));
    look_ahead(task, {block(i).end, std::min(block(i + 1).end, pass_.patches)});
    const Index work = tiles * pass_.tiling.points * pass_.filter.depth * length(task.strips) *
                       length(channels(task.sources)) * (sweep_.multiplies + sweep_.correlates);
    pace(ahead_, work / kernels_.work_per_fetch);
    for (Index panel = 0; panel < panels; ++panel) {
      const Range strips{task.strips.begin + length(task.strips) * panel / panels,
                         task.strips.begin + length(task.strips) * (panel + 1) / panels};
      if (sweep_.correlates) read_target(strips, block(i));
      multiply(task, strips, tiles, i % kBlocksPerSum > 0);
      if (sweep_.multiplies) write_target(strips, block(i));
    }
    if (sweep_.correlates && ((i + 1) % kBlocksPerSum == 0 || i + 1 == blocks)) {
      store_gradient(task, chunk, i >= kBlocksPerSum);
    }
  }
}

void Sweeper::look_ahead(const Task& task, Range patches) {
  reset(ahead_);
  for (Index index = patches.begin; index < patches.end; ++index) {
    const Patch patch = pass_.patch(index);
    // The planes before the last were read for the last plane of the target.
    const Window from = window(patch, pass_.filter.depth - 1, task.sources.begin);
    call_.io.will_read(ahead_, from.origin, from.rows, length(task.sources));
    call_.io.will_write(ahead_, origin(patch, task.strips.begin), {0, patch.height, patch.width},
                        length(task.strips));
  }
}

Index Sweeper::read_source(const Task& task, Range patches) {
  const Filter& f = pass_.filter;
  const Index lanes = pass_.lanes;
  Index tiles = 0;
  for (Index index = patches.begin; index < patches.end; ++index) {
    const Patch patch = pass_.patch(index);
    float* to = memory_ + at_.source + tiles * at_.tile;
    for (Index plane = 0; plane < f.depth; ++plane) {
      Window from = window(patch, plane, task.sources.begin);
      const bool whole = from.rows.end - from.rows.begin == patch.grid.rows * 4 + 2 &&
                         from.rows.width == patch.grid.columns * 4 + 2;
      if (f.size == 3 && !whole) clear_ring(patch.grid, 2);
      // The source's positions that have the patch's own coordinates.
      const Rows own{f.top, f.top + std::min(patch.height, pass_.source.height - patch.row),
                     std::min(patch.width, pass_.source.width - patch.column)};
      const bool counts = adds_bias_ && plane == f.front && from.rows.begin < from.rows.end;
      for (; from.origin.strip < task.sources.end; ++from.origin.strip, to += at_.tiles) {
        const Ring halo = f.size == 3 ? ring(at_.ring) : Ring{to, 0};
        call_.io.read(from.origin, from.rows, {halo.data + from.column * lanes, halo.pitch},
                      ring(at_.spare));
        if (counts) {
          call_.bias_sums->add_to_bias({halo.data + f.left * lanes, halo.pitch}, own, patch.group,
                                       from.origin.strip);
        }
        if (f.size == 3) kernels_.transform_source(halo, patch.grid, to);
      }
    }
    tiles += patch.grid.rows * patch.grid.columns;
  }
  return tiles;
}

void Sweeper::read_target(Range strips, Range patches) {
  float* first = memory_ + at_.target;
  for (Index index = patches.begin; index < patches.end; ++index) {
    const Patch patch = pass_.patch(index);
    const bool winograd = pass_.filter.size == 3;
    if (winograd && (patch.height % 4 != 0 || patch.width % 4 != 0)) clear_ring(patch.grid, 0);
    float* to = first;
    for (Index strip = strips.begin; strip < strips.end; ++strip, to += at_.tiles) {
      const Ring values = winograd ? ring(at_.ring) : Ring{to, 0};
      call_.io.read_activated(origin(patch, strip), {0, patch.height, patch.width}, values);
      if (winograd) kernels_.transform_target(values, patch.grid, to);
    }
    first += patch.grid.rows * patch.grid.columns * at_.tile;
  }
}

// A point of the target gives its share of the weight's gradient, and is then overwritten.
void Sweeper::multiply(const Task& task, Range strips, Index tiles, bool adds_gradient) {
  const Index count = length(channels(task.sources)), lanes = pass_.lanes;
  for (Index point = 0; point < pass_.tiling.points; ++point) {
    const auto product = [&](Index weights, Index plane, bool add) {
      const Index source = at_.source + plane * length(task.sources) * at_.tiles + point * lanes;
      weights += (strips.begin - task.slice.begin) * at_.strip + point * at_.point;
      return Product{{memory_ + source, at_.tiles},
                     {memory_ + weights + plane * count * lanes, at_.strip},
                     {memory_ + at_.target + point * lanes, at_.tiles},
                     tiles,
                     count,
                     length(strips),
                     add};
    };
    for (Index plane = 0; sweep_.correlates && plane < pass_.filter.depth; ++plane) {
      kernels_.correlate(product(at_.gradient, plane, adds_gradient), ahead_);
    }
    for (Index plane = 0; sweep_.multiplies && plane < pass_.filter.depth; ++plane) {
      kernels_.multiply(product(at_.weights, plane, plane > 0), ahead_);
    }
  }
}

void Sweeper::write_target(Range strips, Range patches) {
  float* first = memory_ + at_.target;
  for (Index index = patches.begin; index < patches.end; ++index) {
    const Patch patch = pass_.patch(index);
    float* from = first;
    for (Index strip = strips.begin; strip < strips.end; ++strip, from += at_.tiles) {
      const Ring values = pass_.filter.size == 3 ? ring(at_.ring) : Ring{from, 0};
      if (pass_.filter.size == 3) kernels_.restore_target(from, patch.grid, values);
      call_.io.write(values, origin(patch, strip), {0, patch.height, patch.width}, patch.group,
                     ring(at_.spare));
    }
    first += patch.grid.rows * patch.grid.columns * at_.tile;
  }
}

void Sweeper::store_gradient(const Task& task, Index chunk, bool add) {
  void* to = chunk == 0 ? call_.grad_weight : call_.chunk_gradients + (chunk - 1) * pass_.weights;
  float* taps = memory_ + at_.taps;
  const Range sources = channels(task.sources);
  for (Index strip = task.strips.begin; strip < task.strips.end; ++strip) {
    if (add) weight_strips_.load(to, strip, sources, taps);
    const float* from = memory_ + at_.gradient + (strip - task.slice.begin) * at_.strip;
    for (Index plane = 0; plane < pass_.filter.depth; ++plane) {
      kernels_.restore_gradient(from + plane * length(sources) * pass_.lanes, at_.point,
                                length(sources), weight_strips_.taps(taps, plane), add);
    }
    weight_strips_.store(taps, strip, sources, to);
  }
}

Sweeper::Window Sweeper::window(const Patch& patch, Index plane, Index strip) const {
  const Volume& source = pass_.source;
  const Filter& f = pass_.filter;
  const Index depth = patch.plane + plane - f.front;
  if (depth < 0 || depth >= source.planes) return {{patch.image, strip}, {0, 0, 0}, 0};
  const Index top = patch.row - f.top, left = patch.column - f.left;
  const Index first = std::max(left, Index{0});
  const Index end = std::min(left + patch.width + f.size - 1, source.width);
  return {{patch.image, strip, depth * source.height + top, first},
          {std::max(-top, Index{0}), std::min(patch.height + f.size - 1, source.height - top),
           end - first},
          first - left};
}

Origin Sweeper::origin(const Patch& patch, Index strip) const {
  return {patch.image, strip, patch.plane * pass_.target.height + patch.row, patch.column};
}

Range Sweeper::channels(Range sources) const {
  return {sources.begin * pass_.lanes, std::min(sources.end * pass_.lanes, pass_.source.channels)};
}

void Sweeper::clear_ring(Grid grid, Index halo) const {
  std::fill_n(memory_ + at_.ring, (grid.rows * pass_.tiling.side + halo) * at_.pitch, 0.F);
}

}  // namespace mkldnn_bn::dense
