// The arithmetic on a strip. The build compiles this file once per instruction set, and names each
// copy's entry point MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "fused/strips.h"

namespace mkldnn_bn::depthwise {
namespace {

using namespace fused;

// K columns of the filter, which moves S positions at a time. Every loop over a block is unrolled,
// so that its indices are constants and its vectors registers, and neighbouring positions share
// what they read.
template <Index K, Index S>
struct Piece {
  // The output columns before the first that a block of input columns reaches, and all that it
  // does.
  static constexpr Index kTaps = K;
  static constexpr Index kBefore = (K - 1) / S;
  static constexpr Index kReached = kBefore + (kBlock - 1) / S + 1;

  // Calls `pair(t, k, a)` for each output column of a block and each tap.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_input(const float* input, Pair pair) {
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

  // Calls `pair(t, k, dy)` for each input column of a block and each tap that reaches an output.
  // `gradient` is the output's column that the first tap joins to the block's first.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_output(const float* gradient, Pair pair) {
#pragma GCC unroll 16
    for (Index j = 0; j < kReached; ++j) {
      const V dy = in_register(at(gradient, j - kBefore));
#pragma GCC unroll 8
      for (Index t = 0; t < kBlock; ++t) {
        const Index k = t - (j - kBefore) * S;
        if (k >= 0 && k < K) pair(t, k, dy);
      }
    }
  }
};

// The usual filters, with K columns, are one piece. With K = 0 a filter has any number, which are
// cut into pieces as it runs.
template <Index K, Index S>
struct Filter {
  MKLDNN_BN_INLINE static Index columns(const Convolution& c) { return K ? K : c.columns.size; }

  // Calls `visit(piece, its first tap, that tap's distance from the filter's first)`. The distance
  // is a multiple of S.
  template <class Visit>
  MKLDNN_BN_INLINE static void for_each_piece(const Convolution& c, Visit visit) {
    if constexpr (K > 0) {
      visit(Piece<K, S>{}, 0, 0);
    } else {
      const Index undilated = c.columns.dilation == 1 ? c.columns.size : 0;
      Index k = 0;
      for (; k + 4 <= undilated; k += 4) visit(Piece<4, S>{}, k, k);
      for (; S > 1 && k + S <= undilated; k += S) visit(Piece<S, S>{}, k, k);
      for (; k < c.columns.size; ++k) visit(Piece<1, S>{}, k, k * c.columns.dilation);
    }
  }

