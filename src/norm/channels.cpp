#include "channels.h"

#include <algorithm>

namespace mkldnn_bn {

namespace {

void load_vector(const Problem& problem, const void* vector, double absent, double* to) {
  const Index channels = problem.shape.channels;
  if (!vector) return void(std::fill_n(to, channels, absent));
  with_dtype(problem.vector_dtype, [=](auto dtype) {
#pragma omp simd
    for (Index c = 0; c < channels; ++c) to[c] = read(vector, dtype, c);
  });
}

}  // namespace

void load_parameters(const Problem& problem, const Parameters& parameters, const Operands& call) {
  load_vector(problem, parameters.weight, 1, call.parameters);
  load_vector(problem, parameters.bias, 0, call.parameters + problem.shape.channels);
  if (parameters.slope) load_vector(problem, parameters.slope, 0, call.slopes);
}

void load_running_statistics(const Problem& problem, const Forward& call) {
  load_vector(problem, call.running_mean, 0, call.statistics);
  load_vector(problem, call.running_var, 1, call.statistics + problem.shape.channels);
}

void pool_statistics(const Shape& shape, double* statistics, Index begin, Index end) {
  const Index size = shape.pooled;
  for (Index first = begin; first < end; first += size) {
    double* means = statistics + first;
    double* variances = means + shape.channels;
    // Averaging distances from one of the means keeps a constant group's mean exact.
    const double pivot = finite_or_zero(means[0]), count = static_cast<double>(size);
    double distance = 0, variance = 0;
    for (Index c = 0; c < size; ++c) distance += means[c] - pivot;
    const double mean = pivot + distance / count;
    for (Index c = 0; c < size; ++c)
      variance += variances[c] + (means[c] - mean) * (means[c] - mean);
    std::fill_n(means, size, mean);
    std::fill_n(variances, size, variance / count);
  }
}

bool update_running_statistics(const Problem& problem, const Forward& call) {
  const Index channels = problem.shape.channels;
  const DType dtype = problem.vector_dtype;
  const double* mean = call.statistics;
  const double* variance = mean + channels;
  const double unbias = call.count / (call.count - 1);
  const double momentum = call.momentum;
  const auto blend = [=](const void* running, Index c, double value) {
    return (1 - momentum) * read(running, dtype, c) + momentum * value;
  };
  // A finite batch can still overflow the buffer's dtype.
  const auto fits = [=](double value) {
    double stored = 0;
    write(&stored, dtype, 0, value);
    return std::isfinite(read(&stored, dtype, 0));
  };
  for (Index c = 0; call.skip_nonfinite && c < channels; ++c) {
    if (!fits(blend(call.running_mean, c, mean[c])) ||
        !fits(blend(call.running_var, c, variance[c] * unbias))) {
      return false;
    }
  }
  const auto update = [=](void* running, const double* batch, double factor) {
    with_dtype(dtype, [=](auto type) {
#pragma omp simd
      for (Index c = 0; c < channels; ++c) {
        write(running, type, c,
              (1 - momentum) * read(running, type, c) + momentum * (batch[c] * factor));
      }
    });
  };
  update(call.running_mean, mean, 1);
  update(call.running_var, variance, unbias);
  return true;
}

double merge_statistics(const double* rows, Index parts, Index stride, Index channels,
                        double* statistics) {
  double total = 0;
  const double* first = rows;
  for (Index part = parts - 1; part >= 0; --part) {
    total += rows[part * stride];
    if (rows[part * stride] > 0) first = rows + part * stride;
  }
  for (Index c = 0; c < channels; ++c) {
    const auto average = [&](auto term) {
      double sum = 0;
      for (const double* row = rows; row != rows + parts * stride; row += stride) {
        if (row[0] > 0) sum += row[0] / total * term(row[1 + c], row[1 + channels + c]);
      }
      return sum;
    };
    // Averaging distances from one of the means keeps a constant channel's mean exact.
    const double pivot = finite_or_zero(first[1 + c]);
    const double mean = pivot + average([=](double m, double) { return m - pivot; });
    statistics[c] = mean;
    statistics[channels + c] =
        average([=](double m, double variance) { return variance + (m - mean) * (m - mean); });
  }
  return total;
}

}  // namespace mkldnn_bn
