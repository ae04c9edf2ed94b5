// Runs passes over a tensor in one parallel region, with per-channel steps between them.
#pragma once

#include <cmath>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "kernels.h"
#include "tiling.h"

namespace mkldnn_bn::simd {

// Per-channel work, for a range of channels. It must not throw.
using ChannelStep = std::function<void(Range channels)>;

// The kernels round to bfloat16 in a way that only a NaN without a payload is sure to survive.
inline double plain_nan(double value) {
  return value == value
             ? value
             : std::numeric_limits<double>::quiet_NaN();  // NOLINT(misc-redundant-expression): NaN
}

// Per-channel constants and sums, as plain arrays, so that loops over channels vectorise.
template <class Real>
struct Tables {
  Real* constants;
  Index stride;
  const double* first_sum;
  const double* second_sum;

  void set(Table table, Index channel, double value) const {
    constants[table * stride + channel] = static_cast<Real>(plain_nan(value));
  }
  // As the kernels see it.
  [[nodiscard]] double get(Table table, Index channel) const {
    return constants[table * stride + channel];
  }
};

class Pipeline {
 public:
  // The pipeline fills in `args.tables`, `args.table_stride` and `args.stream`.
  Pipeline(const Shape& shape, Index width, const KernelArgs& args);

  void then(ChannelStep step);
  // The steps that follow find its results in the tables.
  void then(Reduce reduce);
  // The last sum leaves the gradient of z in `grad_residual`, and the map is to start from that.
  void map_from_stored_gradient();
  // Runs the steps and then `map`, which may be null.
  void run(Map map, int threads);
  // How many of `threads` that wakes.
  [[nodiscard]] int team(int threads) const;

  // `Real` is the type that the kernels compute in.
  template <class Real>
  [[nodiscard]] Tables<Real> tables() {
    return {reinterpret_cast<Real*>(constants_.data()), padded_ + kMaxWidth, sums_.get(),
            sums_.get() + padded_};
  }

 private:
  struct Phase {
    Reduce reduce = nullptr;
    std::vector<ChannelStep> steps;
  };

  [[nodiscard]] Index run_bytes() const { return tiling_.run_length() * size_of(shape_.dtype); }
  [[nodiscard]] bool joins_runs(int team) const;
  [[nodiscard]] bool can_stream(int team) const;
  void run_groups(Map map, Range groups, bool joined);
  void run_joined(Map map, Range groups);
  void run_part(Map map, Range items, Range channels, Worker worker);
  void reduce_chunks(Reduce reduce, Range items);
  void reduce_channels(Reduce reduce, Range channels);
  void add_chunks(Range channels);
  void repeat_constants(Range channels);

  Shape shape_;
  Tiling tiling_;
  KernelArgs args_;  // of the sums
  KernelArgs map_args_;
  Index padded_;
  Index copies_;  // of each channel in a row
  Index real_bytes_;
  std::vector<char> constants_;
  std::vector<char> repeated_;  // the constants as rows hold the channels, if that differs
  std::unique_ptr<double[]> partial_sums_;  // [groups, chunks, 2, lanes]
  std::unique_ptr<double[]> sums_;          // [2, padded channels]
  std::vector<Phase> phases_;
};

}  // namespace mkldnn_bn::simd
