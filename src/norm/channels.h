// Per-channel arithmetic, all in float64. Both engines take their constants from here.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "base/half.h"
#include "problem.h"

namespace mkldnn_bn {

// Tensors need not be aligned, so single elements go through memcpy.
template <class T>
T read_as(const void* data, Index i) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + i * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void write_as(void* data, Index i, T value) {
  std::memcpy(static_cast<char*>(data) + i * sizeof(T), &value, sizeof(T));
}

inline double read(const void* data, DType dtype, Index i) {
  if (dtype == DType::float32) return read_as<float>(data, i);
  if (dtype == DType::float64) return read_as<double>(data, i);
  const std::uint32_t half = read_as<std::uint16_t>(data, i);
  return dtype == DType::bfloat16 ? from_bfloat16<float>(half) : from_float16<float>(half);
}

inline void write(void* data, DType dtype, Index i, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::float32:
      return write_as(data, i, single);
    case DType::float64:
      return write_as(data, i, value);
    case DType::bfloat16:
      return write_as(data, i, static_cast<std::uint16_t>(to_bfloat16<std::uint32_t>(single)));
    case DType::float16:
      return write_as(data, i, static_cast<std::uint16_t>(to_float16<std::uint32_t>(single)));
  }
}

// Calls `loop` with the usual dtype as a constant, so that its reads and writes do not test it.
template <class Loop>
void with_dtype(DType dtype, Loop loop) {
  if (dtype == DType::float32) return loop(std::integral_constant<DType, DType::float32>{});
  loop(dtype);
}

// Corrections for rounding must not turn an infinite result into NaN.
inline double finite_or_zero(double value) { return std::abs(value) <= DBL_MAX ? value : 0.0; }

inline double power_of_two_below(double value) {
  return bit_cast<double>(bit_cast<std::uint64_t>(value) & 0x7ff0000000000000U);
}

// A power of two that brings x - mean near 1, and so keeps its products in float32's range.
inline double unit_of(double invstd) {
  const double power = power_of_two_below(invstd);
  return power < FLT_MIN ? 1 : power > FLT_MAX ? 1 : power;
}

struct GradientSums {
  double plain = 0;    // sum(g)
  double centred = 0;  // sum(g * (x - mean))
};

// One channel of y = (x - mean) * scale + shift.
struct Channel {
  double mean;  // rounded to the type that the kernels compute in
  double remainder;
  double variance;
  double invstd;
  double scale;
  double shift;  // takes up the remainder

  Channel(const Problem& problem, const Operands& operands, Index c)
      : Channel(problem, operands, c, problem.shape.dtype == DType::float64) {}

  Channel(const Problem& problem, const Operands& operands, Index c, bool wide) {
    const double exact = operands.statistics[c];
    mean = wide ? exact : static_cast<float>(exact);
    remainder = finite_or_zero(exact - mean);
    variance = operands.statistics[problem.shape.channels + c];
    invstd = 1 / std::sqrt(variance + problem.eps);
    scale = invstd * operands.parameters[c];
    shift = operands.parameters[problem.shape.channels + c] - finite_or_zero(remainder * scale);
  }

  // The mean on a grid of about 1/1000 standard deviation. In float32, x - mean rounds the same
  // way for every x of a binade, and over millions of values that bias reaches 1e-4 of the weight
  // gradient. A centre with few bits has none.
  [[nodiscard]] double coarse_mean() const {
    const double magic = 0x1.8p42 * power_of_two_below(std::sqrt(variance));
    return magic <= DBL_MAX ? (mean + magic) - magic : mean;
  }

  [[nodiscard]] double unit() const { return unit_of(invstd); }

  // Turns sum(g) and sum(g * (x - centre)) into sums about the exact mean.
  [[nodiscard]] GradientSums recentre(double plain, double about_centre, double centre) const {
    return {plain, about_centre - finite_or_zero((mean - centre + remainder) * plain)};
  }
};

// The sums of the channels that share statistics, from `first` on, each times its weight.
inline GradientSums pooled_sums(const Shape& shape, const Operands& operands, const double* sums,
                                Index first) {
  GradientSums total;
  for (Index c = first; c < first + shape.pooled; ++c) {
    total.plain += operands.parameters[c] * sums[c];
    total.centred += operands.parameters[c] * sums[shape.channels + c];
  }
  return total;
}

// Gives each of the channels [begin, end) the statistics of all that it shares them with.
void pool_statistics(const Shape& shape, double* statistics, Index begin, Index end);

// The operands of one segment, as far as they are per channel.
inline Operands of_segment(const Problem& problem, Operands operands, Index segment) {
  operands.statistics += segment * 2 * problem.shape.channels;
  return operands;
}

// Stores whichever of the sums and the two parameter gradients the call asks for.
inline void store_sums(const Problem& problem, const Backward& call, Index c, double invstd,
                       GradientSums sums) {
  if (call.grad_bias) write(call.grad_bias, problem.vector_dtype, c, sums.plain);
  if (call.grad_weight) write(call.grad_weight, problem.vector_dtype, c, sums.centred * invstd);
  if (call.sums) {
    call.sums[c] = sums.plain;
    call.sums[problem.shape.channels + c] = sums.centred;
  }
}

// The layer's own vectors. One that is absent is null.
struct Parameters {
  const void* weight;
  const void* bias;
  const void* slope;
};

void load_parameters(const Problem& problem, const Parameters& parameters, const Operands& call);
void load_running_statistics(const Problem& problem, const Forward& call);

// Returns false, having changed nothing, if `skip_nonfinite` rejects the batch.
bool update_running_statistics(const Problem& problem, const Forward& call);

// Merges `parts` rows of [count, means, biased variances] into [means, biased variances] and
// returns the total count. Rows are `stride` numbers apart.
double merge_statistics(const double* rows, Index parts, Index stride, Index channels,
                        double* statistics);

}  // namespace mkldnn_bn
