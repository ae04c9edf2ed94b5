// The four steps of batch normalisation. The build compiles this file once per instruction set,
// and names each copy's entry point MKLDNN_BN_KERNELS.
//
// Every part of a kernel must be inlined by force. Left to itself, GCC calls the longer ones for
// each vector, with their constants on the stack, which takes twice as long.
#include "kernels.h"

#include "drivers.h"
#include "simd/activations.h"

namespace mkldnn_bn::simd {
namespace {

// Runs a kernel as if the lanes that the mask leaves out did not exist, and writes zeros there.
template <class Kernel>
struct Masked : Kernel {
  using Kernel::Kernel;

  template <class At>
  struct Valid : At {
    using V = decltype(At{}.read(nullptr));
    static constexpr bool kIsMasked = true;
    Condition<V> left_out;

    [[nodiscard]] V keep(V value, V other = V{}) const {
      return left_out ? other : At::keep(value, other);
    }
    void write(void* tensor, V value, bool stream) const {
      At::write(tensor, left_out ? V{} : value, stream);
    }
  };

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) {
    Kernel::operator()(Valid<At>{at, at.read_mask(this->args.relu_bits)});
  }
};

template <class Kernel>
using Unmasked = Kernel;

// sum(x - centre) and sum((x - centre)^2), in float64 throughout: that survives any mean, an
// outlier for a centre, and values whose squares overflow float32.
template <class T>
struct Moments : MomentSums<T> {
  KernelArgs args;
  Vec<T> centre;
  Wide<T> wide_centre;

  Moments(const KernelArgs& a, Column<T> c)
      : args(a), centre(c[kCentre]), wide_centre(Wide<T>::of(centre)) {}

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) {
    const auto x = Wide<T>::of(at.keep(at.read(args.input), centre));
    this->add({x.low - wide_centre.low, x.high - wide_centre.high});
  }
};

// sum(x) and sum(x^2) for bfloat16, which needs no centre. Its squares have 16 bits, so where the
// mean is large and the values are therefore alike, short float32 sums of them are exact.
template <class T>
struct ShortMoments : ShortSums<T> {
  KernelArgs args;

  ShortMoments(const KernelArgs& a, Column<T> /*constants*/) : args(a) {}

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) {
    const Vec<T> x = at.keep(at.read(args.input));
    this->sum += x;
    this->products = multiply_add(x, x, this->products);
  }
};

// Sums again in float64 the channels whose squares may have left float32's range.
template <class T, template <class> class Each>
void moments(const KernelArgs& args, const Tile& tile, double* first, double* second) {
  if constexpr (!std::is_same_v<T, BFloat16>) {
    reduce_tile<T, Each<Moments<T>>>(args, tile, first, second);
  } else {
    reduce_tile<T, Each<ShortMoments<T>>>(args, tile, first, second);
    const auto in_range = [=](Index lane) { return second[lane] > 1e-24 && second[lane] < 1e300; };
    const Index end =
        tile.channel_per_run ? tile.runs : lesser(tile.lanes, tile.end_column - tile.first_column);
    Index lane = 0;
    while (lane < end && in_range(lane)) ++lane;
    if (lane == end) return;
    double wide[2][kMaxColumns];
    reduce_tile<T, Each<Moments<T>>>(args, tile, wide[0], wide[1]);
    for (; lane < end; ++lane) {
      if (in_range(lane)) continue;
      // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): each channel has its sums
      first[lane] = wide[0][lane];
      second[lane] = wide[1][lane];
    }
  }
}

// Stands in for each `Lengthy` activation, which the kernels reach through `args.activation`.
template <class V>
struct Called {};

// z = (x - mean) * scale + shift + residual, and the activation on either side of it.
template <class T, template <class> class Act>
struct Activated {
  using V = Vec<T>;
  static constexpr bool kPlain = std::is_same_v<Act<V>, Identity<V>>;
  static constexpr bool kMasked = std::is_same_v<Act<V>, MaskedRelu<V>>;
  static constexpr bool kCalled = std::is_same_v<Act<V>, Called<V>>;

