#include "engine.h"

#include <algorithm>
#include <vector>

#include "base/threading.h"
#include "memory/arena.h"
#include "norm/channels.h"
#include "norm/padding.h"
#include "primitives.h"

namespace mkldnn_bn::onednn {
namespace {

// Float32 sums of this many values are good to 1e-4 whatever the values are...
constexpr Index kShortSum = 2048;
// ...and of this many, if their rounding errors cancel.
constexpr Index kLongSum = Index{1} << 20;
// In standard deviations: the part of the mean that oneDNN's input gradient may ignore.
constexpr double kMaxRemainder = 4e-6;

// A contiguous part of a tensor that is itself a tensor in the same layout.
struct Slice {
  Shape shape;
  Index byte_offset;
  Index first_channel;
};

// Cuts a tensor so that no slice exceeds `max_values` per channel or, if it can be helped,
// kMaxBytes: into whole images, or else into parts of one image's channel group.
template <class Visit>
void for_each_slice(const Shape& shape, Index max_values, Visit visit) {
  const Index size = size_of(shape.dtype);
  const Index image_bytes = bytes(shape) / shape.batch;
  const Index images = std::min(max_values / shape.spatial, kMaxBytes / image_bytes);
  Shape part = shape;
  if (images > 0) {
    for (Index image = 0; image < shape.batch; image += images) {
      part.batch = std::min(images, shape.batch - image);
      if (!visit(Slice{part, image * image_bytes, 0})) return;
    }
    return;
  }
  const Index span = std::clamp(kMaxBytes / (shape.lanes * size), Index{1}, max_values);
  part.batch = part.channel_blocks = 1;
  part.channels = shape.lanes;
  for (Index run = 0; run < shape.batch * shape.channel_blocks; ++run) {
    for (Index start = 0; start < shape.spatial; start += span) {
      part.spatial = std::min(span, shape.spatial - start);
      const Index offset = (run * shape.spatial + start) * shape.lanes * size;
      if (!visit(Slice{part, offset, run % shape.channel_blocks * shape.lanes})) return;
    }
  }
}

// The float32 vectors of a call. Padding channels keep a scale of 0 and a variance of 1.
class Vectors {
 public:
  explicit Vectors(const Shape& shape) : length_(padded_channels(shape)), table_(kRows * length_) {
    std::fill_n((*this)[kVariance], length_, 1.F);
  }

  float* operator[](Row row) { return &table_[row * length_]; }

  Buffers bind(Index first_channel) {
    const auto part = [&](Row row) { return (*this)[row] + first_channel; };
    Buffers buffers{};
    buffers.mean = part(kMean);
    buffers.variance = part(kVariance);
    buffers.scale = part(kScale);
    buffers.shift = part(kShift);
    buffers.grad_scale = part(kGradScale);
    buffers.grad_shift = part(kGradShift);
    return buffers;
  }

  void* run_on(Host& host) { return host.run(table_.data(), length_); }

