#include "exactness.h"

#include <atomic>
#include <cmath>

#include "base/dispatch.h"
#include "norm/channels.h"

namespace mkldnn_bn::dense {
namespace {

constexpr int kFixedPointBits = 16;
// Each run of values is judged on its own scale, so that the test can end early.
constexpr Index kRun = 256;
// Times the largest value that the source may have, this still fits a float32.
constexpr float kLargestWeight = 0x1p16F;
// The largest weight over the mean of the others. That of a trained layer stays below about 100.
constexpr double kLargestSpike = 256;
// A weight is zero by chance far less often than once in this many.
constexpr Index kWeightsPerHole = Index{1} << 14;
// The roundings of a sum's equal terms all go one way, and a transform magnifies that. It takes
// about this many channels in a row, whose weights differ by less than this part.
constexpr Index kLeastAlike = 32;
constexpr float kLikeness = 0x1p-8F;

bool is_fixed_point(Values values, Index first) {
  const Index end = std::min(first + kRun, values.count);
  double run[kRun], largest = 0;
  with_dtype(values.dtype, [&](auto dtype) {
    for (Index i = first; i < end; ++i) run[i - first] = read(values.data, dtype, i);
  });
  for (Index i = first; i < end; ++i) largest = std::max(largest, std::abs(run[i - first]));
  if (!std::isfinite(largest)) return false;
  int exponent = 0;
  std::frexp(largest, &exponent);
  const double scale = std::ldexp(1.0, kFixedPointBits - exponent);
  for (Index i = first; i < end; ++i) {
    const double scaled = run[i - first] * scale;
    if (std::isnan(scaled) || scaled != static_cast<int>(scaled)) return false;
  }
  return true;
}

// Whether kLeastAlike filters are alike, which lie `step` weights apart from the one at `first` on.
bool are_alike(const WeightLayout& layout, const void* weight, Index first, Index step) {
  for (Index other = 1; other < kLeastAlike; ++other) {
    for (Index tap = 0; tap < layout.taps; ++tap) {
      const Index place = first + tap * layout.tap_step();
      const auto value = read_as<float>(weight, place);
      const float distance = std::abs(read_as<float>(weight, place + other * step) - value);
      if (distance >= kLikeness * std::abs(value)) return false;
    }
  }
  return true;
}

// Whether such filters start in one outer channel. Forward sums along one side, and backward along
// the other.
bool starts_alike(const WeightLayout& layout, const void* weight, Index outer) {
  const Index length = layout.inner * layout.taps, step = layout.inner_step();
  for (Index inner = 0; inner + kLeastAlike <= layout.inner; inner += kLeastAlike) {
    if (are_alike(layout, weight, outer * length + inner * step, step)) return true;
  }
  if (outer % kLeastAlike != 0 || outer + kLeastAlike > layout.outer) return false;
  for (Index inner = 0; inner < layout.inner; ++inner) {
    if (are_alike(layout, weight, outer * length + inner * step, length)) return true;
  }
  return false;
}

// A hole is a tap that is zero, in a filter whose other taps are not all zero.
class Holes {
 public:
  Holes(const WeightLayout& layout, const void* weight) : layout_(layout), weight_(weight) {}

  void look_at(Index outer) {
    for (Index inner = 0; inner < layout_.inner && !are_meant(); ++inner) {
      Index zeros = 0;
      for (Index tap = 0; tap < layout_.taps; ++tap) zeros += is_zero(outer, inner, tap);
      if (zeros == 0 || zeros == layout_.taps) continue;
      count_ += zeros;
      for (Index tap = 0; tap < layout_.taps; ++tap) {
        if (is_masked(outer, inner, tap)) masked_ = true;
      }
    }
  }

  // Whether a mask or pruning made them, and not chance.
  [[nodiscard]] bool are_meant() const {
    return masked_ || count_ > layout_.size() / kWeightsPerHole;
  }

 private:
  [[nodiscard]] bool is_zero(Index outer, Index inner, Index tap) const {
    const WeightLayout& w = layout_;
    const Index place = outer * w.inner * w.taps + inner * w.inner_step() + tap * w.tap_step();
    return read_as<float>(weight_, place) == 0;
  }

  // Whether a tap is zero for the whole of one of this filter's two channels.
  [[nodiscard]] bool is_masked(Index outer, Index inner, Index tap) const {
    const Index width = layout_.outer / layout_.groups, first = outer - outer % width;
    Index across = 0, down = 0;
    while (across < layout_.inner && is_zero(outer, across, tap)) ++across;
    while (down < width && is_zero(first + down, inner, tap)) ++down;
    return across == layout_.inner || down == width;
  }

  const WeightLayout& layout_;
  const void* weight_;
  std::atomic<Index> count_ = 0;
  std::atomic<bool> masked_ = false;
};

}  // namespace

bool are_fixed_point(Values first, Values second) {
  for (Index start = 0; start < std::max(first.count, second.count); start += kRun) {
    if (!is_fixed_point(first, start) || !is_fixed_point(second, start)) return false;
  }
  return true;
}

FilterKind classify(const WeightLayout& layout, const void* weight, int threads) {
  if (are_fixed_point({weight, layout.size()})) return FilterKind::delicate;
  const Kernels kernels = simd::select_kernels(Choice{});
  const Index length = layout.inner * layout.taps;
  std::vector<Spread> rows(layout.outer);
  Holes holes(layout, weight);
  std::atomic<bool> repeats = false;
  parallel(threads_for(layout.size() * 4, threads), [&](Worker worker) {
    const Range own = worker.share(layout.outer);
    for (Index outer = own.begin; outer < own.end; ++outer) {
      rows[outer] = kernels.spread(static_cast<const float*>(weight) + outer * length, length);
      if (rows[outer].least == 0 && rows[outer].largest > 0) holes.look_at(outer);
      if (!repeats && starts_alike(layout, weight, outer)) repeats = true;
    }
  });
  double sum = 0, largest = 0;
  for (const Spread& row : rows) {
    sum += row.sum;
    largest = std::max<double>(largest, row.largest);
  }
  const double others = (sum - largest) / static_cast<double>(layout.size() - 1);
  if (!std::isfinite(sum)) return FilterKind::not_finite;
  const bool has_spike = largest > kLargestWeight || largest > kLargestSpike * others;
  return holes.are_meant() || has_spike || repeats ? FilterKind::delicate : FilterKind::ordinary;
}

}  // namespace mkldnn_bn::dense
