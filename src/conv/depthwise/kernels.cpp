// The arithmetic on a strip. The build compiles this file once per instruction set, and names each
// copy's entry point MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "fused/strips.h"

namespace mkldnn_bn::depthwise {
namespace {

using namespace fused;

// The filter has K x K taps and moves S positions at a time. Every loop over a block is unrolled,
// so that its indices are constants and its vectors registers. Unless the filter is dilated,
// neighbouring positions share what they read.
template <Index K, Index S, bool Dilated>
struct Filter {
  // The output columns before the first that a block of input columns reaches, and all that it
  // does.
  static constexpr Index kBefore = (K - 1) / S;
  static constexpr Index kReached = kBefore + (kBlock - 1) / S + 1;

  MKLDNN_BN_INLINE static Index dilation(const Convolution& c) { return Dilated ? c.dilation : 1; }

  // Calls `pair(t, k, from[t + k * step])` for each column of a block and each tap.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_dilated(const float* from, Index step, Pair pair) {
#pragma GCC unroll 7
    for (Index k = 0; k < K; ++k, from += step * kLanes) {
#pragma GCC unroll 8
      for (Index t = 0; t < kBlock; ++t) pair(t, k, at(from, t));
    }
  }

  // Calls `pair(t, k, a)` for each output column of a block and each tap.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_input(const Convolution& c, const float* input, Pair pair) {
    if constexpr (Dilated) return for_each_dilated(input, c.dilation, pair);
#pragma GCC unroll 32
    for (Index j = 0; j < (kBlock - 1) * S + K; ++j) {
      const V value = in_register(at(input, j));
#pragma GCC unroll 8
      for (Index t = 0; t < kBlock; ++t) {
        const Index k = j - t * S;
        if (k >= 0 && k < K) pair(t, k, value);
      }
    }
  }

  // y[r, t] = bias + sum(w[i, k] * a[r * S + i * dilation, t * S + k * dilation])
  static void convolve(const Convolution& shared, Rows rows, Place output, double* totals,
                       Lookahead& ahead) {
    const Convolution c = shared;
    const V bias = output.in_tensor ? at(c.constants, kBias) : V{};
    MomentSums<float> found;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index top = row * S - c.top;
      const Index first = top < 0 ? ceil_div(-top, dilation(c)) : 0;
      const Index inside = ceil_div(c.limit - top, dilation(c));
      const Index end = inside < K ? inside : K;
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock];
#pragma GCC unroll 8
        for (V& sum : sums) sum = bias;
        for (Index i = first; i < end; ++i) {
          const float* input = row_of(c.input, top + i * dilation(c)) + x * S * kLanes;
          V taps[K];
#pragma GCC unroll 7
          for (Index k = 0; k < K; ++k) taps[k] = at(c.taps, i * K + k);
          for_each_input(c, input, [&](Index t, Index k, V a) __attribute__((always_inline)) {
            sums[t] = multiply_add(taps[k], a, sums[t]);
          });
        }
        float* to = row_of(output.rows, row) + x * output.step;
#pragma GCC unroll 8
        for (Index t = 0; t < kBlock; ++t, to += output.step) {
          if (x + t == rows.width) break;
          put(output, to, sums[t]);
          if (totals) found.add(Wide<float>::of(sums[t]));
        }
      }
    }
    if (totals) found.move_sums_to(totals, totals + kLanes);
  }

  // Whether filter row `i` joins an input row to a row of the output, and that row's gradient.
  MKLDNN_BN_INLINE static bool reaches(const Convolution& c, Index row, Index i) {
    const Index moved = row + c.top - i * dilation(c);
    return moved >= 0 && moved % S == 0 && moved / S < c.limit;
  }
  MKLDNN_BN_INLINE static const float* reached(const Convolution& c, Index row, Index i) {
    return row_of(c.output, (row + c.top - i * dilation(c)) / S) + c.left / S * kLanes;
  }

  // Calls `pair(t, k, dy)` for each input column of a block and each tap that reaches an output.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_pair(const Convolution& c, const float* gradient,
                                             Pair pair) {
    if constexpr (Dilated) {
      return for_each_dilated(gradient + (K - 1) * c.dilation * kLanes, -c.dilation, pair);
    }
#pragma GCC unroll 16
    for (Index j = 0; j < kReached; ++j) {
      const V dy = in_register(at(gradient, j));
#pragma GCC unroll 8
      for (Index t = 0; t < kBlock; ++t) {
        const Index k = t - (j - kBefore) * S;
        if (k >= 0 && k < K) pair(t, k, dy);
      }
    }
  }

  // da[t] = sum(w[k] * dy)
  static void input_gradient(const Convolution& shared, Rows rows, Place output,
                             const Prologue& shared_layer, Lookahead& ahead) {
    const Convolution c = shared;
    const Prologue layer = shared_layer;
    const V gain = at(c.constants, kGain);
    const Index shift = c.left % S;
    CentredSums<float> found(at(c.constants, kCentre), at(c.constants, kUnit));
    Index terms = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock]{};
        for (Index i = (row + c.top) % S; i < K; i += S) {
          if (!reaches(c, row, i)) continue;
          const float* gradient = reached(c, row, i);
          V taps[K];
#pragma GCC unroll 7
          for (Index k = 0; k < K; ++k) taps[k] = at(c.taps, i * K + k);
          for_each_pair(c, gradient + x / S * kLanes,
                        [&](Index t, Index k, V dy) __attribute__((always_inline)) {
                          sums[t] = multiply_add(taps[k], dy, sums[t]);
                        });
        }
        float* to = row_of(output.rows, row);
        const float* input = row_of(layer.input.rows, row);
        const float* slopes = row_of(layer.slopes, row);
