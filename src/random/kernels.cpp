#include "kernels.h"

#include <cstring>

namespace mkldnn_bn::random {
namespace {

using Word = std::uint32_t;

constexpr Index kBlocks = 8;  // of the sequence at a time, which stay in the first-level cache
constexpr Word kHighBits = (1U << 21) - 1;

// x[n + 624] = x[n + 397] ^ twist(x[n], x[n + 1]). The nearest term lies 227 back.
void extend(Word* x, Index count) {
#pragma omp simd safelen(64)
  for (Index n = 0; n < count; ++n) {
    const Word joined = (x[n] & 0x80000000U) | (x[n + 1] & 0x7fffffffU);
    x[n + kStateWords] = x[n + 397] ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0dfU);
  }
}

constexpr Word tempered(Word word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680U;
  word ^= (word << 15) & 0xefc60000U;
  return word ^ (word >> 18);
}

// The first word of a pair decides, except in one of 2^21.
template <class T>
void compare(const Word* pairs, Index count, const Mask& mask, char* to) {
  const auto high = static_cast<std::int32_t>(mask.threshold >> 32);
  const auto one = static_cast<T>(mask.one);
  const auto leading = [&](Index i) {
    return static_cast<std::int32_t>(tempered(pairs[2 * i]) & kHighBits);
  };
  T values[(kBlocks + 1) * kStateWords / 2];
  Word ties = 0;
#pragma omp simd reduction(| : ties)
  for (Index i = 0; i < count; ++i) {
    const std::int32_t first = leading(i);
    values[i] = first < high ? one : T{0};
    ties |= first == high;
  }
  for (Index i = 0; ties && i < count; ++i) {
    if (leading(i) == high && tempered(pairs[2 * i + 1]) < static_cast<Word>(mask.threshold))
      values[i] = one;
  }
  std::memcpy(to, values, count * sizeof(T));
}

template <class T>
void draw(Twister& twister, const Mask& mask) {
  constexpr std::size_t kStateBytes = kStateWords * sizeof(Word);
  // The last word is there for vectors that load whole pairs.
  alignas(64) Word sequence[(kBlocks + 1) * kStateWords + 1];
  std::memcpy(sequence, twister.words, kStateBytes);
  for (Index done = 0; done < mask.count;) {
    // torch makes a block only once it needs one of its words.
    const Index left = mask.count - done, needed = (twister.used + 2 * left - 1) / kStateWords;
    const Index fresh = (needed < kBlocks ? needed : kBlocks) * kStateWords;
    extend(sequence, fresh);
    const Index pairs = (kStateWords + fresh - twister.used) / 2;
    const Index count = pairs < left ? pairs : left;
    compare<T>(sequence + twister.used, count, mask,
               static_cast<char*>(mask.values) + done * sizeof(T));
    std::memmove(sequence, sequence + fresh, kStateBytes);
    twister.used += 2 * count - fresh;
    done += count;
  }
  std::memcpy(twister.words, sequence, kStateBytes);
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  if (choice.itemsize <= 2)
    return {choice.itemsize == 1 ? draw<std::uint8_t> : draw<std::uint16_t>};
  return {choice.itemsize == 4 ? draw<std::uint32_t> : draw<std::uint64_t>};
}

}  // namespace mkldnn_bn::random
