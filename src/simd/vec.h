// Vectors of MKLDNN_BN_VECTOR_BYTES bytes, and the few operations that need intrinsics.
// Everything has internal linkage, because each instruction set compiles its own copy.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <type_traits>

#include "base/half.h"
#include "norm/problem.h"

#ifdef __NO_INLINE__  // in a build for tests, which then compiles several times as fast
#define MKLDNN_BN_INLINE inline
#else
#define MKLDNN_BN_INLINE __attribute__((always_inline)) inline
#endif
#define MKLDNN_BN_INLINED __attribute__((always_inline))  // the same for a lambda

namespace mkldnn_bn::simd {
namespace {

constexpr int kBytes = MKLDNN_BN_VECTOR_BYTES;

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a < b ? b : a; }

template <class Scalar, int Width>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef Scalar type __attribute__((vector_size(Width * sizeof(Scalar))));
};
template <class Scalar, int Width = kBytes / sizeof(Scalar)>
using Vector = typename VectorOf<Scalar, Width>::type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<std::uint32_t>;
using Halves = Vector<std::uint16_t, kBytes / 4>;

// For elements stored as T: the type computed in, its vector, and that vector as stored.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <class T>
using Vec = Vector<Real<T>>;
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Halves, Vec<T>>;
template <class T>
constexpr int kWidth = kBytes / sizeof(Real<T>);

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;
template <class V>
using Condition = decltype(V{} < V{});

template <class V>
MKLDNN_BN_INLINE V splat(double value) {
  return static_cast<Lane<V>>(value) - V{};
}

// a * b + c. The build turns contraction off, so that backward repeats forward's rounding.
template <class V>
MKLDNN_BN_INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = std::is_same_v<V, Floats>;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!single) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!single) return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// These two give `value` where it is NaN. GCC makes a comparison and a blend of the portable form.
template <class V>
MKLDNN_BN_INLINE V at_least(V low, V value) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_max_ps(low, value);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(low, value);
#endif
  return low > value ? low : value;
}

template <class V>
MKLDNN_BN_INLINE V at_most(V high, V value) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_min_ps(high, value);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_min_ps(high, value);
#endif
  return high < value ? high : value;
}

// Lane i is true where bit i is set.
template <class V>
MKLDNN_BN_INLINE Condition<V> from_bits(unsigned bits) {
  using Integers = Condition<V>;
  Integers lane_bits{};
#pragma GCC unroll 16
  for (unsigned i = 0; i < sizeof(V) / sizeof(Lane<V>); ++i) lane_bits[i] = 1U << i;
  return (lane_bits & static_cast<Lane<Integers>>(bits)) != 0;
}

// True in the first `count` lanes.
template <class V>
MKLDNN_BN_INLINE Condition<V> first_lanes(Index count) {
  using Integers = Condition<V>;
  Integers lanes{};
#pragma GCC unroll 16
  for (unsigned i = 0; i < sizeof(V) / sizeof(Lane<V>); ++i) lanes[i] = static_cast<int>(i);
  return lanes < static_cast<Lane<Integers>>(count);
}

template <class Integers>
MKLDNN_BN_INLINE unsigned to_bits(Integers condition) {
  constexpr unsigned size = sizeof(Lane<Integers>);
#if defined(__AVX512F__)
  if constexpr (size == 4) return _mm512_movepi32_mask(bit_cast<__m512i>(condition));
#elif defined(__AVX2__)
  if constexpr (size == 4) return _mm256_movemask_ps(bit_cast<__m256>(condition));
#endif
  unsigned bits = 0;
  for (unsigned i = 0; i < kBytes / size; ++i) bits |= (condition[i] ? 1U : 0U) << i;
  return bits;
}

template <class T>
MKLDNN_BN_INLINE Vec<T> widen(Stored<T> stored) {
  if constexpr (sizeof(T) > 2) {
    return stored;
  } else {
    constexpr bool brain = std::is_same_v<T, BFloat16>;
#if defined(__AVX512F__)
    if constexpr (!brain) return _mm512_cvtph_ps(bit_cast<__m256i>(stored));
    return from_bfloat16<Floats>(bit_cast<Words>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(stored))));
#elif defined(__AVX2__)
    if constexpr (!brain) return _mm256_cvtph_ps(bit_cast<__m128i>(stored));
    // The load does the broadcast, which leaves one instruction for the vector units.
    const __m256i twice = _mm256_broadcastsi128_si256(bit_cast<__m128i>(stored));
    const Words into_upper_halves = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000U + 0x01008080U;
    return bit_cast<Floats>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(into_upper_halves)));
#else
    const auto words = __builtin_convertvector(stored, Words);
    return brain ? from_bfloat16<Floats>(words) : from_float16<Floats>(words);
#endif
  }
}