#pragma GCC unroll 8
        for (Index t = 0; t < kBlock; ++t) {
          if (x + t == rows.width) break;
          const Index column = x + t - shift;
          if (t == 0 && column < 0) continue;
          if (layer.sums) {
            const V slope = at(slopes, column);
            const V g = slope == 0 ? V{} : sums[t] * slope;  // a flat part stops inf and NaN too
            found.add(g, load<V>(input + column * layer.input.step));
            sums[t] = g * gain;
          }
          put(output, to + column * output.step, sums[t]);
        }
        terms += kBlock;
        if (layer.sums && terms % kMaxFloatTerms == 0) {
          found.move_sums_to(layer.sums, layer.sums + kLanes);
        }
      }
    }
    if (layer.sums) found.move_sums_to(layer.sums, layer.sums + kLanes);
  }

  // dw[k] = sum(a[t] * dy)
  static void filter_gradient(const Convolution& shared, Rows rows, double* totals,
                              Lookahead& ahead) {
    const Convolution c = shared;
    for (Index i = 0; i < K; ++i, totals += K * kLanes) {
      V sums[K]{};
      Index terms = 0;
      const auto flush = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 7
        for (Index k = 0; k < K; ++k) {
          Wide<float>::of(sums[k]).add_to(totals + k * kLanes);
          sums[k] = V{};
        }
        terms = 0;
      };
      for (Index row = rows.begin; row < rows.end; ++row) {
        if (!reaches(c, row, i)) continue;
        const float* gradient = reached(c, row, i);
        for (Index x = 0; x < rows.width; x += kBlock) {
          if (i < S) fetch(ahead);
          V input[kBlock];
#pragma GCC unroll 8
          for (Index t = 0; t < kBlock; ++t) input[t] = at(row_of(c.input, row), x + t);
          V block[K]{};  // summed apart, so that one block need not wait for the last
          for_each_pair(c, gradient + x / S * kLanes,
                        [&](Index t, Index k, V dy) __attribute__((always_inline)) {
                          block[k] = multiply_add(input[t], dy, block[k]);
                        });
#pragma GCC unroll 7
          for (Index k = 0; k < K; ++k) sums[k] += block[k];
          if (++terms == kMaxFloatTerms) flush();
        }
      }
      if (terms > 0) flush();
    }
  }

  static Kernels kernels() { return {convolve, input_gradient, filter_gradient}; }
};

template <Index K>
Kernels with_size(const Choice& choice) {
  if (choice.dilated) return Filter<K, 1, true>::kernels();
  return choice.stride == 1 ? Filter<K, 1, false>::kernels() : Filter<K, 2, false>::kernels();
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  constexpr Kernels (*kSizes[])(const Choice&) = {with_size<3>, with_size<5>, with_size<7>};
  return kSizes[choice.size / 2 - 1](choice);
}

}  // namespace mkldnn_bn::depthwise
