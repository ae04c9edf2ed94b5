// A stage's way in and way out, in either direction. A back end reads strips, does its own
// arithmetic on them, and writes strips. All that concerns the norms around it happens here.
#pragma once

#include <algorithm>
#include <functional>

#include "base/threading.h"
#include "kernels.h"
#include "norm/channels.h"
#include "stage.h"
#include "tables.h"

namespace mkldnn_bn::fused {

// The scratch memory of all threads together stays below this, or below one thread's.
constexpr Index kMaxScratchBytes = Index{512} << 20;

// How many of `threads` that leaves room for.
int busy_threads(Index scratch_floats, int threads);

// The strips of an image that share a cache line, and that one thread should therefore write.
Index strips_per_line(const Image& image, Index lanes);

// The position in a tensor from which some rows of a strip are counted.
struct Origin {
  Index image;
  Index strip;
  Index row = 0;
  Index column = 0;
};

// One of a call's tensors, which is absent if `data` is null.
struct Tensor {
  Image image;
  const void* data;
  bool stream = false;           // it is written past the cache
  const Parts* parts = nullptr;  // where its channels lie, if it is a concatenation
};

class Io {
 public:
  // A worker's part of a call. `scratch` holds anything at first.
  using Work = std::function<void(Worker, float* scratch)>;

  // Each side's sums are kept for some groups of positions, or for none if they are not needed.
  Io(const Stage& stage, const Operands& call, Index input_groups, Index output_groups);
  virtual ~Io() = default;

  // The parts of a call, in their order. All threads finish each before any starts the next.
  struct Phases {
    Work before;  // may be empty. It cannot use this object, whose constants are not yet set.
    Work work;
    Work afterwards;     // may be empty, and has no scratch memory
    Index barriers = 0;  // that `work` passes
  };

  // Also stores the results of the sums.
  void run(Index scratch_floats, const Phases& phases);
  void run(Index scratch_floats, const Work& work) { run(scratch_floats, {{}, work, {}}); }

  // What `read` reads, and what `write` writes.
  [[nodiscard]] virtual const Image& source() const = 0;
  [[nodiscard]] virtual const Image& target() const = 0;
  [[nodiscard]] bool is_backward() const { return &source() == &stage_.output; }
  // Reads rows of the tensor that the op is applied to: the activated input in forward, and the
  // output's whole gradient in backward. `spare` must have room for the same rows, and twice that
  // if there is a residual.
  virtual void read(const Origin& from, const Rows& rows, const Ring& to,
                    const Ring& spare) const = 0;
  // Takes rows of the op's result, and may overwrite them.
  virtual void write(const Ring& from, const Origin& to, const Rows& rows, Index group,
                     const Ring& spare) const = 0;
  // The tensor that `read` reads, if it is float32, in one piece, and would only be copied.
  // Otherwise null.
  [[nodiscard]] virtual const Tensor* plain_source() const = 0;
  // The same for `read_activated`.
  [[nodiscard]] const Tensor* plain_input() const;
  // The values that `write` would only copy, and add the bias to, if they are float32 in
  // channels-last and in whole strips. Otherwise null.
  [[nodiscard]] virtual float* plain_target() const = 0;
  // Adds to `ahead` the memory that the call will touch for these strips, on one side of the op.
  virtual void will_use_input(Lookahead& ahead, const Origin& at, const Rows& rows,
                              Index strips) const = 0;
  virtual void will_use_output(Lookahead& ahead, const Origin& at, const Rows& rows,
                               Index strips) const = 0;

