// The build compiles this file once per instruction set, and names each copy's entry point
// MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "adjacent.h"
#include "winograd.h"

namespace mkldnn_bn::dense {
namespace {

void multiply(const Product& p, Lookahead& ahead) {
  if (multiply_adjacent(p, ahead)) return;
  if (p.strips <= kMaxStrips && p.terms.count <= terms_of_piece(p)) return multiply_piece(p, ahead);
  multiply_in_pieces(p, ahead);
}

MKLDNN_BN_INLINE V magnitude_of(V value) { return bit_cast<V>(bit_cast<Words>(value) & ~0U >> 1U); }

// Lane i of the result is the sum of the lanes of `vector(first + i)`. Every lane adds in the same
// order, so equal vectors have equal sums.
template <std::size_t Count, class Vector, std::size_t... I>
MKLDNN_BN_INLINE V lane_sums(Vector vector, Index first, std::index_sequence<I...> lanes) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    constexpr std::size_t half = Count / 2;
    const V a = lane_sums<half>(vector, first, lanes);
    const V b = lane_sums<half>(vector, first + half, lanes);
    return V{(I & half ? b : a)[I]...} + V{(I & half ? b : a)[I ^ half]...};
  }
}

template <class Vector>
MKLDNN_BN_INLINE void add_lane_magnitudes(Index count, float* sums, Vector vector) {
  const auto magnitude = [&](Index i) { return magnitude_of(vector(i)); };
  for (Index i = 0; i < count; i += kLanes) {
    const V found = lane_sums<kLanes>(magnitude, i, std::make_index_sequence<kLanes>{});
    store(sums + i, load<V>(sums + i) + found);
  }
}

__attribute__((flatten)) void add_magnitudes(const float* vectors, Index count, float* sums) {
  add_lane_magnitudes(count, sums, [=](Index i) { return at(vectors, i); });
}

__attribute__((flatten)) void add_distances(const float* vectors, Index count, Index step,
                                            float* sums) {
  add_lane_magnitudes(count, sums, [=](Index i) { return at(vectors, i) - at(vectors, i + step); });
}

V first_of(const float* values, Index count) {
  return count >= kLanes         ? load<V>(values)
         : first_lanes<V>(count) ? load_part<V>(values, 4 * count)
                                 : V{};
}

Magnitudes survey(float* values, Index count, float limit) {
  const V infinity = splat<V>(__builtin_inf());
  V largest{}, least = infinity;
  Condition<V> nonzero{};
  for (Index i = 0; i < count; i += kLanes) {
    const V given = first_of(values + i, count - i);
    const V value = given <= limit ? given : infinity;
    store(values + i, value);
    largest = at_least(largest, value);
    least = at_most(least, value == 0 ? infinity : value);
    nonzero -= value != 0;
  }
  Magnitudes result{0, infinity[0], 0};
  for (Index lane = 0; lane < kLanes; ++lane) {
    if (largest[lane] > result.largest) result.largest = largest[lane];
    if (least[lane] < result.least) result.least = least[lane];
    result.nonzero += nonzero[lane];
  }
  return result;
}

bool has_repeats(const float* values, Index count, Index step) {
  Condition<V> found{};
  for (Index i = 0; i < count; i += kLanes) {
    const V value = first_of(values + i, count - i);
    found |= (value == first_of(values + i + step, count - i)) & (value != 0);
  }
  return to_bits(found) != 0;
}

Spread spread(const float* values, Index count) {
  const V infinity = splat<V>(__builtin_inf());
  V least = infinity, largest{}, sum{};
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const V a = magnitude_of(at(values + i, 0)), b = magnitude_of(at(values + i, 1));
    least = at_most(least, at_most(a, b));
    largest = at_least(largest, at_least(a, b));
    sum += a + b;
  }
  for (; i < count; i += kLanes) {
    const V a = magnitude_of(first_of(values + i, count - i));
    least = at_most(least, first_lanes<V>(lesser(count - i, kLanes)) ? a : infinity);
    largest = at_least(largest, a);
    sum += a;
  }
  Spread result{least[0], 0, 0};
  for (Index lane = 0; lane < kLanes; ++lane) {
    if (least[lane] < result.least) result.least = least[lane];
    if (largest[lane] > result.largest) result.largest = largest[lane];
    result.sum += sum[lane];
  }
  return result;
}

MKLDNN_BN_INLINE float sum_of_lanes(V value) {
  float sum = 0;
  for (Index lane = 0; lane < kLanes; ++lane) sum += value[lane];
  return sum;
}

MKLDNN_BN_INLINE float largest_lane(V value) {
  float largest = 0;
  for (Index lane = 0; lane < kLanes; ++lane)
    largest = value[lane] > largest ? value[lane] : largest;
  return largest;
}

