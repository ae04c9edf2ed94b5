// Draws a Bernoulli mask as torch does, which is built once per instruction set.
#pragma once

#include "norm/problem.h"

namespace mkldnn_bn::random {

constexpr Index kStateWords = 624;

// The Mersenne twister MT19937.
struct Twister {
  std::uint32_t* words;  // the last `kStateWords` of its sequence, before tempering
  Index used;            // of those
};

struct Mask {
  void* values;
  Index count;  // at least 1
  // Each value takes two words. It is `one` if the low 53 bits of first << 32 | second are below
  // this, and otherwise zero.
  std::uint64_t threshold;
  std::uint64_t one;
};

struct Kernels {
  void (*draw)(Twister&, const Mask&);
};

struct Choice {
  Index itemsize;  // 1, 2, 4 or 8
};

using KernelFactory = Kernels(const Choice&);
KernelFactory baseline_kernels, avx2_kernels, avx512_kernels, portable16_kernels;

}  // namespace mkldnn_bn::random
