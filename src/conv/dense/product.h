// The matrix products. One micro-kernel keeps a block of the result in registers.
#pragma once

#include <utility>

#include "fused/strips.h"
#include "kernels.h"

namespace mkldnn_bn::dense {
namespace {

using namespace fused;

#ifdef __AVX512F__
constexpr bool kManyRegisters = true;
#else
constexpr bool kManyRegisters = false;
#endif
// The terms that are summed in registers. Short sums round less, and their weights stay in the
// first-level cache.
constexpr Index kTerms = 64;

// c[row][strip] = sum(a[row][term] * b[term][strip]), where a has scalars and b vectors.
struct Block {
  const float* a;
  const float* b;
  float* c;
  Index a_run;  // floats from one run of terms to the next
  Index b_strip;
  Index c_strip;
  Index terms;
  bool add;
  const float* next_a;  // what later blocks will read
  const float* next_b;
};

// The rows are tiles, and the terms are source channels, which come in runs of one strip.
template <Index Step>
struct OverChannels {
  static constexpr Index kRows = 6, kStrips = kManyRegisters ? 4 : 2;
  static constexpr Index kRowOfA = Step, kTermOfA = 1, kTermOfB = kLanes, kRowOfC = Step;
  static constexpr Index kRun = kLanes;
};

// The rows are the source channels of one strip, and the terms are tiles.
template <Index Step>
struct OverTiles {
  static constexpr Index kRows = kManyRegisters ? 6 : 4, kStrips = kManyRegisters ? 4 : 3;
  static constexpr Index kRowOfA = 1, kTermOfA = Step, kTermOfB = Step, kRowOfC = kLanes;
  static constexpr Index kRun = 16;
};

template <class Form, Index Rows, Index Strips>
void micro_kernel(const Block& block, Lookahead& ahead) {
  constexpr bool over_channels = Form::kTermOfA == 1;
  V sums[Rows][Strips];
#pragma GCC unroll 4
  for (Index strip = 0; strip < Strips; ++strip) {
#pragma GCC unroll 6
    for (Index row = 0; row < Rows; ++row) {
      sums[row][strip] = V{};
      __builtin_prefetch(block.c + strip * block.c_strip + row * Form::kRowOfC, 1);
    }
  }
  const Index b_strip = block.b_strip;
  const float* b = block.b;
  const Index to_next_b = (block.next_b - b) * static_cast<Index>(sizeof(float));
  for (Index left = block.terms, run = 0; left > 0; left -= Form::kRun, run += block.a_run) {
    fetch(ahead);
#pragma GCC unroll 6
    for (Index row = 0; row < Rows; ++row) {
      if (over_channels) prefetch<3>(block.next_a, (run + row * Form::kRowOfA) * sizeof(float));
    }
    const float* a = block.a + run;
    const float* end = a + lesser(left, Form::kRun) * Form::kTermOfA;
#pragma GCC unroll 2
    for (; a != end; a += Form::kTermOfA, b += Form::kTermOfB) {
      if (over_channels) prefetch(b, to_next_b);
      V vectors[Strips];
#pragma GCC unroll 4
      for (Index strip = 0; strip < Strips; ++strip) {
        vectors[strip] = in_register(load<V>(b + strip * b_strip));
      }
#pragma GCC unroll 6
      for (Index row = 0; row < Rows; ++row) {
        const V scalar = a[row * Form::kRowOfA] - V{};
#pragma GCC unroll 4
        for (Index strip = 0; strip < Strips; ++strip) {
          sums[row][strip] = multiply_add(scalar, vectors[strip], sums[row][strip]);
        }
      }
    }
  }
  const bool add = block.add;
  const Index c_strip = block.c_strip;
  float* c = block.c;
#pragma GCC unroll 4
  for (Index strip = 0; strip < Strips; ++strip, c += c_strip) {
#pragma GCC unroll 6
    for (Index row = 0; row < Rows; ++row) {
      float* to = c + row * Form::kRowOfC;
      store(to, add ? sums[row][strip] + load<V>(to) : sums[row][strip]);
    }
  }
}

template <class Form, std::size_t... I>
MKLDNN_BN_INLINE void run_block(Index rows, Index strips, const Block& block, Lookahead& ahead,
                                std::index_sequence<I...> /*sizes*/) {
  static constexpr void (*kKernels[])(const Block&, Lookahead&) = {
      micro_kernel<Form, I / Form::kStrips + 1, I % Form::kStrips + 1>...};
  kKernels[(rows - 1) * Form::kStrips + strips - 1](block, ahead);
}

template <class Form>
MKLDNN_BN_INLINE void run_block(Index rows, Index strips, const Block& block, Lookahead& ahead) {
  run_block<Form>(rows, strips, block, ahead,
                  std::make_index_sequence<Form::kRows * Form::kStrips>{});
}

// Calls `visit(first, size)` for the fewest parts of at most `Most` items, all about as long.
template <Index Most, class Visit>
MKLDNN_BN_INLINE void in_even_parts(Index count, Visit visit) {
  Index parts = ceil_div(count, Most);
  for (Index first = 0; first < count; --parts) {
    const Index left = count - first;
    Index size = Most;
    while ((size - 1) * parts >= left) --size;
    visit(first, size);
    first += size;
  }
}

template <Index Step>
void multiply(const Product& p, Lookahead& ahead) {
  using Form = OverChannels<Step>;
  for (Index term = 0; term < p.channels; term += kTerms) {
    const Index terms = lesser(kTerms, p.channels - term);
    const float* a = p.source.data + term / kLanes * p.source.strip;
    const float* after = term + terms < p.channels ? a + kTerms / kLanes * p.source.strip
                                                   : p.source.data + kLanes;  // the next point
    in_even_parts<Form::kStrips>(p.strips, [&](Index strip, Index strips) {
      const float* b = p.weights.data + strip * p.weights.strip + term * kLanes;
      Index fetched = 0;  // each block of rows fetches the next terms of one strip
      in_even_parts<Form::kRows>(p.tiles, [&](Index row, Index rows) {
        const Block block{a + row * Step,
                          b,
                          p.target.data + strip * p.target.strip + row * Step,
                          p.source.strip,
                          p.weights.strip,
                          p.target.strip,
                          terms,
                          p.add || term > 0,
                          row + rows < p.tiles ? a + (row + rows) * Step : after,
                          fetched < strips ? b + fetched * p.weights.strip + terms * kLanes : b};
        ++fetched;
        run_block<Form>(rows, strips, block, ahead);
      });
    });
  }
}

template <Index Step>
void correlate(const Product& p, Lookahead& ahead) {
  using Form = OverTiles<Step>;
  in_even_parts<Form::kStrips>(p.strips, [&](Index strip, Index strips) {
    const float* b = p.target.data + strip * p.target.strip;
    for (Index first = 0; first < p.channels; first += kLanes) {
      const float* a = p.source.data + first / kLanes * p.source.strip;
      float* c = p.weights.data + strip * p.weights.strip + first * kLanes;
      in_even_parts<Form::kRows>(lesser(kLanes, p.channels - first), [&](Index row, Index rows) {
        const Block block{a + row,
                          b,
                          c + row * kLanes,
                          Form::kRun * Step,
                          p.target.strip,
                          p.weights.strip,
                          p.tiles,
                          p.add,
                          a,
                          b};
        run_block<Form>(rows, strips, block, ahead);
      });
    }
  });
}

}  // namespace
}  // namespace mkldnn_bn::dense