  // y[r, t] = bias + sum(w[i, k] * a[r * stride + i * dilation, t * S + k * dilation])
  static void convolve(const Convolution& shared, Rows rows, Place output, double* totals,
                       Lookahead& ahead) {
    const Convolution c = shared;
    const V bias = output.in_tensor ? at(c.constants, kBias) : V{};
    MomentSums<float> found;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index top = row * c.rows.stride - c.rows.padding;
      const Index first = top < 0 ? in_steps(-top, c.rows.dilation) : 0;
      const Index end = lesser(in_steps(c.limit - top, c.rows.dilation), c.rows.size);
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock];
#pragma GCC unroll 8
        for (V& sum : sums) sum = bias;
        for (Index i = first; i < end; ++i) {
          const float* input = row_of(c.input, top + i * c.rows.dilation) + x * S * kLanes;
          for_each_piece(c, [&](auto piece, Index tap, Index distance) MKLDNN_BN_INLINED {
            V taps[piece.kTaps];
#pragma GCC unroll 7
            for (Index k = 0; k < piece.kTaps; ++k) taps[k] = at(c.taps, i * columns(c) + tap + k);
            piece.for_each_input(input + distance * kLanes,
                                 [&](Index t, Index k, V a) MKLDNN_BN_INLINED {
                                   sums[t] = multiply_add(taps[k], a, sums[t]);
                                 });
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

  MKLDNN_BN_INLINE static Index in_steps(Index length, Index step) {
    return step == 1 ? length : ceil_div(length, step);
  }

  // The gradient of the output's row that filter row `i` joins to an input row, from the column
  // that the first tap joins to the input's first. Null if there is no such row.
  MKLDNN_BN_INLINE static const float* reached(const Convolution& c, Index row, Index i) {
    const Index moved = row + c.rows.padding - i * c.rows.dilation;
    const Index halved = c.rows.stride == 2;  // or else it is 1
    if (moved < 0 || (moved & halved) != 0 || moved >> halved >= c.limit) return nullptr;
    if (!c.output.data) __builtin_unreachable();
    return row_of(c.output, moved >> halved) +
           (c.columns.padding / S + (span(c.columns) - 1) / S) * kLanes;
  }

  // da[t] = sum(w[k] * dy)
  static void input_gradient(const Convolution& shared, Rows rows, Place output,
                             const InputNorm& shared_layer, Lookahead& ahead) {
    const Convolution c = shared;
    const InputNorm layer = shared_layer;
    const V gain = at(c.constants, kGain);
    const Index shift = c.columns.padding % S;
    CentredSums<float> found(at(c.constants, kCentre), at(c.constants, kUnit));
    Index terms = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock]{};
        for (Index i = 0; i < c.rows.size; ++i) {
          const float* gradient = reached(c, row, i);
          if (!gradient) continue;
          for_each_piece(c, [&](auto piece, Index tap, Index distance) MKLDNN_BN_INLINED {
            V taps[piece.kTaps];
#pragma GCC unroll 7
            for (Index k = 0; k < piece.kTaps; ++k) taps[k] = at(c.taps, i * columns(c) + tap + k);
            piece.for_each_output(gradient + (x / S - distance / S) * kLanes,
                                  [&](Index t, Index k, V dy) MKLDNN_BN_INLINED {
                                    sums[t] = multiply_add(taps[k], dy, sums[t]);
                                  });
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

  // dw[k] = sum(a[t] * dy), for one piece of one row of the filter
  template <class P>
  MKLDNN_BN_INLINE static void piece_gradient(const Convolution& c, Rows rows, Index i,
                                              Index distance, double* totals, Lookahead* ahead) {
    V sums[P::kTaps]{};
    Index terms = 0;
    const auto flush = [&]() MKLDNN_BN_INLINED {
#pragma GCC unroll 7
      for (Index k = 0; k < P::kTaps; ++k) {
        Wide<float>::of(sums[k]).add_to(totals + k * kLanes);
        sums[k] = V{};
      }
      terms = 0;
    };
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float* gradient = reached(c, row, i);
      if (!gradient) continue;
      for (Index x = 0; x < rows.width; x += kBlock) {
        if (ahead) fetch(*ahead);
        V input[kBlock];
#pragma GCC unroll 8
        for (Index t = 0; t < kBlock; ++t) input[t] = at(row_of(c.input, row), x + t);
        V block[P::kTaps]{};  // summed apart, so that one block need not wait for the last
        P::for_each_output(gradient + (x / S - distance / S) * kLanes,
                           [&](Index t, Index k, V dy) MKLDNN_BN_INLINED {
                             block[k] = multiply_add(input[t], dy, block[k]);
                           });
#pragma GCC unroll 7
        for (Index k = 0; k < P::kTaps; ++k) sums[k] += block[k];
        if (++terms == kMaxFloatTerms) flush();
      }
    }
    if (terms > 0) flush();
  }

  static void filter_gradient(const Convolution& shared, Rows rows, double* totals,
                              Lookahead& ahead) {
    const Convolution c = shared;
    for (Index i = 0; i < c.rows.size; ++i) {
      for_each_piece(c, [&](auto piece, Index tap, Index distance) MKLDNN_BN_INLINED {
        piece_gradient<decltype(piece)>(c, rows, i, distance,
                                        totals + (i * columns(c) + tap) * kLanes,
                                        i < c.rows.stride && tap == 0 ? &ahead : nullptr);
      });
    }
  }

  static void exact_filter_gradient(const Convolution& c, Rows rows, double* totals,
                                    Lookahead& /*ahead*/) {
    const Index skipped = c.columns.padding / S;  // `reached` starts at this output
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index tap = 0; tap < c.rows.size * c.columns.size; ++tap) {
        const float* gradient = reached(c, row, tap / c.columns.size);
        const Index first = tap % c.columns.size * c.columns.dilation - skipped * S;
        for (Index x = 0; gradient && x < c.outputs; ++x) {
          const Index column = first + x * S;
          if (column < c.columns.padding % S || column >= rows.width) continue;
          const V product = at(row_of(c.input, row), column) * at(gradient, x - skipped);
          Wide<float>::of(product).add_to(totals + tap * kLanes);
        }
      }
    }
  }

  static Kernels kernels() {
    return {convolve, input_gradient, filter_gradient, Filter<0, S>::exact_filter_gradient};
  }
};

template <Index K>
Kernels with_columns(const Axis& columns) {
  return columns.stride == 1 ? Filter<K, 1>::kernels() : Filter<K, 2>::kernels();
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  const Axis& columns = choice.columns;
  const Index size = columns.dilation == 1 ? columns.size : 0;
  return (size == 3   ? with_columns<3>
          : size == 5 ? with_columns<5>
          : size == 7 ? with_columns<7>
                      : with_columns<0>)(columns);
}

}  // namespace mkldnn_bn::depthwise
