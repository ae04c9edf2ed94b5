#include "segments.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <vector>

#include "base/threading.h"
#include "channels.h"
#include "engine.h"

namespace mkldnn_bn::segmented {
namespace {

// A smaller segment is not worth a team of its own.
constexpr Index kSharedBytes = Index{512} << 10;

Problem segment_of(const Problem& whole, Index index) {
  Problem part = whole;
  const bool last = index + 1 == segments(whole);
  part.shape.batch = last ? whole.shape.batch - index * whole.segment : whole.segment;
  part.segment = 0;
  return part;
}

template <class Pointer>
void advance(Pointer& pointer, Index bytes) {
  if (pointer) pointer = const_cast<char*>(static_cast<const char*>(pointer)) + bytes;
}

// Calls `run(problem, call, index, bytes before it)` for each segment. Threads take whole segments
// where that is fair, and otherwise go through them together. The bits are the same.
template <class Call, class Run>
void for_each_segment(const Problem& whole, const Call& call, Run run) {
  const Index count = segments(whole);
  if (count == 1) return run(whole, call, 0, 0);
  const Shape first = segment_of(whole, 0).shape;
  const Index bits = call.relu_bits ? simd::relu_bits_bytes(first) : 0;
  const int threads = threads_for(bytes(whole.shape), call.threads);
  const bool apart = 8 * round_up(count, threads) <= 9 * count || bytes(first) < kSharedBytes;
  std::atomic<bool> failed{false};
  parallel(apart ? threads : 1, [&](Worker worker) {
    const Range own = worker.share(count);
    for (Index index = own.begin; index < own.end; ++index) {
      Problem part = segment_of(whole, index);
      part.shape.in_turn = own.end - own.begin;
      Call piece = call;
      static_cast<Operands&>(piece) = of_segment(whole, call, index);
      piece.count = static_cast<double>(values_per_channel(part.shape));
      piece.threads = apart ? 1 : threads;
      advance(piece.input, index * bytes(first));
      advance(piece.residual, index * bytes(first));
      advance(piece.relu_bits, index * bits);
      try {
        run(part, piece, index, index * bytes(first));
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace

void forward(const Problem& problem, const Forward& call) {
  for_each_segment(problem, call, [](const Problem& part, Forward piece, Index index, Index start) {
    advance(piece.output, start);
    if (piece.branch.problem)
      piece.branch.operands = of_segment(part, piece.branch.operands, index);
    simd::forward(part, piece);
  });
}

void backward(const Problem& problem, const Backward& call) {
  const Index count = segments(problem), row = 2 * problem.shape.channels;
  if (count == 1) return simd::backward(problem, call);
  const bool learns_slopes = problem.activation == Activation::prelu && !call.sums_given;
  std::vector<double> own_sums(call.sums ? 0 : count * row), slopes(learns_slopes * count * row);
  double* sums = call.sums ? call.sums : own_sums.data();
  for_each_segment(problem, call,
                   [&](const Problem& part, Backward piece, Index index, Index start) {
                     advance(piece.grad_output, start);
                     advance(piece.grad_input, start);
                     advance(piece.grad_residual, start);
                     piece.grad_weight = piece.grad_bias = nullptr;
                     piece.sums = sums + index * row;
                     if (learns_slopes)
                       piece.slopes = std::copy_n(call.slopes, row, &slopes[index * row]) - row;
                     simd::backward(part, piece);
                   });
  store_parameter_gradients({&problem, call}, sums, call.grad_weight, call.grad_bias);
  for (Index c = row / 2; learns_slopes && c < row; ++c) {
    call.slopes[c] = 0;
    for (Index index = 0; index < count; ++index) call.slopes[c] += slopes[index * row + c];
  }
}

Index relu_bits_bytes(const Problem& problem) {
  const Index last = segments(problem) - 1;
  return last * simd::relu_bits_bytes(segment_of(problem, 0).shape) +
         simd::relu_bits_bytes(segment_of(problem, last).shape);
}

Index update_running_statistics(const Problem& problem, const Forward& call) {
  const Index count = segments(problem), row = 2 * problem.shape.channels;
  if (count == 1) return mkldnn_bn::update_running_statistics(problem, call) ? 1 : 0;
  Forward piece = call;
  std::vector<double> average(problem.averaged ? row : 0);
  Index accepted = 0;
  for (Index index = 0; index < count; ++index) {
    piece.statistics = call.statistics + index * row;
    piece.count = static_cast<double>(values_per_channel(segment_of(problem, index).shape));
    if (problem.averaged) {
      for (Index i = 0; i < row; ++i)
        average[i] += piece.statistics[i] / static_cast<double>(count);
      if (index + 1 < count) continue;
      piece.statistics = average.data();
    }
    if (!mkldnn_bn::update_running_statistics(problem, piece)) continue;
    ++accepted;
    if (call.cumulative && piece.momentum > 0) piece.momentum = 1 / (1 / piece.momentum + 1);
  }
  return accepted;
}

void store_parameter_gradients(const PreparedNorm& norm, const double* sums, void* grad_weight,
                               void* grad_bias) {
  if (!grad_weight && !grad_bias) return;
  const Problem& problem = *norm.problem;
  const Index channels = problem.shape.channels;
  std::vector<double> totals(2 * channels);
  double* biases = totals.data();
  double* weights = biases + channels;
  for (Index index = 0; index < segments(problem); ++index, sums += 2 * channels) {
    const double* variances = of_segment(problem, norm.operands, index).statistics + channels;
#pragma omp simd
    for (Index c = 0; c < channels; ++c) {
      biases[c] += sums[c];
      weights[c] += sums[channels + c] / std::sqrt(variances[c] + problem.eps);
    }
  }
  with_dtype(problem.vector_dtype, [&](auto dtype) {
    for (Index c = 0; grad_weight && c < channels; ++c) write(grad_weight, dtype, c, weights[c]);
    for (Index c = 0; grad_bias && c < channels; ++c) write(grad_bias, dtype, c, biases[c]);
  });
}

}  // namespace mkldnn_bn::segmented
