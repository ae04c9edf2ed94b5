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
  return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value;
}

class Pipeline {
 public:
  // The pipeline fills in `args.tables`, `args.table_stride` and `args.stream`.
  Pipeline(const Shape& shape, Index width, const KernelArgs& args);

  void then(ChannelStep step);
  // The steps that follow read its results with `first_sum` and `second_sum`.
  void then(Reduce reduce);
  // Runs the steps and then `map`, which may be null.
  void run(Map map, int threads);

  [[nodiscard]] double first_sum(Index channel) const { return sums_[channel]; }
  [[nodiscard]] double second_sum(Index channel) const { return sums_[padded_ + channel]; }

  // Stores a constant and returns it as the kernels will see it.
  double set(Table table, Index channel, double value) {
    value = plain_nan(value);
    return wide_ ? put<double>(table, channel, value) : put<float>(table, channel, value);
  }
  [[nodiscard]] double get(Table table, Index channel) const {
    const Index i = table * args_.table_stride + slot(channel);
    return wide_ ? double_tables_[i] : float_tables_[i];
  }

 private:
  struct Stage {
    Reduce reduce = nullptr;
    std::vector<ChannelStep> steps;
  };

  [[nodiscard]] Index slot(Index channel) const {
    if (copies_ == 1) return channel;
    return channel / shape_.lanes * tiling_.period() + channel % shape_.lanes;
  }

  template <class Real>
  Real put(Table table, Index channel, double value) {
    Real* to = nullptr;
    if constexpr (sizeof(Real) == 8) to = double_tables_.data();
    if constexpr (sizeof(Real) == 4) to = float_tables_.data();
    to += table * args_.table_stride + slot(channel);
    for (Index copy = 0; copy < copies_; ++copy) to[copy * shape_.lanes] = static_cast<Real>(value);
    return *to;
  }

  [[nodiscard]] Index run_bytes() const { return tiling_.run_length() * size_of(shape_.dtype); }
  [[nodiscard]] bool joins_runs(int team) const;
  [[nodiscard]] bool can_stream(int team) const;
  void run_groups(Map map, Range groups, bool joined);
  void run_joined(Map map, Range groups);
  void run_part(Map map, Range items, Range channels, Worker worker);
  void add_chunks(Range channels);

  Shape shape_;
  Tiling tiling_;
  KernelArgs args_;
  Index padded_;
  Index copies_;  // of each channel in a row
  bool wide_;
  std::vector<float> float_tables_;
  std::vector<double> double_tables_;
  std::unique_ptr<double[]> partial_sums_;  // [groups, chunks, 2, lanes]
  std::vector<double> sums_;                // [2, padded channels]
  std::vector<Stage> stages_;
};

}  // namespace mkldnn_bn::simd