// A NaN must have zeros in its lower half, as all do that come from bfloat16, from an invalid
// operation or from the tables of constants.
template <class T>
MKLDNN_BN_INLINE Stored<T> narrow(Vec<T> value) {
  if constexpr (sizeof(T) > 2) {
    return value;
  } else {
    constexpr bool brain = std::is_same_v<T, BFloat16>;
    const Words rounded = round_to_upper_half<Words>(value);
    [[maybe_unused]] const Words words = brain ? rounded >> 16U : to_float16<Words>(value);
#if defined(__AVX512F__)
    return bit_cast<Halves>(brain ? _mm512_cvtepi32_epi16(bit_cast<__m512i>(words))
                                  : _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    if constexpr (!brain)
      return bit_cast<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
    const __m256i upper_halves =
        _mm256_shuffle_epi8(bit_cast<__m256i>(rounded), _mm256_set1_epi64x(0x0f0e0b0a07060302));
    return bit_cast<Halves>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(upper_halves, 8)));
#else
    return __builtin_convertvector(words, Halves);
#endif
  }
}

// Half `Part` of a float vector in float64, or a double vector as it is.
template <int Part, class V>
MKLDNN_BN_INLINE Doubles to_doubles(V value) {
  if constexpr (std::is_same_v<V, Doubles>) {
    return value;
  } else {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(Part ? _mm512_extractf32x8_ps(value, 1) : _mm512_castps512_ps256(value));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(Part ? _mm256_extractf128_ps(value, 1) : _mm256_castps256_ps128(value));
#else
    Doubles result{};
    for (int i = 0; i < kBytes / 8; ++i) result[i] = value[Part * kBytes / 8 + i];
    return result;
#endif
  }
}

template <class V>
MKLDNN_BN_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
MKLDNN_BN_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Stops the compiler from reading a vector again for each instruction that uses it.
template <class V>
MKLDNN_BN_INLINE V in_register(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

// Makes the compiler count offsets from this pointer. Otherwise it keeps an address for each access
// of an unrolled loop, and runs out of registers.
template <class T>
MKLDNN_BN_INLINE T* in_register(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Hardware prefetchers stop at every page, and lose track of short runs.
// A `Locality` of 3 fetches into the first-level cache, and 2 into the second.
template <int Locality = 2>
MKLDNN_BN_INLINE void prefetch(const void* address, Index bytes_ahead) {
  const std::uintptr_t target = reinterpret_cast<std::uintptr_t>(address) + bytes_ahead;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the tensor
  __builtin_prefetch(reinterpret_cast<void*>(target), 0, Locality);
}

// Reads `size` bytes, fewer than a vector's. The other lanes are unspecified.
template <class V>
MKLDNN_BN_INLINE V load_part(const void* from, unsigned size) {
#if defined(__AVX512F__)
  const std::uint64_t mask = (std::uint64_t{1} << size) - 1;
  if constexpr (sizeof(V) == 64) return bit_cast<V>(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return bit_cast<V>(_mm256_maskz_loadu_epi8(mask, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto mask = bit_cast<__m256i>(first_lanes<Floats>(size / 4));
    return bit_cast<V>(_mm256_maskload_ps(static_cast<const float*>(from), mask));
  } else {
    // Masks come in units of two halves, so the last half is read on its own.
    const auto mask = bit_cast<__m128i>(first_lanes<Vector<float, 4>>(size / 4));
    const auto pairs = bit_cast<V>(_mm_maskload_ps(static_cast<const float*>(from), mask));
    const auto last = load<std::uint16_t>(static_cast<const char*>(from) + size - 2);
    return first_lanes<V>(size / 2 - 1) ? pairs : V{} + last;
  }
#endif
  V value{};
  __builtin_memcpy(&value, from, size);
  return value;
}

template <class V>
MKLDNN_BN_INLINE void store_part(void* to, V value, unsigned size) {
#if defined(__AVX512F__)
  const std::uint64_t mask = (std::uint64_t{1} << size) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, bit_cast<__m512i>(value));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, bit_cast<__m256i>(value));
#endif
  // AVX2's masked store takes dozens of cycles on AMD.
  unsigned done = 0;
#pragma GCC unroll 8
  for (unsigned piece = sizeof(V) / 2; piece >= sizeof(Lane<V>); piece /= 2) {
    if ((size & piece) == 0) continue;
    __builtin_memcpy(static_cast<char*>(to) + done, reinterpret_cast<char*>(&value) + done, piece);
    done += piece;
  }
}

// A store that bypasses the cache, and so does not read the line first. `to` must be aligned.
template <class V>
MKLDNN_BN_INLINE void store_streaming(void* to, V value) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) {
    return _mm512_stream_si512(static_cast<__m512i*>(to), bit_cast<__m512i>(value));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) {
    return _mm256_stream_si256(static_cast<__m256i*>(to), bit_cast<__m256i>(value));
  }
#endif
#ifdef __SSE2__
  if constexpr (sizeof(V) == 16) {
    return _mm_stream_si128(static_cast<__m128i*>(to), bit_cast<__m128i>(value));
  }
#endif
  store(to, value);
}

}  // namespace
}  // namespace mkldnn_bn::simd
