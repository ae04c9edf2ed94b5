// Lays out a thread's scratch memory.
#pragma once

#include <utility>

#include "kernels.h"

namespace mkldnn_bn::dense {

// A stride of an odd number of cache lines, which keeps neighbouring arrays in different sets.
static constexpr Index padded(Index floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

// Hands out one array after another. Without memory, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(float* memory) : memory_(memory) {}

  template <class T = float>
  T* take(Index count) {
    const Index floats = ceil_div(count * sizeof(T), sizeof(float));
    const Index start = std::exchange(used_, used_ + round_up(floats, kLineFloats));
    return memory_ ? reinterpret_cast<T*>(memory_ + start) : nullptr;
  }
  [[nodiscard]] Index floats() const { return used_; }

 private:
  float* memory_;
  Index used_ = 0;
};

}  // namespace mkldnn_bn::dense
