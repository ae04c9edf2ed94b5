// The arithmetic on a strip. The build compiles this file once per instruction set, and names each
// copy's entry point MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "fused/rows.h"
#include "simd/activations.h"

namespace mkldnn_bn::depthwise {
namespace {

constexpr Index kMaxFloatTerms = 32;  // summed in float32 before they move to float64

MKLDNN_BN_INLINE V at(const float* vectors, Index index) {
  return load<V>(vectors + index * kLanes);
}

MKLDNN_BN_INLINE void add_to(double* total, Doubles low, Doubles high) {
  store(total, load<Doubles>(total) + low);
  store(total + kLanes / 2, load<Doubles>(total + kLanes / 2) + high);
}

MKLDNN_BN_INLINE void move_to(double* total, V& sum) {
  add_to(total, to_doubles<0>(sum), to_doubles<1>(sum));
  sum = V{};
}

MKLDNN_BN_INLINE void fetch(Lookahead& ahead) {
#pragma GCC unroll 3
  for (int i = 0; i < 3; ++i) {
    Region& region = ahead.regions[i];
    if (region.runs == 0) continue;
    const Index wanted = region.done + ahead.lines[i] * kLine;
    const Index end = wanted < region.run_bytes ? wanted : region.run_bytes;
    for (Index byte = region.done; byte < end; byte += kLine) prefetch(nullptr, region.run + byte);
    region.done = end;
    if (end < region.run_bytes) continue;
    region.run += region.stride;
    region.done = 0;
    --region.runs;
  }
}

// Squares of float32 values are exact in float64, which leaves 29 bits for a large mean to take.
struct Moments {
  Doubles sum[2]{};
  Doubles squares[2]{};

  MKLDNN_BN_INLINE void add(V value) {
    const Doubles low = to_doubles<0>(value);
    const Doubles high = to_doubles<1>(value);
    sum[0] += low;
    sum[1] += high;
    squares[0] = multiply_add(low, low, squares[0]);
    squares[1] = multiply_add(high, high, squares[1]);
  }

  MKLDNN_BN_INLINE void move_to(double* sums) const {
    add_to(sums, sum[0], sum[1]);
    add_to(sums + kLanes, squares[0], squares[1]);
  }
};

template <class T>
void moments(Ring ring, Rows rows, double* sums) {
  Moments found;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* values = row_of(ring, row);
    for (Index x = 0; x < rows.width; ++x) found.add(widen<T>(narrow<T>(at(values, x))));
  }
  found.move_to(sums);
}

MKLDNN_BN_INLINE void put(const Place& place, float* to, V value) {
  if (place.stream) return store_streaming(to, value);
  store(to, value);
}

struct Affine {
  V mean, scale, shift, parameter;

  explicit Affine(const float* c)
      : mean(at(c, kMean)),
        scale(at(c, kScale)),
        shift(at(c, kShift)),
        parameter(at(c, kParameter)) {}
  V operator()(V x) const { return multiply_add(x - mean, scale, shift); }
};

template <template <class> class Act>
__attribute__((flatten)) void activate(Place input, Ring activated, Rows rows,
                                       const float* constants) {
  const Affine affine(constants);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    float* value = row_of(activated, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step) {
      store(value + x * kLanes, Act<V>::value(affine(load<V>(from)), affine.parameter));
    }
  }
}

template <template <class> class Act>
__attribute__((flatten)) void rebuild(Place input, Ring activated, Ring slopes, Rows rows,
                                      const float* constants) {
  const Affine affine(constants);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    float* value = row_of(activated, row);
    float* slope = row_of(slopes, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step) {
      const V z = affine(load<V>(from));
      store(value + x * kLanes, Act<V>::value(z, affine.parameter));
      store(slope + x * kLanes, Act<V>::gradient(z, splat<V>(1), affine.parameter));
    }
  }
}

// Takes a's gradient back through the activation to g, and sums g and g * (x - centre) * unit.
struct LayerSums {
  V centre, unit;
  V sum{}, products{};
  Index terms = 0;

  explicit LayerSums(const float* c) : centre(at(c, kCentre)), unit(at(c, kUnit)) {}

  MKLDNN_BN_INLINE V add(V gradient, V slope, V x) {
    const V g = slope == 0 ? V{} : gradient * slope;  // a flat part stops inf and NaN too
    sum += g;
    products = multiply_add(g, (x - centre) * unit, products);
    return g;
  }

  MKLDNN_BN_INLINE void flush(double* totals) {
    move_to(totals, sum);
    move_to(totals + kLanes, products);
    terms = 0;
  }
};

// The filter has K x K taps and moves S positions at a time. Every loop over a block is unrolled,
// so that its indices are constants and its vectors registers.
template <Index K, Index S>
struct Filter {
  // The output columns before the first that a block of input columns reaches, and all that it
  // does.
  static constexpr Index kBefore = (K - 1) / S;
  static constexpr Index kReached = kBefore + (kBlock - 1) / S + 1;

