// What a call computes and where its memory is. Shared by the bindings and both engines.
#pragma once

#include <cstdint>

#include "simd/activation_list.h"

namespace mkldnn_bn {

using Index = std::int64_t;

enum class DType : std::uint8_t { float32, float64, bfloat16, float16 };
enum class Layout : std::uint8_t { planar, channels_last, blocked };
#define MKLDNN_BN_ENUMERATOR(name, Struct) name,
enum class Activation : std::uint8_t { MKLDNN_BN_ACTIVATIONS(MKLDNN_BN_ENUMERATOR) };
#undef MKLDNN_BN_ENUMERATOR
enum class Engine : std::uint8_t { automatic, simd, onednn };

// Where the mean and variance that normalise the input come from.
enum class Source : std::uint8_t {
  batch,    // this input
  running,  // the running statistics, which are constants to the gradient
  shared,   // a batch spread over processes: the caller merges statistics and gradient sums
};

// `static` on shared helpers keeps an AVX-512 copy from being linked into baseline code.
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
static constexpr Index size_of(DType dtype) {
  if (dtype == DType::float64) return 8;
  return dtype == DType::float32 ? 4 : 2;
}

// Every layout is the contiguous array [batch, channel_blocks, spatial, lanes]; a channel is
// block * lanes + lane. Lanes at or past `channels` are padding.
struct Shape {
  Index batch = 0;
  Index channels = 0;
  Index spatial = 0;
  Index channel_blocks = 0;
  Index lanes = 0;
  Layout layout = Layout::planar;
  DType dtype = DType::float32;
  Index pooled = 1;     // neighbouring channels that share their statistics, as in group norm
  Index in_turn = 1;    // tensors like this that the same threads write one after another
  bool masked = false;  // see Operands::mask
};

static constexpr Index values_per_channel(const Shape& s) { return s.batch * s.spatial; }
static constexpr Index padded_channels(const Shape& s) { return s.channel_blocks * s.lanes; }
static constexpr Index elements(const Shape& s) {
  return values_per_channel(s) * padded_channels(s);
}
static constexpr Index bytes(const Shape& s) { return elements(s) * size_of(s.dtype); }

struct Problem {
  Shape shape;
  DType vector_dtype = DType::float32;  // of weight, bias, running statistics and their gradients
  Activation activation = Activation::none;
  double parameter = 0;  // the activation's, such as a slope
  Source source = Source::batch;
  double eps = 0;
  // A segment is this many samples with statistics of their own, and a remainder joins the last.
  // 0 stands for the whole batch.
  Index segment = 0;
  bool averaged = false;  // the running statistics take the segments' mean, and not each in turn
};

static constexpr Index segments(const Problem& p) {
  return p.segment > 0 && p.shape.batch > p.segment ? p.shape.batch / p.segment : 1;
}

// The positions that count, for a masked call. The rest are zero in every result.
struct Mask {
  void* words = nullptr;  // laid out by `Tiling`, with a set bit for each value that does not count
  Index first = 0;        // a position that counts
};

// The memory that both directions use. Optional tensors are null.
struct Operands {
  const void* input = nullptr;
  const void* residual = nullptr;
  void* relu_bits = nullptr;     // where residual + ReLU let the value through, a bit each
  double* statistics = nullptr;  // [segments, 2, channels]: mean, biased variance
  double* parameters = nullptr;  // [2, channels]: weight and bias, as forward found them
  double* slopes = nullptr;      // [2, channels]: PReLU's, and their gradient
  double count = 0;              // values per channel behind `statistics`
  Mask mask;
  int threads = 1;
};

// A layer whose statistics are known, and whose output nobody has written.
struct PreparedNorm {
  const Problem* problem = nullptr;
  Operands operands;
};

struct Forward : Operands {
  void* output = nullptr;  // null for a call that only measures and updates the statistics
  bool statistics_given = false;
  PreparedNorm branch;  // if it has a problem, the residual is that layer's input
  void* running_mean = nullptr;
  void* running_var = nullptr;
  double momentum = 0;
  bool cumulative = false;  // `momentum` is 1 / n, and the next batch's is 1 / (n + 1)
  bool skip_nonfinite = false;
};

struct Backward : Operands {
  const void* grad_output = nullptr;
  void* grad_input = nullptr;
  void* grad_residual = nullptr;
  void* grad_weight = nullptr;
  void* grad_bias = nullptr;
  // [segments, 2, channels]: sum(g), sum(g * (x - mean)). g is the gradient behind the activation.
  double* sums = nullptr;
  bool sums_given = false;
};

}  // namespace mkldnn_bn
