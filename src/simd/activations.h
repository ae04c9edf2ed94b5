// Each activation gives its value at z, and the gradient behind it for an incoming dy.
// Comparisons are written so that the kinks and NaN come out as they do in torch.
#pragma once

#include "vec.h"

namespace mkldnn_bn::simd {
namespace {

template <class V>
MKLDNN_BN_INLINE V clamp(V z, double low, double high) {
  return at_most(splat<V>(high), at_least(splat<V>(low), z));
}

// (e^r - 1) / r by Taylor's series, which ends with r^(Degree - 1).
template <int Degree, class V>
MKLDNN_BN_INLINE V taylor_series(V r) {
  double coefficient = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= Degree; ++k) coefficient /= k;
  V series = splat<V>(coefficient);
#pragma GCC unroll 16
  for (int k = Degree; k > 1; --k) {
    coefficient *= k;
    series = multiply_add(series, r, splat<V>(coefficient));
  }
  return series;
}

// e^r to 1e-7, by a minimax fit. Its terms go in pairs, so that few wait for one another.
MKLDNN_BN_INLINE Floats fitted_exponential(Floats r) {
  const auto pair = [r](double constant, double linear) __attribute__((always_inline)) {
    return multiply_add(r, splat<Floats>(linear), splat<Floats>(constant));
  };
  const Floats square = r * r;
  const Floats upper =
      multiply_add(pair(0.0418983908, 0.008290229498), square, pair(0.4999914614, 0.1666764007));
  return multiply_add(upper, square, pair(1, 0.9999997054));
}

// e^z + Offset, where e^z = 2^n * e^r with |r| <= ln(2) / 2, to a few units in the last place. e^z
// overflows a little early, and stops near the smallest normal number. e^z - 1 is accurate near 0.
template <int Offset = 0, class V>
MKLDNN_BN_INLINE V exponential(V z) {
  constexpr bool single = std::is_same_v<V, Floats>;
  constexpr int fraction_bits = single ? 23 : 52;
  constexpr int bias = single ? 127 : 1023;
  constexpr double ln2 = 0.6931471805599453;
  constexpr double ln2_head = 0.693359375;  // few bits, so that n times it is exact
  constexpr double ln2_tail = -2.1219444005469058e-4;
  // Adding this leaves n + bias in the lowest bits.
  const V rounder = splat<V>((single ? 0x1.8p23 : 0x1.8p52) + bias);

  z = clamp(z, (1 - bias) * ln2, (1 + bias) * ln2);
  const V shifted = multiply_add(z, splat<V>(1 / ln2), rounder);
  const V n = shifted - rounder;
  const V r = multiply_add(n, splat<V>(-ln2_tail), multiply_add(n, splat<V>(-ln2_head), z));
  using Bits = Vector<std::make_unsigned_t<Lane<Condition<V>>>>;
  const V power = bit_cast<V>(bit_cast<Bits>(shifted) << fraction_bits);

  V series;
  if constexpr (Offset == -1) {
    return multiply_add(taylor_series<single ? 7 : 13>(r) * r, power, power - 1);
  } else if constexpr (single) {
    series = fitted_exponential(r);
  } else {
    series = multiply_add(taylor_series<13>(r), r, splat<V>(1));
  }
  return Offset == 0 ? series * power : multiply_add(series, power, splat<V>(Offset));
}

template <class V>
struct Identity {
  static V value(V z, V /*parameter*/) { return z; }
  static V gradient(V /*z*/, V dy, V /*parameter*/) { return dy; }
};

template <class V>
struct Relu {
  static Condition<V> blocks(V z) { return z <= 0; }
  static V value(V z, V /*parameter*/) { return at_least(V{}, z); }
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
  MKLDNN_BN_INLINE static V value(V z, V /*parameter*/) { return z / exponential<1>(-z); }
  MKLDNN_BN_INLINE static V gradient(V z, V dy, V /*parameter*/) {
    const V sigmoid = 1 / exponential<1>(-z);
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

// The base of an activation so long that a call costs it little. All such share one copy of the
// kernels, which keeps the build short.
struct Lengthy {};

// In these, z * 0 makes the gradient at infinity NaN, as it is in torch.

template <class V>
struct Gelu : Lengthy {
  MKLDNN_BN_INLINE static V bell(V z) { return exponential(z * z * splat<V>(-0.5)); }

  // The normal distribution function. In float32 its tail is bell(z) times a polynomial in
  // 1 / (1 + |z| / 4), fitted by least squares.
  MKLDNN_BN_INLINE static V distribution(V z) {
    if constexpr (std::is_same_v<V, Doubles>) {
      for (int i = 0; i < kBytes / 8; ++i) z[i] = __builtin_erfc(z[i] * -0.7071067811865476) / 2;
      return z;
    } else {
      constexpr double coefficients[] = {-0.09366075776, 0.3506622523, -0.283168219, 0.2961077816,
                                         0.01734796797,  0.114073363,  0.09863759279};
      const V u = 1 / multiply_add(at_least(-z, z), splat<V>(0.25), splat<V>(1));
      V series{};
#pragma GCC unroll 8
      for (const double each : coefficients) series = multiply_add(series, u, splat<V>(each));
      const V tail = series * u * bell(z);
      return z < 0 ? tail : 1 - tail;
    }
  }

  static V value(V z, V /*parameter*/) { return z * distribution(z); }
  static V gradient(V z, V dy, V /*parameter*/) {
    return dy * multiply_add(z * splat<V>(0.3989422804014327), bell(z), distribution(z) + z * 0);
  }
};

// (1 + tanh(t)) / 2 is the sigmoid of 2 t.
template <class V>
struct GeluTanh : Lengthy {
  static constexpr double kLinear = 2 * 0.7978845608028654;
  static constexpr double kCubic = kLinear * 0.044715;

  MKLDNN_BN_INLINE static V gate(V z) {
    return 1 / exponential<1>(-z * multiply_add(z * z, splat<V>(kCubic), splat<V>(kLinear)));
  }
  static V value(V z, V /*parameter*/) { return z * gate(z); }
  static V gradient(V z, V dy, V /*parameter*/) {
    const V slope = multiply_add(z * z, splat<V>(3 * kCubic), splat<V>(kLinear));
    const V sigmoid = gate(z);
    return dy * sigmoid * multiply_add(z * (1 - sigmoid), slope, splat<V>(1));
  }
};

// tanh(softplus(z)) = n / (n + 2) with n = e^z * (e^z + 2). From z = 20 on it is 1 in any dtype.
template <class V>
struct Mish : Lengthy {
  static V capped(V z) { return at_most(splat<V>(20), z); }
  static V value(V z, V /*parameter*/) {
    const V e = exponential(capped(z));
    const V n = e * (e + 2);
    return z * (z < -700 ? V{} : n / (n + 2));
  }
  static V gradient(V z, V dy, V /*parameter*/) {
    const V e = exponential(capped(z));
    const V n = e * (e + 2);
    const V inverse = 1 / (n + 2);
    return dy * (inverse * multiply_add(4 * e * (e + 1) * inverse, capped(z), n + z * 0));
  }
};

template <class V>
struct Elu : Lengthy {
  static V value(V z, V alpha) { return z > 0 ? z : alpha * exponential<-1>(z); }
  static V gradient(V z, V dy, V alpha) { return z > 0 ? dy : dy * alpha * exponential(z); }
};

}  // namespace
}  // namespace mkldnn_bn::simd
