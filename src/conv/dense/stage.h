// A convolution that joins every input channel of a group to every output channel of that group.
#pragma once

#include <array>
#include <memory>

#include "fused/stage.h"

namespace mkldnn_bn::dense {

using Sizes = std::array<Index, 3>;  // planes, rows and columns

struct Filter {
  Index channels;  // of the output
  Index groups;
  Sizes size;
  Sizes stride;
  Sizes dilation;
  Sizes padding;  // before the first position. The output's size implies that after the last.
  bool transposed;
  bool channels_last;  // the weight's layout
};

class Stage : public fused::Stage {
 public:
  using fused::Stage::Stage;

  // Whether either direction uses Winograd's algorithm.
  [[nodiscard]] virtual bool transforms() const = 0;
  // Whether it has several groups, which it runs as convolutions of their own.
  [[nodiscard]] virtual bool has_separate_groups() const = 0;
  // An estimate for one core: of forward, and of the input's gradient.
  [[nodiscard]] virtual std::array<double, 2> cycles() const = 0;
};

// `inputs` and `outputs` are the sides of one sample. An algorithm with transforms is taken where
// its cost times `handicap` is less than the direct one's. Throws std::invalid_argument unless the
// kernels can run it.
std::unique_ptr<Stage> make_stage(const fused::Image& input, bool planar_output, Sizes inputs,
                                  Sizes outputs, const Filter& filter, double handicap);

}  // namespace mkldnn_bn::dense
