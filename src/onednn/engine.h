// Batch normalisation through oneDNN, given statistics. Builds without oneDNN link absent.cpp.
#pragma once

#include <cstddef>
#include <string>

#include "host.h"
#include "norm/problem.h"

namespace mkldnn_bn::onednn {

constexpr std::size_t kCacheCapacity = 256;
constexpr Index kMaxBytes = Index{1} << 30;  // per primitive: the kernels have 32-bit offsets

enum class Support : std::uint8_t { none, slow, jit };

// What oneDNN has for both directions of this problem on this CPU.
Support support(const Problem& problem, int threads);

// With a host, the call has no memory for its result.
void forward(const Problem& problem, const Forward& call, Host* host);

// One call of oneDNN's backward. It adds each channel up in float32 from end to end and knows the
// mean only in float32; where that is not accurate enough, this returns false and no results.
bool backward(const Problem& problem, const Backward& call, Host* host);

// Sums and parameter gradients, from oneDNN's backward on short slices, merged in float64.
void gradient_sums(const Problem& problem, const Backward& call);

void configure(const std::string& max_isa);
std::string version();  // empty without oneDNN
std::size_t cached_primitives();

}  // namespace mkldnn_bn::onednn
