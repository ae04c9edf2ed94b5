// What a norm layer does to one vector of values. The layer's own kernels and every stage use
// these.
#pragma once

#include "simd/vec.h"

namespace mkldnn_bn::simd {
namespace {

constexpr Index kMaxFloatTerms = 32;  // summed in float32 before they move to float64

template <class V>
struct Normalizer {
  V mean, scale, shift;

  MKLDNN_BN_INLINE V operator()(V x) const { return multiply_add(x - mean, scale, shift); }
};

// A vector in float64: one register for doubles, two for floats.
template <class T>
struct Wide {
  Doubles low{};
  Doubles high{};

  MKLDNN_BN_INLINE static Wide of(Vec<T> value) {
    return {to_doubles<0>(value), to_doubles<1>(value)};
  }

  MKLDNN_BN_INLINE void add_to(double* total) const {
    store(total, load<Doubles>(total) + low);
    if constexpr (sizeof(Real<T>) == 4) {
      store(total + kBytes / 8, load<Doubles>(total + kBytes / 8) + high);
    }
  }
};

// sum(x) and sum(x^2). Squares of float32 values are exact in float64, which leaves 29 bits for a
// large mean to take.
template <class T>
struct MomentSums {
  Wide<T> sum, squares;

  MKLDNN_BN_INLINE void add(Wide<T> x) {
    sum = {sum.low + x.low, sum.high + x.high};
    squares = {multiply_add(x.low, x.low, squares.low), multiply_add(x.high, x.high, squares.high)};
  }

  MKLDNN_BN_INLINE void move_sums_to(double* first, double* second) {
    sum.add_to(first);
    squares.add_to(second);
    sum = squares = {};
  }
};

// Two float32 sums, which their owner moves to float64 while they are short.
template <class T>
struct ShortSums {
  Vec<T> sum{}, products{};

  MKLDNN_BN_INLINE void move_sums_to(double* first, double* second) {
    Wide<T>::of(sum).add_to(first);
    Wide<T>::of(products).add_to(second);
    sum = products = splat<Vec<T>>(0);
  }
};

// sum(g) and sum(g * (x - centre) * unit); the power of two `unit` keeps the products in range.
template <class T>
struct CentredSums : ShortSums<T> {
  Vec<T> centre, unit;

  CentredSums(Vec<T> centre, Vec<T> unit) : centre(centre), unit(unit) {}

  MKLDNN_BN_INLINE void add(Vec<T> g, Vec<T> x) {
    this->sum += g;
    this->products = multiply_add(g, (x - centre) * unit, this->products);
  }
};

}  // namespace
}  // namespace mkldnn_bn::simd
