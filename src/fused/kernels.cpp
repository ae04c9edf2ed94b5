// The build compiles this file once per instruction set, and names each copy's entry point
// MKLDNN_BN_KERNELS.
#include "kernels.h"

#include "rows.h"
#include "simd/activations.h"

namespace mkldnn_bn::fused {
namespace {

Normalizer<V> normalizer(const float* constants) {
  return {at(constants, kMean), at(constants, kScale), at(constants, kShift)};
}

template <template <class> class Act>
__attribute__((flatten)) void activate(Place input, Ring activated, Rows rows,
                                       const float* constants) {
  const Normalizer<V> normalize = normalizer(constants);
  const V parameter = at(constants, kParameter);
  const V gate = at(constants, kGate);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    float* value = row_of(activated, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step) {
      store(value + x * kLanes, Act<V>::value(normalize(load<V>(from)), parameter) * gate);
    }
  }
}

template <template <class> class Act>
__attribute__((flatten)) void activate_sum(Place input, Place residual, Ring activated, Rows rows,
                                           const float* constants) {
  const Normalizer<V> normalize = normalizer(constants);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    const float* term = row_of(residual.rows, row);
    float* value = row_of(activated, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step, term += residual.step) {
      store(value + x * kLanes, Act<V>::value(normalize(load<V>(from)) + load<V>(term), V{}));
    }
  }
}

template <template <class> class Act>
__attribute__((flatten)) void through_sum(Ring gradients, Place other, Place activated, Place copy,
                                          Rows rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* gradient = row_of(gradients, row);
    const float* value = row_of(activated.rows, row);
    const float* more = other.rows.data ? row_of(other.rows, row) : nullptr;
    float* to = row_of(copy.rows, row);
    for (Index x = 0; x < rows.width; ++x) {
      const V whole = more ? at(gradient, x) + load<V>(more + x * other.step) : at(gradient, x);
      const V g = Act<V>::gradient(load<V>(value + x * activated.step), whole, V{});
      store(gradient + x * kLanes, g);
      if (copy.in_tensor) put(copy, to + x * copy.step, g);
    }
  }
}

template <template <class> class Act>
__attribute__((flatten)) void rebuild(Place input, Ring activated, Ring slopes, Rows rows,
                                      const float* constants) {
  const Normalizer<V> normalize = normalizer(constants);
  const V parameter = at(constants, kParameter);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    float* value = row_of(activated, row);
    float* slope = row_of(slopes, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step) {
      const V z = normalize(load<V>(from));
      store(value + x * kLanes, Act<V>::value(z, parameter));
      store(slope + x * kLanes, Act<V>::gradient(z, splat<V>(1), parameter));
    }
  }
}

template <template <class> class Act>
__attribute__((flatten)) void through_activation(Place input, Ring gradients, Place output,
                                                 Rows rows, const float* constants, double* sums,
                                                 double* gate_sums) {
  const Normalizer<V> normalize = normalizer(constants);
  const V parameter = at(constants, kParameter);
  const V gain = at(constants, kGain);
  CentredSums<float> found(at(constants, kCentre), at(constants, kUnit));
  const V gate = at(constants, kGate);
  V by_gate{};
  const auto flush = [&] {
    found.move_sums_to(sums, sums + kLanes);
    if (gate_sums) Wide<float>::of(by_gate).add_to(gate_sums);
    by_gate = V{};
  };
  Index terms = 0;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(input.rows, row);
    const float* gradient = row_of(gradients, row);
    float* to = row_of(output.rows, row);
    for (Index x = 0; x < rows.width; ++x, from += input.step, to += output.step) {
      const V value = load<V>(from);
      const V z = normalize(value);
      const V g = Act<V>::gradient(z, at(gradient, x) * gate, parameter);
      if (gate_sums) by_gate = multiply_add(at(gradient, x), Act<V>::value(z, parameter), by_gate);
      found.add(g, value);
      put(output, to, g * gain);
      if (++terms % kMaxFloatTerms == 0) flush();
    }
  }
  flush();
}

// With a slope of 0, an infinity gives 0 too.
MKLDNN_BN_INLINE V leaked(V value, V slope) { return slope == 0 ? V{} : value * slope; }

