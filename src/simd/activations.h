// Each activation gives its value at z, and the gradient behind it for an incoming dy.
// Comparisons are written so that the kinks and NaN come out as they do in torch.
#pragma once

#include "vec.h"

namespace mkldnn_bn::simd {
namespace {

template <class V>
MKLDNN_BN_INLINE V clamp(V z, double low, double high) {
  const V floored = splat<V>(low) > z ? splat<V>(low) : z;
  return splat<V>(high) < floored ? splat<V>(high) : floored;
}

// e^z = 2^n * e^r with |r| <= ln(2) / 2, to about one unit in the last place. It overflows to
// infinity a little early and never goes below the smallest normal number.
template <class V>
MKLDNN_BN_INLINE V exponential(V z) {
  constexpr bool single = std::is_same_v<V, Floats>;
  constexpr int fraction_bits = single ? 23 : 52;
  constexpr int bias = single ? 127 : 1023;
  constexpr int degree = single ? 7 : 13;
  constexpr double ln2 = 0.6931471805599453;
  constexpr double ln2_head = 0.693359375;  // few bits, so that n times it is exact
  constexpr double ln2_tail = -2.1219444005469058e-4;
  // Adding this leaves n + bias in the lowest bits.
  const V rounder = splat<V>((single ? 0x1.8p23 : 0x1.8p52) + bias);

  z = clamp(z, (1 - bias) * ln2, (1 + bias) * ln2);
  const V shifted = multiply_add(z, splat<V>(1 / ln2), rounder);
  const V n = shifted - rounder;
  const V r = multiply_add(n, splat<V>(-ln2_tail), multiply_add(n, splat<V>(-ln2_head), z));

  double coefficient = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= degree; ++k) coefficient /= k;
  V series = splat<V>(coefficient);
#pragma GCC unroll 16
  for (int k = degree; k > 0; --k) {
    coefficient *= k;
    series = multiply_add(series, r, splat<V>(coefficient));
  }
  using Bits = Vector<std::make_unsigned_t<Lane<Condition<V>>>>;
  return series * bit_cast<V>(bit_cast<Bits>(shifted) << fraction_bits);
}

template <class V>
struct Identity {
  static V value(V z, V /*parameter*/) { return z; }
  static V gradient(V /*z*/, V dy, V /*parameter*/) { return dy; }
};

template <class V>
struct Relu {
  static Condition<V> blocks(V z) { return z <= 0; }
  static V value(V z, V /*parameter*/) { return V{} > z ? V{} : z; }
  static V gradient(V z, V dy, V /*parameter*/) { return blocks(z) ? V{} : dy; }
};

// ReLU whose backward reads a saved bit instead of recomputing z, which needs the residual.
template <class V>
struct MaskedRelu : Relu<V> {};

template <class V>
struct Relu6 {
  static V value(V z, V /*parameter*/) { return clamp(z, 0, 6); }
  static V gradient(V z, V dy, V /*parameter*/) {
    const V below = z < 6 ? dy : V{};
    return z > 0 ? below : V{};
  }
};

template <class V>
struct LeakyRelu {
  static V value(V z, V slope) { return z > 0 ? z : z * slope; }
  static V gradient(V z, V dy, V slope) { return z > 0 ? dy : dy * slope; }
};

template <class V>
struct Silu {
  MKLDNN_BN_INLINE static V value(V z, V /*parameter*/) { return z / (1 + exponential(-z)); }
  MKLDNN_BN_INLINE static V gradient(V z, V dy, V /*parameter*/) {
    const V sigmoid = 1 / (1 + exponential(-z));
    return dy * sigmoid * multiply_add(z, 1 - sigmoid, splat<V>(1));
  }
};

template <class V>
struct Hardswish {
  static V value(V z, V /*parameter*/) { return z * (clamp(z + 3, 0, 6) * splat<V>(1.0 / 6)); }
  static V gradient(V z, V dy, V /*parameter*/) {
    const V upper = z >= 3 ? dy : dy * multiply_add(z, splat<V>(1.0 / 3), splat<V>(0.5));
    return z <= -3 ? V{} : upper;
  }
};

}  // namespace
}  // namespace mkldnn_bn::simd