  // With a residual, forward must call `read` instead.
  void read_activated(const Origin& from, const Rows& rows, const Ring& to) const;
  // Stores rows that forward's `read` gave, if there is a residual. Each position must come once.
  void keep_activated(const Ring& from, const Origin& to, const Rows& rows) const;
  // The rows where they lie, if kernels can use them there, and otherwise `ring`.
  [[nodiscard]] Place place(const Tensor& tensor, Origin origin, const Ring& ring) const;
  // The same, having loaded the rows into `ring` if that is needed.
  [[nodiscard]] Place loaded(const Tensor& tensor, const Origin& origin, const Rows& rows,
                             const Ring& ring) const;
  [[nodiscard]] Strip strip(const Tensor& tensor, Origin origin) const;
  [[nodiscard]] const float* input_constants(const Origin& origin) const {
    return input_constants_.of(origin.image, origin.strip);
  }
  [[nodiscard]] const float* output_constants(const Origin& origin) const {
    return output_constants_.of(origin.image, origin.strip);
  }

  const Kernels kernels;
  const int threads;
  const bool has_prologue;
  const Tensor input;
  const Tensor activated;

 protected:
  virtual void set_constants(Worker worker) = 0;
  virtual void store_totals(Worker worker) const = 0;
  // Whether those two have anything to do.
  [[nodiscard]] virtual bool has_constants() const = 0;
  [[nodiscard]] virtual bool has_totals() const = 0;

  [[nodiscard]] Channel channel(Index segment, Index c) const {
    const Problem& problem = *prologue_.problem;
    const Index own = segments(problem) > 1 ? segment : 0;  // a gate has one for each sample
    return {problem, of_segment(problem, prologue_.operands, own), c};
  }
  // The part that holds a strip. `origin` then counts strips from that part's first.
  [[nodiscard]] Tensor part_of(const Tensor& tensor, Origin& origin) const;
  [[nodiscard]] Tensor written(const Image& image, void* data, bool has_norm) const;
  void will_touch(Lookahead& ahead, const Tensor& tensor, Origin origin, const Rows& rows,
                  Index strips) const;

  // Those whose `load` and `store` suit it.
  [[nodiscard]] const Kernels& kernels_of(const Tensor& tensor) const;

  const Stage& stage_;
  const Kernels output_kernels_;
  const PreparedNorm& prologue_;
  const void* gate_;
  Constants input_constants_;
  Constants output_constants_;

 public:
  const Sums input_sums;
  const Sums output_sums;
};

// These run for every few rows of a strip, where a call would take longer than they do. So would
// a copy of a record that was just written, which waits for all the stores of the kernel before.

[[gnu::always_inline]] inline const Kernels& Io::kernels_of(const Tensor& tensor) const {
  return tensor.image.planar == input.image.planar ? kernels : output_kernels_;
}

[[gnu::always_inline]] inline Tensor Io::part_of(const Tensor& tensor, Origin& origin) const {
  if (!tensor.parts) return tensor;
  const Index channel = origin.strip * kernels.width;
  const auto ends_before = [&](const Part& part) { return part.first + part.channels <= channel; };
  const Part& part = *std::partition_point(tensor.parts->begin(), tensor.parts->end(), ends_before);
  origin.strip -= part.first / kernels.width;
  Tensor result{tensor.image, part.data};
  result.image.channels = part.channels;
  return result;
}

[[gnu::always_inline]] inline Strip Io::strip(const Tensor& whole, Origin origin) const {
  const Tensor tensor = part_of(whole, origin);
  const Image& image = tensor.image;
  const Index size = size_of(image.dtype);
  const Index plane = image.height * image.width * size;
  const Index position = image.planar ? size : image.channels * size;
  const Index channel = origin.strip * kernels.width;
  char* data = static_cast<char*>(const_cast<void*>(tensor.data)) +
               origin.image * image.channels * plane + channel * (image.planar ? plane : size) +
               (origin.row * image.width + origin.column) * position;
  const Index left = image.channels - channel;
  return {data,
          std::min(kernels.width, left),
          image.planar ? plane : position,
          image.width * position,
          tensor.stream,
          left <= kernels.width};
}

[[gnu::always_inline]] inline Place Io::place(const Tensor& whole, Origin origin,
                                              const Ring& ring) const {
  const Tensor tensor = part_of(whole, origin);
  const Image& image = tensor.image;
  if (!tensor.data || image.planar || image.dtype != DType::float32 ||
      (origin.strip + 1) * kernels.width > image.channels) {
    return {ring, kernels.width, false, false};
  }
  auto* data = reinterpret_cast<float*>(strip(tensor, origin).data);
  return {{data, image.width * image.channels}, image.channels, true, tensor.stream};
}

[[gnu::always_inline]] inline Place Io::loaded(const Tensor& tensor, const Origin& origin,
                                               const Rows& rows, const Ring& ring) const {
  const Place result = place(tensor, origin, ring);
  if (!result.in_tensor) kernels_of(tensor).load(strip(tensor, origin), rows, ring);
  return result;
}

[[gnu::always_inline]] inline void Io::read_activated(const Origin& from, const Rows& rows,
                                                      const Ring& to) const {
  if (activated.data) return kernels.load(strip(activated, from), rows, to);
  if (!has_prologue) return kernels.load(strip(input, from), rows, to);
  kernels.activate(loaded(input, from, rows, to), to, rows, input_constants(from));
}

class ForwardIo final : public Io {
 public:
  ForwardIo(const Stage& stage, const Forward& call, Index groups);

