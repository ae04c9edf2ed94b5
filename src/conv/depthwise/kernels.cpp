// The arithmetic on a strip. The build compiles this file once per instruction set, and names each
// copy's entry point MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "fused/strips.h"

namespace mkldnn_bn::depthwise {
namespace {

using namespace fused;

// K columns of the filter, which moves S positions at a time. Every loop over a block is unrolled,
// so that its indices are constants and its vectors registers, and neighbouring positions share
// what they read. A block's last column comes first, which keeps the products of one sum apart.
template <Index K, Index S>
struct Piece {
  static constexpr Index kTaps = K;
  // The output columns before the first that a block of input columns reaches, and all that it
  // does.
  static constexpr Index kBefore = (K - 1) / S;
  static constexpr Index kReached = kBefore + (kBlock - 1) / S + 1;

  // Calls `pair(t, k, a)` for each output column of a block and each tap.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_input(const float* input, Pair pair) {
    input = in_register(input);
#pragma GCC unroll 32
    for (Index j = 0; j < (kBlock - 1) * S + K; ++j) {
      const V value = in_register(at(input, j));
#pragma GCC unroll 8
      for (Index t = kBlock - 1; t >= 0; --t) {
        const Index k = j - t * S;
        if (k >= 0 && k < K) pair(t, k, value);
      }
    }
  }

  // Calls `pair(t, k, dy)` for each input column of a block and each tap that reaches an output.
  // `gradient` is the output's column that the first tap joins to the block's first.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_output(const float* gradient, Pair pair) {
    gradient = in_register(gradient);
#pragma GCC unroll 16
    for (Index j = 0; j < kReached; ++j) {
      const V dy = in_register(at(gradient, j - kBefore));
#pragma GCC unroll 8
      for (Index t = kBlock - 1; t >= 0; --t) {
        const Index k = t - (j - kBefore) * S;
        if (k >= 0 && k < K) pair(t, k, dy);
      }
    }
  }
};

// Calls `visit(t)` for the columns [first, end) of a block, where `first` is at most 1.
template <class Visit>
MKLDNN_BN_INLINE void for_each_column(Index first, Index end, Visit visit) {
#pragma GCC unroll 8
  for (Index t = 0; t < kBlock; ++t) {
    if (t == end) break;
    if (t > 0 || first <= 0) visit(t);
  }
}

// The rows of the filter that join one row of an image to rows of the other, which lie evenly
// apart.
struct Joined {
  Index count;
  Index filter_row;  // the first
  Index filter_step;
  Index row;  // that the first joins it to
  Index step;
};

MKLDNN_BN_INLINE Index in_steps(Index length, Index step) {
  return step == 1 ? length : ceil_div(length, step);
}

MKLDNN_BN_INLINE Joined joined_to_output(const Convolution& c, Index row) {
  const Index top = row * c.rows.stride - c.rows.padding, step = c.rows.dilation;
  const Index first = top < 0 ? in_steps(-top, step) : 0;
  return {lesser(in_steps(c.limit - top, step), c.rows.size) - first, first, 1, top + first * step,
          step};
}

// The stride is 1 or 2. So `halved` is 0 or 1: a shift by it divides by the stride, and as a mask
// it gives the remainder.
MKLDNN_BN_INLINE Joined joined_to_input(const Convolution& c, Index row) {
  const Index halved = c.rows.stride == 2, dilation = c.rows.dilation;
  const Index moved = row + c.rows.padding, beyond = moved - (c.limit - 1) * c.rows.stride;
  // With a stride of 2 and an odd dilation, every second filter row falls between two outputs.
  const Index skips = halved & dilation, filter_step = 1 + skips;
  Index first = beyond > 0 ? in_steps(beyond, dilation) : 0;
  first += (moved - first) & skips;
  const Index end = lesser(in_steps(moved + 1, dilation), c.rows.size);
  const Index reached = moved - first * dilation;
  // With an even dilation, all of them do or none.
  const Index count = reached & halved ? 0 : (end - first + skips) >> skips;
  return {count, first, filter_step, reached >> halved, -(filter_step * dilation >> halved)};
}

// Calls `visit(input's row, output's row)` for those of `rows` that filter row `i` joins to one.
template <class Visit>
MKLDNN_BN_INLINE void for_each_joined(const Convolution& c, Rows rows, Index i, Visit visit) {
  const Index halved = c.rows.stride == 2, offset = c.rows.padding - i * c.rows.dilation;
  const Index first = (rows.begin + offset + halved) >> halved;
  const Index end = lesser((rows.end + offset + halved) >> halved, c.limit);
  for (Index row = first < 0 ? 0 : first; row < end; ++row) {
    visit(row_of(c.input, (row << halved) - offset), row_of(c.output, row));
  }
}

// The usual filters, with K columns, are one piece. With K = 0 a filter has any number, which are
// cut into pieces as it runs.
template <Index K, Index S>
struct Filter {
  MKLDNN_BN_INLINE static Index columns(const Convolution& c) { return K ? K : c.columns.size; }

  // The column of the output's ring that the first tap joins to the input's first.
  MKLDNN_BN_INLINE static Index first_reached(const Convolution& c) {
    return c.columns.padding / S + (span(c.columns) - 1) / S;
  }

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