  KernelArgs args;
  Normalizer<V> normalize;
  V parameter;

  MKLDNN_BN_INLINE Activated(const KernelArgs& a, Column<T> c)
      : args(a), normalize{c[kMean], c[kScale], c[kShift]}, parameter(c[kParameter]) {}

  template <class At>
  [[nodiscard]] MKLDNN_BN_INLINE V z(At at, V x) const {
    const V normalized = normalize(x);
    return args.residual ? normalized + at.read(args.residual) : normalized;
  }

  // g: the output gradient carried back through the activation.
  template <class At>
  [[nodiscard]] MKLDNN_BN_INLINE V gradient(At at, V x) const {
    const V dy = at.read(args.grad_output);
    if constexpr (kPlain) return dy;
    if constexpr (kMasked) return at.read_mask(args.relu_bits) ? V{} : dy;
    if constexpr (kCalled) {
      return reinterpret_cast<V (*)(V, V, V)>(args.activation)(z(at, x), dy, parameter);
    } else {
      return Act<V>::gradient(z(at, x), dy, parameter);
    }
  }
};

// y = activation(z)
template <class T, template <class> class Act>
struct Normalize : Activated<T, Act> {
  using V = Vec<T>;
  using Activated<T, Act>::Activated;

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) const {
    write(at, this->z(at, at.read(this->args.input)));
  }

  template <class At>
  MKLDNN_BN_INLINE void write(At at, V z) const {
    const KernelArgs& args = this->args;
    if constexpr (Normalize::kMasked) at.write_mask(args.relu_bits, Relu<V>::blocks(z));
    if constexpr (Normalize::kCalled) {
      const auto value = reinterpret_cast<V (*)(V, V)>(args.activation);
      at.write(args.output, value(z, this->parameter), args.stream);
    } else {
      at.write(args.output, Act<V>::value(z, this->parameter), args.stream);
    }
  }
};

// The same, with a residual that is another layer's input, and is normalised on the way.
template <class T, template <class> class Act>
struct NormalizeBoth : Normalize<T, Act> {
  Normalizer<Vec<T>> branch;

  MKLDNN_BN_INLINE NormalizeBoth(const KernelArgs& a, Column<T> c)
      : Normalize<T, Act>(a, c), branch{c[kBranchMean], c[kBranchScale], c[kBranchShift]} {}

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) const {
    const KernelArgs& args = this->args;
    this->write(at, this->normalize(at.read(args.input)) + branch(at.read(args.residual)));
  }
};

// sum(dy * min(z, 0))
template <class T>
struct ParameterSums : Activated<T, Identity>, ShortSums<T> {
  using Activated<T, Identity>::Activated;

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) {
    const Vec<T> z = this->z(at, at.read(this->args.input));
    this->sum += at.keep(z > 0 ? Vec<T>{} : z * at.read(this->args.grad_output));
  }
};

template <class T, template <class> class Act>
struct GradientSums : Activated<T, Act>, CentredSums<T> {
  // The input's gradient can then start from g, if storing does not round it.
  static constexpr bool kStores = sizeof(T) > 2 && !GradientSums::kPlain;

  MKLDNN_BN_INLINE GradientSums(const KernelArgs& a, Column<T> c)
      : Activated<T, Act>(a, c), CentredSums<T>(c[kCentre], c[kUnit]) {}

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) {
    const Vec<T> x = at.keep(at.read(this->args.input), this->centre);
    const Vec<T> g = at.keep(this->gradient(at, x));
    if (kStores && this->args.grad_residual) at.write(this->args.grad_residual, g, false);
    this->add(g, x);
  }
};