  [[nodiscard]] const Image& source() const override { return stage_.input; }
  [[nodiscard]] const Image& target() const override { return stage_.output; }
  void read(const Origin& from, const Rows& rows, const Ring& to, const Ring& spare) const override;
  void write(const Ring& from, const Origin& to, const Rows& rows, Index group,
             const Ring& spare) const override;
  [[nodiscard]] const Tensor* plain_source() const override { return plain_input(); }
  [[nodiscard]] float* plain_target() const override;
  void will_use_input(Lookahead& ahead, const Origin& at, const Rows& rows,
                      Index strips) const override;
  void will_use_output(Lookahead& ahead, const Origin& at, const Rows& rows,
                       Index strips) const override;

  // Null unless the call asks for moments.
  [[nodiscard]] double* moment_sums(Index group, Index strip) const;

  const Tensor output;

 private:
  void set_constants(Worker worker) override;
  void store_totals(Worker worker) const override;
  [[nodiscard]] bool has_constants() const override { return call_.bias || call_.epilogue; }
  [[nodiscard]] bool has_totals() const override { return call_.moments; }

  [[nodiscard]] double exact_variance(Index segment, Index channel, double mean) const;

  const Forward& call_;
  const Tensor residual_;
};

class BackwardIo final : public Io {
 public:
  BackwardIo(const Stage& stage, const Backward& call, Index groups);

  [[nodiscard]] const Image& source() const override { return stage_.output; }
  [[nodiscard]] const Image& target() const override { return stage_.input; }
  void read(const Origin& from, const Rows& rows, const Ring& to, const Ring& spare) const override;
  void write(const Ring& from, const Origin& to, const Rows& rows, Index group,
             const Ring& spare) const override;
  [[nodiscard]] const Tensor* plain_source() const override;
  [[nodiscard]] float* plain_target() const override;
  void will_use_input(Lookahead& ahead, const Origin& at, const Rows& rows,
                      Index strips) const override;
  void will_use_output(Lookahead& ahead, const Origin& at, const Rows& rows,
                       Index strips) const override;

  // Counts rows that `read` gave towards the bias's gradient. Each position must come once.
  void add_to_bias(const Ring& gradient, const Rows& rows, Index group, Index strip) const;

  const Tensor grad_input;

 private:
  void set_constants(Worker worker) override;
  void store_totals(Worker worker) const override;
  [[nodiscard]] bool has_constants() const override { return output_.data; }
  [[nodiscard]] bool has_totals() const override {
    return call_.grad_bias || call_.grad_gate || call_.sums;
  }

  const Backward& call_;
  const Tensor grad_output_;
  const Tensor output_;
  const Tensor grad_activated_;
  const Tensor grad_residual_;
  const Sums gate_sums_;
};

// Empties it.
void reset(Lookahead& ahead);
// Spreads the fetching over `steps` steps of a kernel.
void pace(Lookahead& ahead, Index steps);

}  // namespace mkldnn_bn::fused