Scales find_doubts(const Filters& given) {
  const Filters f = given;
  V total{}, largest{}, least_taps[kMaxFilters];
  for (Index i = 0; i < f.count; ++i) {
    float* points = f.points + i * kLanes;
    const auto term = [&](Index point) {
      return f.gains[point] * magnitude_of(load<V>(points + f.point_offsets.data[point]));
    };
    V scale = term(f.point_offsets.count - 1);
    for (Index point = 0; point + 1 < f.point_offsets.count; point += 2) {
      scale = at_least(scale, at_least(term(point), term(point + 1)));
    }
    store(points, scale);
    total += scale;
    largest = at_least(largest, scale);
    V least = splat<V>(__builtin_inf());
    for (Index tap = 0; tap < f.tap_offsets.count; ++tap) {
      least = at_most(least, magnitude_of(at(f.taps + f.tap_offsets.data[tap], i)));
    }
    least_taps[i] = least;
  }
  // A filter's points may all cancel by chance, and their rounding does not. So it gets at least
  // the scale that its two channels have in the other filters.
  const V shares = total / sum_of_lanes(total);
  Index in_doubt = 0;
  for (Index i = 0; i < f.count; ++i) {
    const V own = at(f.points, i), usual = shares * sum_of_lanes(own);
    const auto is_low = (own > 0) & (usual > own);
    const V scale = is_low ? usual : own;
    const V doubt = least_taps[i] < scale * kLeastTap ? scale : V{};
    store(f.points + i * kLanes, doubt);
    in_doubt += to_bits(doubt > 0) != 0;
  }
  return {largest_lane(largest), in_doubt};
}

Lanes small_lanes(const float* taps, const float* scales) {
  return to_bits(magnitude_of(load<V>(taps)) < load<V>(scales) * kSmallTap);
}

bool correlate(const Pairs& p, float* doubt) {
  const V scale = at(doubt, kOpenScale), unit = 1 / at_least(splat<V>(0x1p-120), scale);
  V sum{}, squares{};
  for (Index i = 0; i < p.sources.count; ++i) {
    const V product = p.scalars[p.sources.data[i]] * load<V>(p.vectors + p.targets[i]);
    sum += product;
    squares += product * unit * (product * unit);
  }
  squares += at(doubt, kSquares);
  const V open = squares < kHarmless * kHarmless ? scale : V{};
  store(doubt + kOpenScale * kLanes, open);
  store(doubt + kSum * kLanes, at(doubt, kSum) + sum);
  store(doubt + kSquares * kLanes, squares);
  return to_bits(open != 0) != 0;
}

void mark_nonzero(const float* values, Index count, std::uint32_t bit, float* words) {
  const Words bits = Words{} + bit;
  for (Index i = 0; i < count; i += kLanes) {
    store(words + i, load<Words>(words + i) | (load<V>(values + i) != 0 ? bits : Words{}));
  }
}

Lanes overlap(const Pairs& p) {
  Words common{};
#pragma GCC unroll 4
  for (Index i = 0; i < p.sources.count; ++i) {
    common |=
        load<std::uint32_t>(p.scalars + p.sources.data[i]) & load<Words>(p.vectors + p.targets[i]);
  }
  return to_bits(common != 0);
}

void select(const float* vectors, Offsets choices, float* to) {
  for (Index i = 0; i < choices.count; ++i) {
    if (choices.data[i] >= 0) store(to + i * kLanes, at(vectors, choices.data[i]));
  }
}

void accumulate(const Lines& from, const Lines& to, Index starts, Index items) {
  for (Index start = 0; start < starts; ++start) {
    const float* term = from.data + from.starts[start];
    float* sum = to.data + to.starts[start];
    for (Index item = 0; item < items; ++item, term += from.item, sum += to.item) {
      store(sum, load<V>(sum) + load<V>(term));
    }
  }
}

void add_all(const Addends& terms, float* values, Index count) {
  double totals[kMaxTotals];
#pragma omp simd
  for (Index i = 0; i < count; ++i) totals[i] = load<float>(values + i);
  for (Index index = 0; index < terms.count; ++index) {
    const float* term = terms.first + index * terms.step;
    for (Index i = 0; i < count; i += kLineFloats) prefetch<3>(term + i, 2 * 4 * terms.step);
#pragma omp simd
    for (Index i = 0; i < count; ++i) totals[i] += term[i];
  }
#pragma omp simd
  for (Index i = 0; i < count; ++i) values[i] = static_cast<float>(totals[i]);
}

template <std::size_t... I>
const Transforms* all_transforms(std::index_sequence<I...> /*algorithms*/) {
  static constexpr Transforms kAll[] = {
      transforms_of<kAlgorithms[I].tile, kAlgorithms[I].taps>()...};
  return kAll;
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& /*choice*/) {
  return {
      multiply,      work_per_fetch, all_transforms(std::make_index_sequence<kAlgorithms.size()>{}),
      accumulate,    add_all,        add_magnitudes,
      add_distances, survey,         has_repeats,
      spread,        find_doubts,    small_lanes,
      correlate,     mark_nonzero,   overlap,
      select};
}

}  // namespace mkldnn_bn::dense
