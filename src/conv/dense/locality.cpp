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

Locality::Locality(const Pass& pass, const Kernels& kernels, const Tensors& tensors, Index patches,
                   Scratch& store, Scratch& scratch)
    : pass_(pass),
      kernels_(kernels),
      tensors_(tensors),
      source_steps_(steps_of(pass.largest.source)),
      target_steps_(steps_of(pass.largest.target)),
      inputs_(places_in(pass.largest.source)),
      outputs_(places_in(pass.largest.target)),
      findings_size_(padded(1 + 2 * outputs_ + pass.phases)),
      tolerated_(pass.backward ? kToleratedInGradients : kTolerated),
      findings_(store.take<Offset>(patches * findings_size_)) {
  Index either = 1, longest = 0;
  for (std::size_t axis = 0; axis < 3; ++axis) {
    either *= std::max(pass.largest.source[axis].length(), pass.largest.target[axis].length());
    longest = std::max(longest, pass.largest.target[axis].length());
  }
  // The kernels round their count up, and a distance looks up to a plane further.
  const Index slack = pass.lanes + source_steps_[0] * pass.axes[0].together;
  magnitudes_ = scratch.take(inputs_ + pass.lanes);
  for (float*& each : distances_) each = scratch.take(inputs_ + pass.lanes);
  for (float*& each : partial_) each = scratch.take(either);
  for (float*& each : runs_) each = scratch.take(pass.largest.source[2].length());
  in_window_ = scratch.take(outputs_);
  in_tile_ = scratch.take(outputs_);
  for (float*& each : variation_) each = scratch.take(outputs_);
  extents_ = scratch.take<Offset>(2 * longest);
  source_ = scratch.take((inputs_ + slack) * pass.lanes);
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

void Locality::examine(const Patch& patch, Index index, Range strips) const {
  const Survey found = survey(patch);
  *findings(index).sums = 0;
  if (!found.has_small && !found.has_repeats) return;
  reduce(patch, magnitudes_, {Extent::window, Extent::window, Extent::window}, in_window_);
  if (found.has_outliers) {
    reduce(patch, magnitudes_, {Extent::tile, Extent::tile, Extent::tile}, in_tile_);
  }
  if (found.has_repeats) find_flat(patch, strips);
  assign_sums(patch, findings(index), found);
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
        if (axis == 2) {
          reduce_row(values, step, largest, sizes[2]);
          continue;
        }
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

void Locality::reduce_row(const float* values, Index step, float* largest, Index outputs) const {
  // A long filter's extents overlap. So each value first becomes the largest of a run of them,
  // whose length doubles for as long as it fits every extent.
  Index shortest = extents_[1], length = 0, run = 1;
  for (const Offset* extent = extents_; extent != extents_ + 2 * outputs; extent += 2) {
    shortest = std::min<Index>(shortest, extent[1]);
    length = std::max(length, extent[0] + (extent[1] - 1) * step + 1);
  }
  for (std::size_t turn = 0; 2 * run <= shortest; run *= 2, ++turn) {
    float* doubled = runs_[turn % 2];
    length -= run * step;
#pragma omp simd
    for (Index x = 0; x < length; ++x) {
      const float first = values[x], second = values[x + run * step];
      doubled[x] = first < second ? second : first;
    }
    values = doubled;
  }
  for (Index x = 0; x < outputs; ++x) {
    const Index first = extents_[2 * x], last = extents_[2 * x + 1] - run;
    float most = last < 0 ? 0 : values[first + last * step];
    for (Index i = 0; i < last; i += run) most = std::max(most, values[first + i * step]);
    largest[x] = most;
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

void Locality::find_flat(const Patch& patch, Range strips) const {
  // Along an axis with one tap there is no step, and nothing counts as constant.
  Sizes steps{}, counts{};
  for (std::size_t axis = 0; axis < 3; ++axis) {
    if (pairs_of(pass_.axes[axis], kAbsent).size() == 0) continue;
    steps[axis] = pass_.axes[axis].together * source_steps_[axis];
    counts[axis] = patch.source[0].length() * source_steps_[0] - steps[axis];
    std::fill_n(distances_[axis], round_up(counts[axis], pass_.lanes), 0.F);
  }
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    tensors_.read_source(patch, {strip, strip + 1}, {source_, 0});
    for (std::size_t axis = 0; axis < 3; ++axis) {
      kernels_.add_distances(source_, counts[axis], steps[axis], distances_[axis]);
    }
  }
  for (std::size_t axis = 0; axis < 3; ++axis) {
    if (steps[axis] == 0) {
      std::fill_n(variation_[axis], outputs_, kInfinity);
      continue;
    }
    kernels_.survey(distances_[axis], counts[axis], kLargest);  // which replaces NaN
    std::array kinds{Extent::window, Extent::window, Extent::window};
    kinds[axis] = Extent::pairs;
    reduce(patch, distances_[axis], kinds, variation_[axis]);
  }
}

void Locality::assign_sums(const Patch& patch, const Findings& found, const Survey& survey) const {
  const Axes& axes = pass_.axes;
  Offset* choices = found.choices;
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
      found.windows[sums - 1] = window.source * pass_.lanes;
      return sums++;
    };
    for_each_window(pass_, patch, phase,
                    [&](const Window& window) { choices[window.output] = choose(window); });
    found.ends[phase] = sums;
  }
  *found.sums = sums;
}

}  // namespace mkldnn_bn::dense
