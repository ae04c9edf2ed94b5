#include "locality.h"

#include <limits>

namespace mkldnn_bn::dense {
namespace {

// A transform's rounding is about 1e-6 of its tile's largest value. A gradient spans many orders of
// magnitude on ordinary data, so it is allowed more.
constexpr float kTolerated = 1 << 8, kToleratedInGradients = 1 << 16;
// Larger values could overflow in a transform, though a direct sum would not.
constexpr float kLargest = 0x1p100F;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Offset kZero = 0;  // the sum for a window of zeros

// The windows of two steps share a place, so if both are constant then they are equal.
bool windows_overlap(const Axis& axis, Range pairs) { return pairs.size() >= axis.views; }

// The first places of the neighbours that must be equal for a window to count as constant. A phase
// with one tap goes by the window of all phases, since its tile's rounding comes from those.
Range pairs_of(const Axis& axis, Index phase) {
  Range window = axis.window(phase);
  if (window.size() < 2) window = axis.window(kAbsent);
  return {window.begin, window.end - 1};
}

}  // namespace

Locality::Locality(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Index slice,
                   Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      slice_(slice),
      source_steps_(steps_of(pass.largest.source)),
      target_steps_(steps_of(pass.largest.target)),
      inputs_(places_in(pass.largest.source)),
      outputs_(places_in(pass.largest.target)),
      source_strip_(padded(inputs_ * pass.lanes)),
      weights_strip_(padded(pass.direct_links.count() * pass.source_width() * pass.lanes)),
      tolerated_(pass.backward ? kToleratedInGradients : kTolerated) {
  const Index patches = pass.patches_per_block;
  Index either = 1, longest = 0;
  for (std::size_t axis = 0; axis < 3; ++axis) {
    either *= std::max(pass.largest.source[axis].length(), pass.largest.target[axis].length());
    longest = std::max(longest, pass.largest.target[axis].length());
  }
  // The kernels round their count up, and a distance looks up to a plane further.
  const Index slack = pass.lanes + source_steps_[0] * pass.axes[0].together;
  magnitudes_ = scratch.take(inputs_ + pass.lanes);
  distances_ = scratch.take(inputs_ + pass.lanes);
  for (float*& each : partial_) each = scratch.take(either);
  in_window_ = scratch.take(outputs_);
  in_tile_ = scratch.take(outputs_);
  for (float*& each : variation_) each = scratch.take(outputs_);
  extents_ = scratch.take<Offset>(2 * longest);
  source_ = scratch.take(pass.source_strips * source_strip_ + slack * pass.lanes);
  choices_ = scratch.take<Offset>(patches * outputs_);
  windows_ = scratch.take<Offset>(outputs_);
  ends_ = scratch.take<Offset>(pass.phases);
  terms_ = scratch.take<Offset>(pass.direct_links.count() * pass.source_width());
  weights_ = scratch.take(slice * weights_strip_);
  sums_ = scratch.take(patches * slice * (outputs_ + 1) * pass.lanes);
}

void Locality::measure(const Patch& patch, Index plane, Ring ring, bool is_first_strip) const {
  float* sums = magnitudes_ + plane * source_steps_[0];
  const Index count = patch.source[1].length() * source_steps_[1];
  if (is_first_strip) std::fill_n(sums, round_up(count, pass_.lanes), 0.F);
  kernels_.add_magnitudes(ring.data, count, sums);
}

Locality::Survey Locality::survey(const Patch& patch) const {
  const std::array<Line, 3>& lines = patch.source;
  // The places that this patch does not use count as padding.
  for (Index plane = 0; plane < lines[0].length(); ++plane) {
    float* row = magnitudes_ + plane * source_steps_[0];
    for (Index y = 0; y < source_steps_[0] / source_steps_[1]; ++y, row += source_steps_[1]) {
      std::fill(row + (y < lines[1].length() ? lines[2].length() : 0), row + source_steps_[1], 0.F);
    }
  }
  const Index count = lines[0].length() * source_steps_[0];
  const Magnitudes found = kernels_.survey(magnitudes_, count, kLargest);
  Survey result;
  result.has_outliers = found.largest == kInfinity || found.least * tolerated_ < found.largest;
  result.has_small = result.has_outliers || pass_.has_empty_windows ||
                     found.nonzero < lines[0].inside() * lines[1].inside() * lines[2].inside();
  for (std::size_t axis = 0; axis < 3; ++axis) {
    const Axis& along = pass_.axes[axis];
    const Index step = along.together * source_steps_[axis];
    if (along.slide.size == 1 || result.has_repeats || step >= count) continue;
    result.has_repeats = kernels_.has_repeats(magnitudes_, count - step, step);
  }
  return result;
}

void Locality::examine(const Patch& patch, Index index) {
  const Survey found = survey(patch);
  found_[index] = {found.has_small || found.has_repeats, 0};
  if (!found_[index].any) return;
  reduce(patch, magnitudes_, {Extent::window, Extent::window, Extent::window}, in_window_);
  if (found.has_outliers) {
    reduce(patch, magnitudes_, {Extent::tile, Extent::tile, Extent::tile}, in_tile_);
  }
  if (found.has_outliers || found.has_repeats) read_source(patch);
  for (std::size_t axis = 0; found.has_repeats && axis < 3; ++axis) find_flat(patch, axis);
  assign_sums(patch, index, found);
}

void Locality::reduce(const Patch& patch, const float* from, std::array<Extent, 3> kinds,
                      float* to) const {
  Sizes steps = source_steps_;
  Sizes sizes{patch.source[0].length(), patch.source[1].length(), patch.source[2].length()};
  for (std::size_t axis = 0; axis < 3; ++axis) {
    const Axis& along = pass_.axes[axis];
    if (axis < 2 && sizes[axis] == 1 && patch.target[axis].length() == 1) continue;
    sizes[axis] = patch.target[axis].length();
    list_extents(along, sizes[axis], kinds[axis]);
    const Sizes written = axis == 2 ? target_steps_ : Sizes{sizes[1] * sizes[2], sizes[2], 1};
    float* result = axis == 2 ? to : partial_[axis];
    const Index step = along.together * steps[axis];
    for (Index plane = 0; plane < sizes[0]; ++plane) {
      for (Index row = 0; row < sizes[1]; ++row) {
        float* largest = result + plane * written[0] + row * written[1];
        const Offset* extent = extents_ + 2 * (axis == 0 ? plane : axis == 1 ? row : 0);
        const float* values = from + (axis == 0 ? extent[0] : plane) * steps[0] +
                              (axis == 1 ? extent[0] : row) * steps[1];
        for (Index x = 0; axis == 2 && x < sizes[2]; ++x, extent += 2) {
          float most = 0;
          for (Index i = 0; i < extent[1]; ++i) most = std::max(most, values[extent[0] + i * step]);
          largest[x] = most;
        }
        if (axis == 2) continue;
        std::fill_n(largest, sizes[2], 0.F);
        for (Index i = 0; i < extent[1]; ++i, values += step) {
#pragma omp simd
          for (Index x = 0; x < sizes[2]; ++x) largest[x] = std::max(largest[x], values[x]);
        }
      }
    }
    from = result;
    steps = written;
  }
}

void Locality::list_extents(const Axis& axis, Index outputs, Extent kind) const {
  // The steps that share their rounding.
  const Index tile = is_local(axis.algorithm()) ? 1 : axis.algorithm().tile;
  for (Index phase = 0; phase < axis.phases; ++phase) {
    Range places = kind == Extent::pairs ? pairs_of(axis, phase) : axis.window(phase);
    if (kind == Extent::tile) {
      places = axis.support(phase);
      places.end += (tile - 1) * axis.views;
    }
    for (Index step = 0; step * axis.phases * axis.together < outputs; ++step) {
      const Index first = (kind == Extent::tile ? step - step % tile : step) * axis.views;
      for (Index lattice = 0; lattice < axis.together; ++lattice) {
        Offset* extent = extents_ + 2 * ((step * axis.phases + phase) * axis.together + lattice);
        extent[0] = (first + places.begin) * axis.together + lattice;
        extent[1] = places.size();
      }
    }
  }
}

void Locality::read_source(const Patch& patch) {
  if (!std::exchange(has_terms_, true)) {
    pass_.direct_links.fill_offsets(terms_, {0, pass_.source_width()}, pass_.lanes, source_strip_);
  }
  tensors_.read_source(patch, {0, pass_.source_strips}, {source_, source_strip_});
}

void Locality::find_flat(const Patch& patch, std::size_t axis) const {
  const Axis& along = pass_.axes[axis];
  if (pairs_of(along, kAbsent).size() == 0) {
    std::fill_n(variation_[axis], outputs_, kInfinity);
    return;
  }
  const Index step = along.together * source_steps_[axis];
  const Index count = patch.source[0].length() * source_steps_[0] - step;
  std::fill_n(distances_, round_up(count, pass_.lanes), 0.F);
  for (Index strip = 0; strip < pass_.source_strips; ++strip) {
    kernels_.add_distances(source(strip), count, step, distances_);
  }
  kernels_.survey(distances_, count, kLargest);  // which replaces NaN
  std::array kinds{Extent::window, Extent::window, Extent::window};
  kinds[axis] = Extent::pairs;
  reduce(patch, distances_, kinds, variation_[axis]);
}

void Locality::assign_sums(const Patch& patch, Index index, const Survey& survey) {
  const Axes& axes = pass_.axes;
  Offset* choices = choices_ + index * outputs_;
  Offset sums = 1;
  for (Index phase = 0; phase < pass_.phases; ++phase) {
    const Sizes first = phase_along_axes(axes, phase);
    // Along each axis, the places back to the last step's output, if its sum can be shared.
    Sizes back{};
    for (std::size_t i = 0; i < 3; ++i) {
      const bool shares = windows_overlap(axes[i], pairs_of(axes[i], first[i]));
      back[i] = shares ? patch.target[i].inner * target_steps_[i] : 0;
    }
    const auto choose = [&](const Window& window) -> Offset {
      const Index output = window.output;
      const float magnitude = in_window_[output];
      if (magnitude == 0) return kZero;
      bool direct = survey.has_outliers &&
                    (in_tile_[output] == kInfinity || magnitude * tolerated_ < in_tile_[output]);
      for (std::size_t i = 3; survey.has_repeats && i-- > 0;) {
        if (variation_[i][output] != 0) continue;
        direct = true;
        if (back[i] > 0 && window.at[i] >= axes[i].together &&
            variation_[i][output - back[i]] == 0) {
          return choices[output - back[i]];
        }
      }
      if (!direct) return kAbsent;
      windows_[sums - 1] = window.source * pass_.lanes;
      return sums++;
    };
    for_each_window(pass_, patch, phase,
                    [&](const Window& window) { choices[window.output] = choose(window); });
    ends_[phase] = sums;
  }
  found_[index].sums = sums;
}

void Locality::sum(Index index, Index first, Index strips, Lookahead& ahead) const {
  if (!found_[index].any) return;
  const Index lanes = pass_.lanes, channels = pass_.source_width();
  const Index strip = found_[index].sums * lanes;
  for (Index i = 0; i < strips; ++i) std::fill_n(sums(index, i), lanes, 0.F);
  const Links& links = pass_.direct_links;
  for (const Run& run : links.runs) {
    const Index begin = run.phase == 0 ? 1 : ends_[run.phase - 1], end = ends_[run.phase];
    const Product whole{source(0),
                        {windows_ + begin - 1, end - begin},
                        {terms_, links.count() * channels},
                        {weights(first), weights_strip_},
                        {sums(index, 0) + begin * lanes, strip},
                        strips,
                        0,
                        lanes};
    if (begin < end) kernels_.multiply(links.part_of(whole, run, lanes), ahead);
  }
}

void Locality::replace(const Patch& patch, Index index, Index plane, Index strip,
                       Ring target) const {
  if (!found_[index].any) return;
  const Offset* choices = choices_ + index * outputs_ + plane * target_steps_[0];
  for (Index row = 0; row < patch.target[1].length(); ++row) {
    kernels_.select(sums(index, strip),
                    {choices + row * target_steps_[1], patch.target[2].length()},
                    target.data + row * target.pitch);
  }
}

}  // namespace mkldnn_bn::dense