template <class T, bool Epilogue>
void finish(Ring values, Place output, Rows rows, const float* constants, double* sums) {
  const V bias = at(constants, kBias);
  MomentSums<float> found;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* from = row_of(values, row);
    float* to = row_of(output.rows, row);
    for (Index x = 0; x < rows.width; ++x, to += output.step) {
      V y = at(from, x) + bias;
      if constexpr (Epilogue) y = y <= 0 ? leaked(y, at(constants, kLeak)) : y;
      put(output, to, y);
      if (sums) found.add(Wide<float>::of(widen<T>(narrow<T>(y))));
    }
  }
  if (sums) found.move_sums_to(sums, sums + kLanes);
}

void add_moments_gradient(Place gradients, Place output, Ring whole, Rows rows,
                          const float* constants) {
  const V mean = at(constants, kOutputMean);
  const V unit = at(constants, kOutputUnit);
  const V slope = at(constants, kSlope);
  const V offset = at(constants, kOffset);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* dy = row_of(gradients.rows, row);
    const float* y = row_of(output.rows, row);
    float* to = row_of(whole, row);
    for (Index x = 0; x < rows.width; ++x, dy += gradients.step, y += output.step) {
      store(to + x * kLanes, load<V>(dy) + multiply_add((load<V>(y) - mean) * unit, slope, offset));
    }
  }
}

void through_epilogue(Ring gradients, Place output, Rows rows, const float* constants) {
  const V slope = at(constants, kLeak);
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* dy = row_of(gradients, row);
    const float* y = row_of(output.rows, row);
    for (Index x = 0; x < rows.width; ++x, dy += kLanes, y += output.step) {
      store(dy, load<V>(y) <= 0 ? leaked(load<V>(dy), slope) : load<V>(dy));
    }
  }
}

void sum(Ring values, Rows rows, double* sums) {
  MomentSums<float> found;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index x = 0; x < rows.width; ++x) found.add(Wide<float>::of(at(row_of(values, row), x)));
  }
  found.move_sums_to(sums, sums + kLanes);
}

template <class T>
void round_rows(Ring values, Rows rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* value = row_of(values, row);
    for (Index x = 0; x < rows.width; ++x)
      store(value + x * kLanes, widen<T>(narrow<T>(at(value, x))));
  }
}

template <class T>
void choose_dtype(Kernels& kernels, const Choice& choice) {
  const bool planar = choice.planar;
  kernels.load = planar ? load_planar<T> : load_channels_last<T>;
  kernels.store = planar ? store_planar<T> : store_channels_last<T>;
  kernels.round = round_rows<T>;
  kernels.finish = choice.epilogue ? finish<T, true> : finish<T, false>;
}

template <template <class> class Act>
void choose_activation(Kernels& kernels) {
  kernels.activate = activate<Act>;
  kernels.rebuild = rebuild<Act>;
  kernels.through_activation = through_activation<Act>;
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(const Choice& choice) {
  Kernels kernels{};
  kernels.width = kLanes;
  kernels.add_moments_gradient = add_moments_gradient;
  kernels.through_epilogue = through_epilogue;
  kernels.sum = sum;
  constexpr void (*kDTypes[])(Kernels&, const Choice&) = {
      choose_dtype<float>, nullptr, choose_dtype<BFloat16>, choose_dtype<Float16>};
  kDTypes[static_cast<int>(choice.dtype)](kernels, choice);
#define MKLDNN_BN_CHOOSE(name, Struct) choose_activation<Struct>,
  constexpr void (*kActivations[])(Kernels&) = {MKLDNN_BN_ACTIVATIONS(MKLDNN_BN_CHOOSE)};
#undef MKLDNN_BN_CHOOSE
  kActivations[static_cast<int>(choice.residual ? Activation::none : choice.activation)](kernels);
  const bool relu = choice.activation == Activation::relu;
  kernels.activate_sum = relu ? activate_sum<Relu> : activate_sum<Identity>;
  kernels.through_sum = relu ? through_sum<Relu> : through_sum<Identity>;
  return kernels;
}

}  // namespace mkldnn_bn::fused