  // y[r, t] = bias + sum(w[i, k] * a[r * S + i, t * S + k])
  static void convolve(const Convolution& shared, Rows rows, Place output, double* totals,
                       Lookahead& ahead) {
    const Convolution c = shared;
    Moments found;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index top = row * S - c.top;
      const Index end = c.limit - top < K ? c.limit - top : K;
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock];
#pragma GCC unroll 8
        for (V& sum : sums) sum = at(c.constants, kBias);
        for (Index i = top < 0 ? -top : 0; i < end; ++i) {
          const float* input = row_of(c.input, top + i) + x * S * kLanes;
          V taps[K];
#pragma GCC unroll 7
          for (Index k = 0; k < K; ++k) taps[k] = at(c.constants, kTaps + i * K + k);
#pragma GCC unroll 32
          for (Index j = 0; j < (kBlock - 1) * S + K; ++j) {
            const V value = in_register(at(input, j));
#pragma GCC unroll 8
            for (Index t = 0; t < kBlock; ++t) {
              const Index k = j - t * S;
              if (k >= 0 && k < K) sums[t] = multiply_add(taps[k], value, sums[t]);
            }
          }
        }
        float* to = row_of(output.rows, row) + x * output.step;
#pragma GCC unroll 8
        for (Index t = 0; t < kBlock; ++t, to += output.step) {
          if (x + t == rows.width) break;
          put(output, to, sums[t]);
          if (totals) found.add(sums[t]);
        }
      }
    }
    if (totals) found.move_to(totals);
  }

  // Whether filter row `i` joins an input row to a row of the output, and that row's gradient.
  MKLDNN_BN_INLINE static bool reaches(const Convolution& c, Index row, Index i) {
    const Index moved = row + c.top - i;
    return moved >= 0 && moved % S == 0 && moved / S < c.limit;
  }
  MKLDNN_BN_INLINE static const float* reached(const Convolution& c, Index row, Index i) {
    return row_of(c.output, (row + c.top - i) / S) + c.left / S * kLanes;
  }

  // Calls `pair(t, k, dy)` for each input column of a block and each tap that reaches an output.
  template <class Pair>
  MKLDNN_BN_INLINE static void for_each_pair(const float* gradient, Pair pair) {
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
                             const Layer& shared_layer, Lookahead& ahead) {
    const Convolution c = shared;
    const Layer layer = shared_layer;
    const V gain = at(c.constants, kGain);
    const Index shift = c.left % S;
    LayerSums found(c.constants);
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index x = 0; x < rows.width; x += kBlock) {
        fetch(ahead);
        V sums[kBlock]{};
        for (Index i = (row + c.top) % S; i < K; i += S) {
          if (!reaches(c, row, i)) continue;
          const float* gradient = reached(c, row, i);
          V taps[K];
#pragma GCC unroll 7
          for (Index k = 0; k < K; ++k) taps[k] = at(c.constants, kTaps + i * K + k);
          for_each_pair(gradient + x / S * kLanes,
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
            const V value = load<V>(input + column * layer.input.step);
            sums[t] = found.add(sums[t], at(slopes, column), value) * gain;
          }
          put(output, to + column * output.step, sums[t]);
        }
        found.terms += kBlock;
        if (layer.sums && found.terms == kMaxFloatTerms) found.flush(layer.sums);
      }
    }
    if (layer.sums) found.flush(layer.sums);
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
        for (Index k = 0; k < K; ++k) move_to(totals + k * kLanes, sums[k]);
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
          for_each_pair(gradient + x / S * kLanes,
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

  static void choose(Kernels& kernels) {
    kernels.convolve = convolve;
    kernels.input_gradient = input_gradient;
    kernels.filter_gradient = filter_gradient;
  }
};

template <Index K>
void choose_filter(Kernels& kernels, Index stride) {
  (stride == 1 ? Filter<K, 1>::choose : Filter<K, 2>::choose)(kernels);
}

template <class T>
void choose_dtype(Kernels& kernels, bool planar) {
  kernels.load = planar ? load_planar<T> : load_channels_last<T>;
  kernels.store = planar ? store_planar<T> : store_channels_last<T>;
  kernels.moments = moments<T>;
}

template <template <class> class Act>
void choose_activation(Kernels& kernels) {
  kernels.activate = activate<Act>;
  kernels.rebuild = rebuild<Act>;
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  Kernels kernels{};
  kernels.width = kLanes;
  (choice.dtype == DType::float32 ? choose_dtype<float> : choose_dtype<BFloat16>)(kernels,
                                                                                  choice.planar);
#define MKLDNN_BN_CHOOSE(name, Struct) choose_activation<Struct>,
  constexpr void (*kActivations[])(Kernels&) = {MKLDNN_BN_ACTIVATIONS(MKLDNN_BN_CHOOSE)};
#undef MKLDNN_BN_CHOOSE
  kActivations[static_cast<int>(choice.activation)](kernels);
  constexpr void (*kSizes[])(Kernels&, Index) = {choose_filter<3>, choose_filter<5>,
                                                 choose_filter<7>};
  kSizes[choice.size / 2 - 1](kernels, choice.stride);
  return kernels;
}

}  // namespace mkldnn_bn::depthwise