 private:
  Index length_;
  std::vector<float> table_;
};

const void* advance(const void* data, Index bytes) {
  return static_cast<const char*>(data) + bytes;
}

Pass backward_pass(const Problem& problem) {
  return problem.source == Source::running ? Pass::backward_constant : Pass::backward;
}

void finish(const Shape& shape, void* output, int threads) {
  if (padded_channels(shape) == shape.channels) return;
  parallel(threads, [&](Worker worker) {
    clear_padding(shape, output, worker.share(values_per_channel(shape)));
  });
}

// Rounding errors stop cancelling when the values are much alike, as in the gradient of a mean.
// Such a sum is large beside the typical value, which a sample of the gradient gives.
bool has_one_sided_sum(const Shape& shape, const void* grad_output, const float* sums) {
  constexpr Index kSamples = 128;
  constexpr Index kScatter = 2654435761;  // a prime, so the samples follow no axis
  double squares = 0;
  for (Index i = 0; i < kSamples; ++i) {
    const double value = read(grad_output, shape.dtype, i * kScatter % elements(shape));
    squares += value * value;
  }
  const double limit =
      0.2 * std::sqrt(squares / kSamples) * static_cast<double>(values_per_channel(shape));
  return std::any_of(sums, sums + shape.channels, [=](float sum) { return std::abs(sum) > limit; });
}

}  // namespace

Support support(const Problem& problem, int threads) {
  const Shape& shape = problem.shape;
  if (shape.dtype == DType::float64) return Support::none;
  const FixedTeam team(threads_for(bytes(shape), threads));
  // Longer sums go in slices, which takes an extra pass.
  Support result = values_per_channel(shape) > kLongSum ? Support::slow : Support::jit;
  for_each_slice(shape, values_per_channel(shape), [&](const Slice& first) {
    for (const Pass pass : {Pass::forward, backward_pass(problem)}) {
      const auto primitive = cached_primitive(first.shape, pass, team.size());
      if (primitive->name().find("jit") == std::string::npos) {
        result = std::min(result, primitive->name().empty() ? Support::none : Support::slow);
      }
    }
    return false;
  });
  return result;
}

void forward(const Problem& problem, const Forward& call, Host* host) {
  const Shape& shape = problem.shape;
  // With the variance left at 1, the scale that oneDNN applies is ours, worked out in float64.
  Vectors vectors(shape);
  for (Index c = 0; c < shape.channels; ++c) {
    const Channel channel(problem, call, c);
    vectors[kMean][c] = static_cast<float>(channel.mean);
    vectors[kScale][c] = static_cast<float>(channel.scale);
    vectors[kShift][c] = static_cast<float>(channel.shift);
  }
  const FixedTeam team(threads_for(bytes(shape), call.threads));
  if (host) return finish(shape, vectors.run_on(*host), team.size());
  for_each_slice(shape, values_per_channel(shape), [&](const Slice& slice) {
    Buffers buffers = vectors.bind(slice.first_channel);
    buffers.input = advance(call.input, slice.byte_offset);
    buffers.output = static_cast<char*>(call.output) + slice.byte_offset;
    cached_primitive(slice.shape, Pass::forward, team.size())->run(buffers);
    return true;
  });
  finish(shape, call.output, team.size());
}

bool backward(const Problem& problem, const Backward& call, Host* host) {
  const Shape& shape = problem.shape;
  const Index count = values_per_channel(shape);
  if (!(call.grad_input || host) || count > kLongSum || bytes(shape) > kMaxBytes) return false;

  Vectors vectors(shape);
  std::vector<Channel> channels;
  channels.reserve(shape.channels);
  for (Index c = 0; c < shape.channels; ++c) {
    const Channel& channel = channels.emplace_back(problem, call, c);
    const double variance = channel.variance + problem.eps;
    const bool in_range = variance > 1e-30 && variance < 1e30;
    if (!in_range || std::abs(channel.remainder) * channel.invstd > kMaxRemainder) return false;
    vectors[kMean][c] = static_cast<float>(channel.mean);
    vectors[kVariance][c] = static_cast<float>(variance);
    vectors[kScale][c] = static_cast<float>(channel.scale / channel.invstd);
  }

  const FixedTeam team(threads_for(bytes(shape), call.threads));
  Buffers buffers = vectors.bind(0);
  buffers.input = call.input;
  buffers.grad_output = call.grad_output;
  buffers.output = call.grad_input;
  if (host) {
    buffers.output = vectors.run_on(*host);
  } else {
    cached_primitive(shape, backward_pass(problem), team.size())->run(buffers);
  }
  if (count > kShortSum && has_one_sided_sum(shape, call.grad_output, buffers.grad_shift))
    return false;

  finish(shape, buffers.output, team.size());
  for (Index c = 0; c < shape.channels; ++c) {
    const Channel& channel = channels[c];
    const double about_mean = vectors[kGradScale][c] / channel.invstd;
    store_sums(problem, call, c, channel.invstd,
               channel.recentre(vectors[kGradShift][c], about_mean, channel.mean));
  }
  return true;
}

void gradient_sums(const Problem& problem, const Backward& call) {
  const Shape& shape = problem.shape;
  Vectors vectors(shape);
  for (Index c = 0; c < shape.channels; ++c) {
    vectors[kMean][c] = static_cast<float>(Channel(problem, call, c).coarse_mean());
  }
  std::vector<GradientSums> totals(padded_channels(shape));
  // oneDNN cannot compute the sums without an input gradient, which here is of no use.
  const Index position_bytes = padded_channels(shape) * size_of(shape.dtype);
  const auto unused = arena::scratch(std::min(bytes(shape), kShortSum * position_bytes));

  const FixedTeam team(threads_for(bytes(shape), call.threads));
  for_each_slice(shape, kShortSum, [&](const Slice& slice) {
    Buffers buffers = vectors.bind(slice.first_channel);
    buffers.input = advance(call.input, slice.byte_offset);
    buffers.grad_output = advance(call.grad_output, slice.byte_offset);
    buffers.output = unused.get();
    cached_primitive(slice.shape, Pass::backward_constant, team.size())->run(buffers);
    for (Index i = 0; i < padded_channels(slice.shape); ++i) {
      totals[slice.first_channel + i].plain += buffers.grad_shift[i];
      totals[slice.first_channel + i].centred += buffers.grad_scale[i];
    }
    return true;
  });
  for (Index c = 0; c < shape.channels; ++c) {
    const Channel channel(problem, call, c);
    store_sums(problem, call, c, channel.invstd,
               channel.recentre(totals[c].plain, totals[c].centred, vectors[kMean][c]));
  }
}

}  // namespace mkldnn_bn::onednn