// dx = (g * gain - (x - mean) * slope - offset) * outer, or g * scale when the statistics are
// constants. The residual's gradient is g.
template <class T, template <class> class Act>
struct InputGradient : Activated<T, Act> {
  Vec<T> slope, offset, gain, outer;

  MKLDNN_BN_INLINE InputGradient(const KernelArgs& a, Column<T> c)
      : Activated<T, Act>(a, c),
        slope(c[kSlope]),
        offset(c[kOffset]),
        gain(c[kGain]),
        outer(c[kOuter]) {}

  template <class At>
  MKLDNN_BN_INLINE void operator()(At at) const {
    const KernelArgs& args = this->args;
    const bool needs_x = args.batch_statistics || !(this->kPlain || this->kMasked);
    const Vec<T> x = needs_x ? at.read(args.input) : Vec<T>{};
    Vec<T> g = this->gradient(at, x);
    // Then the residual's gradient is dy itself, and this kernel runs only for the input's.
    constexpr bool passes_dy = InputGradient::kPlain && !At::kIsMasked;
    if (!passes_dy && args.grad_residual) at.write(args.grad_residual, g, args.stream);
    if (args.batch_statistics)
      g = multiply_add(g, gain, -multiply_add(x - this->normalize.mean, slope, offset));
    if (passes_dy || args.output) at.write(args.output, g * outer, args.stream);
  }
};

template <class T, template <class> class Act, template <class> class Each>
Kernels passes() {
  Kernels result{};
  result.width = kWidth<T>;
  result.moments = moments<T, Each>;
  result.normalize = map_tile<T, Each<Normalize<T, Act>>>;
  result.gradient_sums = reduce_tile<T, Each<GradientSums<T, Act>>>;
  result.sums_store_g = GradientSums<T, Act>::kStores;
  result.input_gradient = map_tile<T, Each<InputGradient<T, Act>>>;
  result.parameter_sums = reduce_tile<T, Each<ParameterSums<T>>>;
  return result;
}

// Masked calls are rare, so all their activations share one set of kernels.
template <class T, template <class> class Act>
Kernels kernels(bool masked) {
  using V = Vec<T>;
  constexpr bool plain = std::is_same_v<Act<V>, Identity<V>>;
  Kernels result{};
  if (masked) {
    result = plain ? passes<T, Identity, Masked>() : passes<T, Called, Masked>();
  } else if constexpr (std::is_base_of_v<Lengthy, Act<V>>) {
    result = passes<T, Called, Unmasked>();
  } else {
    result = passes<T, Act, Unmasked>();
  }
  result.value = reinterpret_cast<VectorFunction>(Act<V>::value);
  result.gradient = reinterpret_cast<VectorFunction>(Act<V>::gradient);
  if constexpr (plain || std::is_base_of_v<Relu<V>, Act<V>>) {
    result.normalize_both = map_tile<T, NormalizeBoth<T, Act>>;
  }
  return result;
}

template <class T>
Kernels kernels(Activation activation, Bits bits) {
  if (bits == Bits::relu) return kernels<T, MaskedRelu>(false);
#define MKLDNN_BN_KERNELS_OF(name, Struct) kernels<T, Struct>,
  constexpr Kernels (*kEach[])(bool) = {MKLDNN_BN_ACTIVATIONS(MKLDNN_BN_KERNELS_OF)};
#undef MKLDNN_BN_KERNELS_OF
  return kEach[static_cast<int>(activation)](bits == Bits::mask);
}

}  // namespace

Kernels MKLDNN_BN_KERNELS(DType dtype, Activation activation, Bits bits) {
  switch (dtype) {
    case DType::float64:
      return kernels<double>(activation, bits);
    case DType::bfloat16:
      return kernels<BFloat16>(activation, bits);
    case DType::float16:
      return kernels<Float16>(activation, bits);
    case DType::float32:
      break;
  }
  return kernels<float>(activation, bits);
}

}  // namespace mkldnn_bn::simd