  // Applies the filter to one block, whose first tap reads `column`: to the input, or in backward
  // to the output's gradient.
  template <bool Backward>
  MKLDNN_BN_INLINE static void add_products(const Convolution& c, const Joined& joined,
                                            Index column, V (&sums)[kBlock]) {
    const Ring& source = Backward ? c.output : c.input;
    const Ring shifted{source.data + column * kLanes, source.pitch, source.mask};
    const float* filter = c.taps + joined.filter_row * columns(c) * kLanes;
    for (Index left = joined.count, row = joined.row; left > 0; --left, row += joined.step) {
      const float* values = row_of(shifted, row);
      for_each_piece(c, [&](auto piece, Index tap, Index distance) MKLDNN_BN_INLINED {
        V taps[piece.kTaps];
#pragma GCC unroll 7
        for (Index k = 0; k < piece.kTaps; ++k) taps[k] = at(filter, tap + k);
        const auto add = [&](Index t, Index k, V value)
                             MKLDNN_BN_INLINED { sums[t] = multiply_add(taps[k], value, sums[t]); };
        if constexpr (Backward) {
          piece.for_each_output(values - distance / S * kLanes, add);
        } else {
          piece.for_each_input(values + distance * kLanes, add);
        }
      });
      filter += joined.filter_step * columns(c) * kLanes;
    }
  }

  // y[r, t] = bias + sum(w[i, k] * a[r * stride + i * dilation, t * S + k * dilation])
  static void convolve(const Convolution& shared, Rows rows, Place output, double* totals,
                       Lookahead& ahead) {
    const Convolution c = shared;
    const V bias = output.in_tensor ? at(c.constants, kBias) : V{};
    MomentSums<float> found;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Joined joined = joined_to_output(c, row);
      float* to = row_of(output.rows, row);
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock];
#pragma GCC unroll 8
        for (V& sum : sums) sum = bias;
        add_products<false>(c, joined, x * S, sums);
        for_each_column(0, rows.width - x, [&](Index t) MKLDNN_BN_INLINED {
          put(output, to, sums[t]);
          to = in_register(to + output.step);
          if (totals) found.add(Wide<float>::of(sums[t]));
        });
      }
    }
    if (totals) found.move_sums_to(totals, totals + kLanes);
  }

  // da[t] = sum(w[k] * dy)
  static void input_gradient(const Convolution& shared, Rows rows, Place output,
                             const InputNorm& shared_layer, Lookahead& ahead) {
    const Convolution c = shared;
    const InputNorm layer = shared_layer;
    const V gain = at(c.constants, kGain);
    const Index shift = c.columns.padding % S, reached = first_reached(c);
    CentredSums<float> found(at(c.constants, kCentre), at(c.constants, kUnit));
    Index terms = 0;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Joined joined = joined_to_input(c, row);
      float* to = row_of(output.rows, row);
      const float* input = row_of(layer.input.rows, row);
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock]{};
        add_products<true>(c, joined, reached + x / S, sums);
        const auto put_next = [&](V value) MKLDNN_BN_INLINED {
          put(output, to, value);
          to = in_register(to + output.step);
        };
        if (!layer.sums) {
          for_each_column(shift - x, rows.width - x,
                          [&](Index t) MKLDNN_BN_INLINED { put_next(sums[t]); });
          continue;
        }
        const float* slopes = in_register(row_of(layer.slopes, row) + (x - shift) * kLanes);
        for_each_column(shift - x, rows.width - x, [&](Index t) MKLDNN_BN_INLINED {
          const V slope = at(slopes, t);
          const V g = slope == 0 ? V{} : sums[t] * slope;  // a flat part stops inf and NaN too
          found.add(g, load<V>(input));
          input = in_register(input + layer.input.step);
          put_next(g * gain);
        });
        terms += kBlock;
        if (terms % kMaxFloatTerms == 0) found.move_sums_to(layer.sums, layer.sums + kLanes);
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
    const Index reached = first_reached(c) - distance / S;
    for_each_joined(c, rows, i, [&](const float* input, const float* gradient) MKLDNN_BN_INLINED {
      gradient += reached * kLanes;
      for (Index x = 0; x < rows.width; x += kBlock) {
        if (ahead) fetch(*ahead);
        V values[kBlock];
#pragma GCC unroll 8
        for (Index t = 0; t < kBlock; ++t) values[t] = in_register(at(input, t));
        V block[P::kTaps]{};  // summed apart, so that one block need not wait for the last
        P::for_each_output(gradient, [&](Index t, Index k, V dy) MKLDNN_BN_INLINED {
          block[k] = multiply_add(values[t], dy, block[k]);
        });
#pragma GCC unroll 7
        for (Index k = 0; k < P::kTaps; ++k) sums[k] += block[k];
        if (++terms == kMaxFloatTerms) flush();
        input = in_register(input + kBlock * kLanes);
        gradient += kBlock / S * kLanes;
      }
    });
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
    const Index before = (span(c.columns) - 1) / S, shift = c.columns.padding % S;
    for (Index tap = 0; tap < c.rows.size * c.columns.size; ++tap) {
      const Index first = tap % c.columns.size * c.columns.dilation - c.columns.padding + shift;
      for_each_joined(c, rows, tap / c.columns.size,
                      [&](const float* input, const float* gradient) {
                        for (Index x = 0; x < c.outputs; ++x) {
                          const Index column = first + x * S;
                          if (column < shift || column >= rows.width) continue;
                          Wide<float>::of(at(input, column) * at(gradient, before + x))
                              .add_to(totals + tap * kLanes);
                        }
                      });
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
