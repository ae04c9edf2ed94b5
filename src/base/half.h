// bfloat16 and float16 conversions that round to nearest even. `Bits` is uint32_t and `Real` is
// float, or both are vectors of those.
#pragma once

#include <cstdint>

namespace mkldnn_bn {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <class To, class From>
static inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class Real, class Bits>
static inline Real from_bfloat16(Bits half) {
  return bit_cast<Real>(half << 16U);
}

// Leaves the bfloat16 in the upper half. A NaN with a large lower half carries into something else.
// AVX-512's instruction for this would turn subnormal numbers into zero.
template <class Bits, class Real>
static inline Bits round_to_upper_half(Real value) {
  const Bits bits = bit_cast<Bits>(value);
  return bits + 0x7fffU + ((bits >> 16U) & 1U);
}

template <class Bits, class Real>
static inline Bits to_bfloat16(Real value) {
  const Bits rounded = round_to_upper_half<Bits>(value) >> 16U;
  return value == value ? rounded : Bits{} + 0x7fc0U;  // NOLINT(misc-redundant-expression): NaN
}

constexpr std::uint32_t kExponentShift = (127U - 15U) << 23U;  // float32's bias less float16's

template <class Real, class Bits>
static inline Real from_float16(Bits half) {
  const Bits magnitude = (half & 0x7fffU) << 13U;
  const Bits exponent = half & 0x7c00U;
  const Bits normal = magnitude + kExponentShift;
  // A subnormal is the normal number with the same fraction, less its leading one.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(normal + (1U << 23U)) - 0x1p-14F);
  const Bits finite = exponent == 0U ? subnormal : normal;
  const Bits bits = exponent == 0x7c00U ? magnitude | 0x7f800000U : finite;
  return bit_cast<Real>(bits | ((half & 0x8000U) << 16U));
}

template <class Bits, class Real>
static inline Bits to_float16(Real value) {
  const Bits bits = bit_cast<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffU;
  const Bits normal = (magnitude - kExponentShift + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  // The last bit of a float32 in [0.5, 1) is worth 2^-24, as is a float16 subnormal's.
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(magnitude) + 0.5F) - 0x3f000000U;
  const Bits finite = magnitude < 0x38800000U ? subnormal : normal;
  const Bits special = magnitude > 0x7f800000U ? Bits{} + 0x7e00U : Bits{} + 0x7c00U;
  return (magnitude < 0x47800000U ? finite : special) | ((bits >> 16U) & 0x8000U);
}

}  // namespace mkldnn_bn
